"""Pictures on disk: one PNG each, and a grid with the prompts drawn on."""

import io
import re
import textwrap
from collections.abc import Iterable, Sequence
from math import ceil
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from cafegan.inference.album import open_album
from cafegan.storage import atomic

GRID_WIDTH, SMALLEST_CELL, GAP = 1400, 128, 8
FONT_SIZE, LINE_HEIGHT, LETTER_WIDTH, MOST_LINES = 14, 17, 7, 4
MOST_IN_GRID = 256
FRAME_MS = 100


def save_png(image: Image.Image, path: Path) -> None:
    with atomic(path) as partial:
        image.save(partial, "PNG")


def add_png(image: Image.Image, wanted: Path) -> Path:
    """Where it went: beside `wanted`, if that is another file."""
    with open_album(wanted.parent) as album:
        return album.add(wanted.stem, {wanted.suffix: _encoded(image)})[0]


def save_samples(
    images: Iterable[Image.Image], prompts: Sequence[str], count: int, out: Path
) -> Path:
    """Write a model's `count` pictures of each prompt as they come, and return the grid's path."""
    each = min(count, MOST_IN_GRID)
    labels, shown = prompts[: MOST_IN_GRID // each], []
    with open_album(out) as album:
        for position, image in enumerate(images):
            number, nth = divmod(position, count)
            words = "-".join(re.findall(r"[a-z0-9]+", prompts[number].lower()))[:80] or "prompt"
            caption = (" ".join(prompts[number].split()) + "\n").encode(errors="replace")
            # The caption first, so that a kill leaves no picture without one.
            files = {".txt": caption, ".png": _encoded(image)}
            album.add(f"{number:03d}-{words}-seed{image.info['seed']}", files)
            if number < len(labels) and nth < each:
                shown.append(image)
    return add_png(grid(shown, labels), out / "grid.png")


def save_interpolation(frames: Sequence[Image.Image], out: Path, gif: bool) -> list[Path]:
    side = frames[0].width
    strip = Image.new("RGB", (side * len(frames), side))
    for number, frame in enumerate(frames):
        strip.paste(frame, (number * side, 0))
    files = {".png": _encoded(strip)}
    if gif:
        first, *rest = [*frames, *frames[-2:0:-1]]  # There and back, so that the loop has no jump.
        film = {"save_all": True, "append_images": rest, "duration": FRAME_MS, "loop": 0}
        files[".gif"] = _encoded(first, "GIF", **film)
    with open_album(out) as album:
        return album.add("interpolation", files)


def _encoded(image: Image.Image, kind: str = "PNG", **options: Any) -> bytes:
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def grid(images: Sequence[Image.Image], prompts: Sequence[str]) -> Image.Image:
    """A panel for each prompt, with its pictures above it."""
    count = len(images) // len(prompts)
    cell = max(images[0].width, SMALLEST_CELL)
    across = min(count, max(1, GRID_WIDTH // cell))
    width, height = across * cell, ceil(count / across) * cell
    labels = [textwrap.wrap(p, width // LETTER_WIDTH, max_lines=MOST_LINES) for p in prompts]
    pitch = width + GAP, height + max(map(len, labels)) * LINE_HEIGHT + GAP
    columns = min(len(prompts), max(1, GRID_WIDTH // pitch[0]))
    size = GAP + columns * pitch[0], GAP + ceil(len(prompts) / columns) * pitch[1]

    page = Image.new("RGB", size, "#e4e4e8")
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(FONT_SIZE)
    for number, label in enumerate(labels):
        left, top = GAP + number % columns * pitch[0], GAP + number // columns * pitch[1]
        for nth, image in enumerate(images[number * count : (number + 1) * count]):
            corner = left + nth % across * cell, top + nth // across * cell
            page.paste(image.resize((cell, cell), Image.Resampling.BICUBIC), corner)
        for nth, line in enumerate(label):
            pen.text((left, top + height + nth * LINE_HEIGHT), line, "black", font)
    return page
