"""Which split a photo belongs to: the source's word for it, or a seeded choice."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile

from cafegan.console import say
from cafegan.data.photo import Photo
from cafegan.errors import UserError

WORDS = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
TEST_SHARE = 0.1
MOST_TEST_PHOTOS = 30_000  # No protocol scores on more.


def split_names(words_of_each: Iterable[Iterable[str]]) -> list[str | None]:
    """The split that each item's words name. With no `test`, `val` is the one to score on."""
    names = [next((WORDS[w] for w in words if w in WORDS), None) for words in words_of_each]
    return names if "test" in names else ["test" if name == "val" else name for name in names]


def splits_of_files(paths: Sequence[str]) -> list[str | None]:
    """Only the words from which the paths differ count: all may lie in a folder called `test`."""
    words = [re.findall("[a-z]+", path.lower()) for path in paths]
    start = _shared_start(words)
    end = _shared_start([own[start:][::-1] for own in words])
    return split_names(own[start : len(own) - end] for own in words)


def _shared_start(lists: list[list[str]]) -> int:
    return len(list(takewhile(lambda words: len(set(words)) == 1, zip(*lists, strict=False))))


def divide(photos: Sequence[Photo], test_share: float | None, seed: int) -> dict[str, list[Photo]]:
    """For photos whose `revision` is their hash, so that copies stay on one side."""
    for photo in photos:
        if photo.split and photo.split.lower() not in WORDS:
            raise UserError(
                f"{photo.name} is in the split {photo.split!r}. Write train, val or test."
            )
    names = split_names([(photo.split or "").lower()] for photo in photos)
    if "test" not in names:
        held_out = _held_out(photos, TEST_SHARE if test_share is None else test_share, seed)
        if held_out:
            say(f"The source names no test split, so the seed {seed} chooses one.")
        names = ["test" if photo.revision in held_out else "train" for photo in photos]
    elif test_share is not None:
        raise UserError("The source has a test split of its own. Leave --test-share out.")
    elif "train" not in names:
        names = [name or "train" for name in names]
    trained = {p.revision for p, name in zip(photos, names, strict=True) if name == "train"}
    splits: dict[str, list[Photo]] = {"train": [], "test": [], "val": []}
    for photo, name in zip(photos, names, strict=True):
        if not photo.fault and name is None:
            photo = replace(photo, fault="in no split")
        elif not photo.fault and name != "train" and photo.revision in trained:
            photo = replace(photo, fault="a copy of a training photo")
        splits[name or "train"].append(photo)
    return splits


def _held_out(photos: Sequence[Photo], share: float, seed: int) -> set[str]:
    copies = Counter(photo.revision for photo in photos if not photo.fault)
    wanted, chosen = min(round(share * copies.total()), MOST_TEST_PHOTOS), set[str]()
    if wanted < 2:  # One photo can give no score.
        return chosen
    for content in sorted(copies, key=lambda c: hashlib.sha256(f"{seed} {c}".encode()).digest()):
        if copies[content] <= wanted:
            chosen.add(content)
            wanted -= copies[content]
    return chosen
