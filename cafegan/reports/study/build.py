"""The page that participants get, and the key that they do not."""

import random
import uuid
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageOps

from cafegan.console import say, track
from cafegan.data.images import to_jpeg
from cafegan.errors import UserError
from cafegan.reports.frames import data_url
from cafegan.reports.markup import render
from cafegan.reports.names import plain, short_names
from cafegan.reports.study.contenders import Contender
from cafegan.reports.study.key import Item, Key
from cafegan.scratch import output
from cafegan.storage import FORMAT_VERSIONS, is_occupied, write_text

PAGE_FILE = "study.html"
LARGEST_SIDE = 512


def name_contenders(paths: Sequence[Path], given: Sequence[str] | None) -> list[str]:
    if len(paths) < 2:
        raise UserError("A study compares two or more contenders. Give another model or folder.")
    names = list(map(plain, given)) if given else short_names(paths)
    if len(names) != len(paths) or len(set(names)) < len(names):
        raise UserError(f"The {len(paths)} contenders need {len(paths)} different --names.")
    return names


def build(
    contenders: Sequence[Contender],
    names: Sequence[str],
    prompts: Sequence[str],
    out: Path,
    *,
    question: str,
    seed: int,
    trials: int | None,
) -> Key:
    if is_occupied(out):
        raise UserError(f"{out} is not empty, and a study's key cannot be remade. Choose another.")
    pictures = [_pictures(c, name, prompts) for c, name in zip(contenders, names, strict=True)]
    sides = {picture.width for own in pictures for picture in own}
    if len(sides) > 1:
        say(f"The pictures differ in size, so all are shrunk to the smallest, {min(sides)} px.")
    # Not from --seed: anybody who knew the default could work the order out.
    secret, count = random.SystemRandom(), len(contenders)
    key = Key(
        study=uuid.uuid4().hex,
        question=plain(question),
        contenders=list(names),
        sources=[str(contender.path.resolve()) for contender in contenders],
        seed=seed,
        side=min(sides),
        trials=min(trials or len(prompts), len(prompts)),
        items=[Item(prompt=text, makers=secret.sample(range(count), count)) for text in prompts],
    )
    strips = [
        _strip([pictures[maker][number] for maker in item.makers], key.side)
        for number, item in enumerate(key.items)
    ]
    public = key.model_dump(include={"study", "side", "trials"}) | {
        "header": {"format": "cafegan-study", "version": FORMAT_VERSIONS["study"]},
        "pictures": count,
        "prompts": list(prompts),
        "strips": strips,
    }
    with output(out.resolve()) as folder:
        folder.mkdir()
        key.write(folder)
        write_text(folder / PAGE_FILE, render("study.html", question=key.question, study=public))
    return key


def _pictures(contender: Contender, name: str, prompts: Sequence[str]) -> list[Image.Image]:
    shown = zip(track(prompts, f"Pictures of {name}"), contender.pictures(prompts), strict=True)
    return [_square(picture, min(*picture.size, LARGEST_SIDE)) for _, picture in shown]


def _square(picture: Image.Image, side: int) -> Image.Image:
    return ImageOps.fit(picture, (side, side), Image.Resampling.LANCZOS)


def _strip(pictures: Sequence[Image.Image], side: int) -> str:
    """One new file for all of a prompt's pictures, so that none has a length or tags of its own."""
    strip = Image.new("RGB", (side * len(pictures), side))
    for place, picture in enumerate(pictures):
        strip.paste(_square(picture, side), (side * place, 0))
    return data_url(to_jpeg(strip))
