"""Choosing a study's prompts, so that every contender has a picture of each."""

import random
from collections.abc import Iterable, Sequence
from pathlib import Path

from cafegan.console import say
from cafegan.data.dataset import Dataset
from cafegan.data.index import Index
from cafegan.data.sources.prompts import read_prompts
from cafegan.errors import UserError
from cafegan.reports.names import plain
from cafegan.reports.study.contenders import Contender

USUAL_COUNT = 100


def choose_prompts(
    contenders: Sequence[Contender],
    file: Path | None,
    data: str | None,
    count: int | None,
    seed: int,
) -> list[str]:
    """From a file, a test split or the folders' own captions. A file gives all of its own."""
    chance = random.Random(seed)
    folders = {c.path: c.captions for c in contenders if c.captions is not None}
    photos: Iterable[Sequence[str]]
    if file:
        listed = list(dict.fromkeys(map(plain, read_prompts(file))))
        for path, captions in folders.items():
            if missing := [prompt for prompt in listed if prompt not in captions]:
                raise UserError(
                    f"{path} has no picture for {len(missing)} of the prompts, such as "
                    f"'{missing[0]}'. Add them, or take them out of {file}."
                )
        photos = ([prompt] for prompt in chance.sample(listed, len(listed)))
        wanted = count or len(listed)
    elif data:
        index = Index(Dataset.open(data, bare="test").split("test"))
        photos = (
            [plain(index.caption(sample, n)) for n in range(index.caption_counts[sample])]
            for sample in chance.sample(range(len(index)), len(index))
        )
        wanted = count or USUAL_COUNT
    elif folders:
        own = sorted(next(iter(folders.values())))
        photos = ([caption] for caption in chance.sample(own, len(own)))
        wanted = count or USUAL_COUNT
    else:
        raise UserError("The models need prompts. Give --prompts FILE, or --data DATA.")

    chosen: dict[str, None] = {}
    for options in photos:
        usable = [c for c in options if c not in chosen and all(c in f for f in folders.values())]
        if usable:
            chosen[chance.choice(usable)] = None
        if len(chosen) == wanted:
            return list(chosen)
    if not chosen:
        raise UserError(
            "There is no prompt of which every contender has a picture. Pictures are paired by "
            "their captions, so give each folder the same ones."
        )
    say(f"There are only {len(chosen)} different prompts that every contender has. Using those.")
    return list(chosen)
