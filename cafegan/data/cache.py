"""Cache files, which may be cut, damaged, swapped or deleted at any moment, and so are sealed."""

import time
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

from cafegan.storage import PARTIAL, atomic, read_span

SEAL_BYTES = 4
SECONDS_TO_WRITE = 600


def sealed(data: bytes, place: str) -> bytes:
    """`data` and a checksum, which also fails if they turn up in another place."""
    return data + _seal(data, place)


def unsealed(stored: bytes, place: str) -> bytes | None:
    data = stored[:-SEAL_BYTES]
    return data if data and stored[-SEAL_BYTES:] == _seal(data, place) else None


def load(path: Path) -> bytes | None:
    """What `keep` was given, or None if that is no longer there."""
    with suppress(OSError):
        return unsealed(path.read_bytes(), path.name)
    return None


def keep(path: Path, data: bytes) -> None:
    write(path, sealed(data, path.name))


def span(path: Path, offset: int, size: int) -> bytes:
    """Whatever lies there, for the caller to check."""
    with suppress(OSError):
        return read_span(path, offset, size)
    return b""


def size_of(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0


def write(path: Path, stored: bytes) -> None:
    """The file may be gone at once, so the caller goes on with what it has in memory."""
    with suppress(FileNotFoundError):
        _clear_partials(path.parent)
        with atomic(path) as partial:
            partial.write_bytes(stored)


def _seal(data: bytes, place: str) -> bytes:
    return zlib.crc32(data, zlib.crc32(place.encode())).to_bytes(SEAL_BYTES)


@cache
def _clear_partials(folder: Path) -> None:
    """Those of killed writers. Were one alive after all, it would lose only a cache file."""
    for path in folder.glob(f".*{PARTIAL}"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > SECONDS_TO_WRITE:
                path.unlink()
