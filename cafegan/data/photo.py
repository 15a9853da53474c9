"""What a source lists."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from cafegan.data.images import Box
from cafegan.data.limits import UnusableError, check_bytes

MISSING = "the file is missing"


@dataclass(frozen=True, slots=True)
class Photo:
    name: str
    read: Callable[[], bytes]
    """It is sent to other processes, so it cannot be a lambda."""
    captions: tuple[str, ...]
    label: str | None = None
    boxes: tuple[tuple[float, ...], ...] = ()
    """Objects, each as left, top, width and height."""
    region: Box | None = None
    """The part that models see. It is clipped to the photo."""
    revision: str = ""
    """Anything cheap that changes when the photo does."""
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
