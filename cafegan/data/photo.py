"""What a source lists."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cafegan.data.images import Box
from cafegan.data.limits import UnusableError, check_bytes
from cafegan.data.text import check_captions
from cafegan.threads import map_in_threads

MISSING = "the file is missing"


@dataclass(frozen=True, slots=True)
class Photo:
    name: str
    read: Callable[[], bytes]
    captions: tuple[str, ...]
    label: str | None = None
    boxes: tuple[tuple[float, ...], ...] = ()
    """Objects, each as left, top, width and height."""
    region: Box | None = None
    """The part that models see. It is clipped to the photo."""
    split: str | None = None
    """The source's own word for it."""
    revision: str = ""
    """The hash of its bytes, once they have been read."""
    fault: str | None = None
    """Why it cannot be used, if that is known without decoding it."""


def read_file(path: Path | str) -> bytes:
    path = Path(path)
    try:
        if not path.is_file():
            raise UnusableError(MISSING)
        check_bytes(path.stat().st_size)
        return path.read_bytes()
    except OSError as error:
        raise UnusableError(f"cannot be read: {error.strerror}") from None


def surveyed(photos: Sequence[Photo]) -> list[Photo]:
    """Each with its `revision` or its `fault`."""
    return list(map_in_threads(_surveyed, photos, "Reading photos"))


def _surveyed(photo: Photo) -> Photo:
    if photo.fault:
        return photo
    try:
        check_captions(photo.captions)
        return replace(photo, revision=hashlib.sha256(photo.read()).hexdigest())
    except UnusableError as cause:
        return replace(photo, fault=str(cause))
