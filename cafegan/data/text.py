"""Text as users save it, and captions as they are stored."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from cafegan.data.limits import MOST_CAPTION_LETTERS, UnusableError
from cafegan.errors import UserError

# Byte-order marks of files that were joined, control codes, and halves of cut-off emoji.
DEBRIS = re.compile("[\ufeff\x00-\x08\x0e-\x1b\ud800-\udfff]")


def read_lines(path: Path) -> Iterator[str]:
    """A file's lines, each with its ending as a newline."""
    not_utf8 = UserError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            for line in file:
                if "\0" in line:
                    raise not_utf8
                yield line
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. Check the path.") from None
    except UnicodeDecodeError:
        raise not_utf8 from None


def tidy(captions: Iterable[str]) -> tuple[str, ...]:
    """Each caption on one line with single spaces, and none empty."""
    return tuple(filter(None, (" ".join(DEBRIS.sub("", text).split()) for text in captions)))


def check_captions(captions: tuple[str, ...]) -> None:
    if not captions:
        raise UnusableError("no caption")
    if max(map(len, captions)) > MOST_CAPTION_LETTERS:
        raise UnusableError(f"a caption past the limit of {MOST_CAPTION_LETTERS:,} characters")
