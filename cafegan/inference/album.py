"""A folder of the user's, to which files are added and in which none is ever replaced."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from cafegan.scratch import scratch_in
from cafegan.storage import partial_name, remove, sync


@dataclass(frozen=True)
class Album:
    folder: Path
    scratch: Path

    def add(self, stem: str, files: Mapping[str, bytes]) -> list[Path]:
        """Files by their suffixes, as STEM, or as STEM-2 and so on if that names others.

        A file that is already there with the same bytes counts as written.
        """
        for number in count(1):
            name = stem if number == 1 else f"{stem}-{number}"
            named = {self.folder / f"{name}{suffix}": data for suffix, data in files.items()}
            free = all(not os.path.lexists(path) or _holds(path, d) for path, d in named.items())
            if free and all(self._place(path, data) for path, data in named.items()):
                break
        return list(named)

    def _place(self, path: Path, data: bytes) -> bool:
        """False if another command took the name first."""
        partial = partial_name(self.scratch / "file")
        partial.write_bytes(data)
        sync(partial)
        try:
            path.hardlink_to(partial)  # Unlike a rename, it fails if the name is taken.
        except OSError:
            if os.path.lexists(path):
                return _holds(path, data)
            partial.rename(path)  # Some filesystems have no links.
        finally:
            remove(partial)
        return True


@contextmanager
def open_album(folder: Path) -> Iterator[Album]:
    with scratch_in(folder) as scratch:
        yield Album(folder, scratch)
    sync(folder)


def _holds(path: Path, data: bytes) -> bool:
    with suppress(OSError):
        return path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data
    return False
