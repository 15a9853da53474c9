"""Captioned shapes: data that needs no download, and whose captions a pixel check can verify."""

import math
import random
from collections.abc import Sequence
from functools import partial
from itertools import product
from statistics import fmean
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from cafegan.data.images import STORED_SIDE, to_jpeg
from cafegan.data.photo import Photo

COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 170, 50),
    "blue": (30, 70, 230),
    "yellow": (245, 220, 30),
    "purple": (150, 40, 190),
    "orange": (250, 135, 20),
}
BACKGROUNDS = {"white": (245, 245, 245), "grey": (128, 128, 128), "black": (15, 15, 15)}
SHAPES = ("circle", "square", "triangle")


class Scene(NamedTuple):
    colour: str
    shape: str
    background: str

    @property
    def caption(self) -> str:
        article = "an" if self.colour[0] in "aeiou" else "a"
        return f"{article} {self.colour} {self.shape} on a {self.background} background"


SCENES = [Scene(*parts) for parts in product(COLOURS, SHAPES, BACKGROUNDS)]
TRAIN_SAMPLES, TEST_SAMPLES = 18 * len(SCENES), 4 * len(SCENES)


def list_shapes(train: int = TRAIN_SAMPLES, test: int = TEST_SAMPLES) -> dict[str, list[Photo]]:
    return {
        split: [_photo(f"{split}/{n}", SCENES[n % len(SCENES)]) for n in range(count)]
        for split, count in (("train", train), ("test", test))
    }


def share_with_right_colours(images: Sequence[Image.Image]) -> float:
    """For equally many pictures of each of `SCENES` in turn."""
    each = len(images) // len(SCENES)
    return fmean(shows_colours(image, SCENES[n // each]) for n, image in enumerate(images))


def shows_colours(image: Image.Image, scene: Scene) -> bool:
    """Whether the border has the background's colour, and the main object the shape's."""
    names = [*COLOURS, *BACKGROUNDS]
    palette = np.array([*COLOURS.values(), *BACKGROUNDS.values()])
    pixels = np.asarray(image, dtype=int)[:, :, None]
    nearest = np.square(pixels - palette).sum(axis=-1).argmin(axis=-1)
    border = np.concatenate([nearest[0], nearest[-1], nearest[:, 0], nearest[:, -1]])
    background = np.bincount(border).argmax()
    areas = np.bincount(nearest[nearest != background], minlength=len(names)) / nearest.size
    found = names[areas.argmax()], names[background]
    return found == (scene.colour, scene.background) and bool(areas.max() > 0.05)


def _photo(name: str, scene: Scene) -> Photo:
    return Photo(name, partial(_draw, name, scene), (scene.caption,), label=scene.caption)


def _draw(name: str, scene: Scene) -> bytes:
    chance = random.Random(name)
    radius = chance.uniform(0.24, 0.28) * STORED_SIDE
    x, y = (chance.uniform(0.49, 0.51) * STORED_SIDE for _ in "xy")
    # Even columns for training and odd ones for testing, so that no picture is in both.
    x = 2 * round(x / 2) + name.startswith("test")
    image = Image.new("RGB", (STORED_SIDE, STORED_SIDE), BACKGROUNDS[scene.background])
    pen, colour = ImageDraw.Draw(image), COLOURS[scene.colour]
    if scene.shape == "circle":
        pen.circle((x, y), radius, colour)
    elif scene.shape == "square":
        half = radius * math.sqrt(math.pi) / 2
        pen.rectangle((x - half, y - half, x + half, y + half), colour)
    else:
        base = y + radius
        pen.polygon([(x, y - radius), (x + 1.15 * radius, base), (x - 1.15 * radius, base)], colour)
    return to_jpeg(image)
