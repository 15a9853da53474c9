"""Reading from shards. Remote and gzipped ones pass through a bounded cache that ranks share."""

import errno
import hashlib
import os
import shutil
import threading
import time
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

from cafegan.config.data import is_url
from cafegan.console import warn
from cafegan.data import remote
from cafegan.data.shards import Shard
from cafegan.data.streams import CHUNK, open_bytes, open_tar, skip
from cafegan.errors import CafeganError, UserError
from cafegan.locks import locked
from cafegan.storage import GIGABYTES_AT_HOME, cache_folder, cache_is_at_home, read_span, sync

DEFAULT_GIGABYTES = 50
# The cache must never be the reason that a checkpoint finds no room.
BYTES_LEFT_FREE = 3e9
# A copy that was read this lately is in use. Replacing those would fetch a shard for each sample.
SECONDS_IN_USE = 120
FETCHES_AT_ONCE, FETCHER = 2, "shard fetcher"

_full_folders: set[Path] = set()


def read(shard: Shard, offset: int, size: int, crc: int) -> bytes:
    """The very bytes that were indexed, or an error."""
    if not shard.seekable or is_url(shard.location):
        copy = _folder() / f"{shard.sha256}.tar"
        with suppress(OSError):  # The copy may be gone, or unreadable. The source will do.
            for _ in range(2):  # A damaged copy is fetched again.
                if zlib.crc32(data := _from_copy(shard, copy, offset, size)) == crc:
                    return data
                copy.unlink(missing_ok=True)
    try:
        data = _from_source(shard, offset, size)
    except FileNotFoundError:
        raise shard.missing() from None
    if zlib.crc32(data) != crc:
        raise shard.changed()
    return data


def _from_copy(shard: Shard, copy: Path, offset: int, size: int) -> bytes:
    if not copy.exists():
        if not shard.seekable or remote.counts_requests(shard.location):
            _fetch(shard, copy, most_bytes(), wait=True)
        elif [thread.name for thread in threading.enumerate()].count(FETCHER) < FETCHES_AT_ONCE:
            work = shard, copy, most_bytes(), False
            threading.Thread(target=_fetch, args=work, name=FETCHER, daemon=True).start()
    with suppress(PermissionError):  # It may be a colleague's copy.
        os.utime(copy)
    return read_span(copy, offset, size)


def _from_source(shard: Shard, offset: int, size: int) -> bytes:
    if shard.seekable and not is_url(shard.location):
        return read_span(shard.location, offset, size)  # Unbuffered: Lustre's blocks are 4 MiB.
    if not shard.seekable or remote.counts_requests(shard.location):
        _warn_of_slowness()
    if shard.seekable:
        with open_bytes(shard.location, offset, offset + size) as source:
            return source.read(size)
    with open_tar(shard.location) as tar:
        skip(tar, offset)
        return tar.read(size)


def most_bytes() -> float:
    at_home = cache_is_at_home() and not os.environ.get("CAFEGAN_SHARD_CACHE")
    default = GIGABYTES_AT_HOME if at_home else DEFAULT_GIGABYTES
    text = os.environ.get("CAFEGAN_SHARD_CACHE_GB") or default
    try:
        return float(text) * 1e9
    except ValueError:
        raise UserError(f"CAFEGAN_SHARD_CACHE_GB is {text!r}. Give a number, such as 50.") from None


def _folder() -> Path:
    own = os.environ.get("CAFEGAN_SHARD_CACHE")
    return Path(own) / "cafegan-shards" if own else cache_folder("shards")


def _fetch(shard: Shard, copy: Path, most: float, wait: bool) -> None:
    """If it fails, the source is read directly, and shows its own faults."""
    part = copy.with_suffix(".part")
    if copy.parent in _full_folders:
        return
    try:
        with locked(copy.with_suffix(".lock"), wait):
            try:
                if not copy.exists() and _reserve(part, shard.bytes, most) and _fill(part, shard):
                    sync(part)
                    part.replace(copy)
            finally:
                part.unlink(missing_ok=True)
    except (OSError, CafeganError) as error:
        if isinstance(error, OSError) and error.errno in (errno.EDQUOT, errno.ENOSPC):
            _full_folders.add(copy.parent)  # Or each picture would start a download that fails.
            warn(
                f"No more shards are cached in {copy.parent}: {error.strerror}. Set "
                "CAFEGAN_SHARD_CACHE to a larger disk."
            )


def _reserve(part: Path, size: int, most: float) -> bool:
    """Make room by removing the copies that have lain idle longest, if that is enough."""
    folder = part.parent
    with locked(folder / "room.lock", wait=True):
        part.unlink(missing_ok=True)
        files = []
        for path in folder.iterdir():
            with suppress(FileNotFoundError):  # A part becomes a copy at any moment.
                if path.suffix != ".lock":
                    files.append(((status := path.stat()).st_mtime, status.st_size, path))
        used, free = sum(size for _, size, _ in files), shutil.disk_usage(folder).free
        lacking = size - min(most - used, free - BYTES_LEFT_FREE)
        idle = sorted(file for file in files if time.time() - file[0] > SECONDS_IN_USE)
        if lacking > sum(size for _, size, _ in idle):
            return False
        for _, freed, path in idle:
            if lacking > 0:
                path.unlink(missing_ok=True)
                lacking -= freed
        part.touch()
        os.truncate(part, size)
        return True


def _fill(part: Path, shard: Shard) -> bool:
    digest = hashlib.sha256()
    with open_tar(shard.location) as tar, part.open("r+b") as file:
        while chunk := tar.read(min(CHUNK, shard.bytes - file.tell())):
            digest.update(chunk)
            file.write(chunk)
    return digest.hexdigest() == shard.sha256


@cache
def _warn_of_slowness() -> None:
    warn(
        f"{_folder()} has no room for the shards in use, so each picture costs a request or a "
        "pass over its shard. Raise CAFEGAN_SHARD_CACHE_GB, or set CAFEGAN_SHARD_CACHE to a larger "
        "disk."
    )
