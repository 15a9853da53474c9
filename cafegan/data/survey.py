"""What a split holds: exact counts, and sizes and captions from a seeded sample of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import Any

import numpy as np
from PIL import Image

from cafegan.config.data import CROP_SIDE
from cafegan.data.images import View, crop, decode
from cafegan.data.index import Index
from cafegan.data.limits import UnusableError
from cafegan.threads import map_in_threads

MOST_LOOKED_AT = 2000
ON_THE_SHEET, SHEET_SIDE = 24, 192


@dataclass(frozen=True)
class Survey:
    facts: dict[str, Any]
    pictures: list[Image.Image]
    captions: list[str]


def survey(index: Index, too_long: Callable[[Sequence[str]], Sequence[bool]]) -> Survey:
    drawn = np.random.default_rng(0).choice(len(index), min(len(index), MOST_LOOKED_AT), False)
    samples = sorted(drawn.tolist())
    sizes = list(map_in_threads(lambda n: _size(index, n), samples, "Looking at pictures"))
    good = {sample: size for sample, size in zip(samples, sizes, strict=True) if size}
    captions = [caption for sample in samples for caption in index.record(sample)["captions"]]
    shown = [sample for sample in drawn.tolist() if sample in good][:ON_THE_SHEET]
    facts = {
        "samples": len(index),
        "captions": int(index.caption_counts.sum()),
        "shards": len(index.split.shards),
        "bytes": sum(shard.bytes for shard in index.split.shards),
        "repeated_photos": len(index) - len(np.unique(index.photo_ids)),
        "skipped": dict(index.split.skipped),
        "looked_at": {
            "samples": len(samples),
            "undecodable": [index.record(n)["name"] for n in samples if n not in good],
            "shorter_side": _spread([min(size) for size in good.values()]),
            "longer_side": _spread([max(size) for size in good.values()]),
            "smaller_than_a_crop": sum(min(size) < CROP_SIDE for size in good.values()),
            "captions": len(captions),
            "words": _spread([len(caption.split()) for caption in captions]),
            "past_clip_limit": sum(too_long(captions)),
        },
    }
    pictures = [crop(index.picture(n, SHEET_SIDE)[1], SHEET_SIDE, View()) for n in shown]
    return Survey(facts, pictures, [index.caption(sample, 0) for sample in shown])


def _size(index: Index, sample: int) -> tuple[int, int] | None:
    try:
        return decode(index.image(sample)).size
    except UnusableError:
        return None


def _spread(values: list[int]) -> dict[str, int]:
    values = values or [0]
    return {"least": min(values), "median": median_low(values), "most": max(values)}
