"""Scratch folders, which a later command clears if their own was killed."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cafegan.locks import locked
from cafegan.storage import atomic

PREFIX, SUFFIX = ".cafegan-", ".scratch"
ID_LETTERS = 12


@contextmanager
def scratch_in(parent: Path) -> Iterator[Path]:
    """A hidden folder there. A lock beside it, taken first, tells others that it is in use."""
    parent.mkdir(parents=True, exist_ok=True)
    for left in parent.glob(f"{PREFIX}{'[0-9a-f]' * ID_LETTERS}.*"):
        # A live command has the lock, and a colleague's leftovers may not be ours to remove.
        with suppress(OSError), _held(left.with_suffix(SUFFIX), wait=False):
            pass
    folder = parent / f"{PREFIX}{uuid.uuid4().hex[:ID_LETTERS]}{SUFFIX}"
    with _held(folder, wait=True):
        folder.mkdir()
        yield folder


@contextmanager
def output(path: Path) -> Iterator[Path]:
    """`atomic`, for a file or folder that the user named. A kill leaves nothing there for good."""
    with scratch_in(path.parent) as scratch, atomic(path, scratch) as partial:
        yield partial


def write_output(path: Path, text: str) -> None:
    with output(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextmanager
def _held(folder: Path, wait: bool) -> Iterator[None]:
    """The folder and its lock go when it ends."""
    with locked(lock := folder.with_suffix(".lock"), wait):
        try:
            yield
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            lock.unlink(missing_ok=True)
