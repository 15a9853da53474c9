"""A shard as it was found: read through once, and then known by its stamp."""

import builtins
import io
import json
import zlib
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from cafegan.config.data import without_query
from cafegan.console import say
from cafegan.data import cache
from cafegan.data.samples import Sample, read_contents
from cafegan.data.streams import Stamp, open_tar, stamp_of
from cafegan.errors import UserError
from cafegan.storage import cache_path

# Raise it when the rows, or the reading of samples, change.
INDEX_VERSION = 2
ROW = np.dtype(
    [
        *(("offset", "<i8"), ("size", "<i4"), ("crc", "<u4"), ("photo", "<u8")),
        *(("record_offset", "<i8"), ("record_size", "<i4"), ("record_crc", "<u4")),
        *(("captions", "<i4"), ("region", "<i4", 4), ("aspect", "<f4")),
    ]
)


class Shard(BaseModel, frozen=True):
    location: str
    stamp: Stamp
    sha256: str
    """Like `bytes`, that of the tar without any gzip."""
    bytes: int
    samples: int
    captions: int
    skipped: dict[str, int]

    @property
    def name(self) -> str:
        return without_query(self.location)

    @property
    def seekable(self) -> bool:
        """Whether one sample can be read from the source without all that lies before it."""
        return self.stamp.seekable and self.stamp.size == self.bytes

    @property
    def key(self) -> list[object]:
        return [self.sha256, INDEX_VERSION]

    @property
    def records_file(self) -> Path:
        return cache_path("indexes", self.key, ".jsonl")

    @property
    def rows_file(self) -> Path:
        return cache_path("indexes", self.key, ".npy")

    def rows(self) -> NDArray[Any]:
        stored = cache.load(self.rows_file)
        return np.load(io.BytesIO(stored)) if stored else self._scan_again().rows

    def records(self) -> builtins.bytes:
        """A line of JSON for each sample."""
        return cache.load(self.records_file) or self._scan_again().records

    def changed(self) -> UserError:
        with suppress(OSError):
            _note_file(self.location).unlink()  # Its stamp may not have moved.
        return UserError(
            f"The shard {self.name} has changed since it was indexed. Restore it, and run the "
            "same command."
        )

    def missing(self) -> UserError:
        return UserError(f"The shard {self.name} has gone missing. Restore it.")

    def _is_indexed(self) -> bool:
        """The records are many, so only their length is checked now, and each when it is read."""
        if not (stored := cache.load(self.rows_file)):
            return False
        length = np.load(io.BytesIO(stored))["record_size"].sum(dtype=np.int64)
        return bool(cache.size_of(self.records_file) == length + cache.SEAL_BYTES)

    def _scan_again(self) -> "_Scan":
        """For a cache that was harmed, or that is not the one of the node that found the shard."""
        try:
            scan = _scan(self.location, self.stamp)
        except FileNotFoundError:
            raise self.missing() from None
        if scan.shard.sha256 != self.sha256:
            raise self.changed()
        return scan


class _Scan(NamedTuple):
    shard: Shard
    rows: NDArray[Any]
    records: bytes


def find_shard(location: str, again: bool = False) -> Shard:
    """With `again`, it is read through even if its stamp is known."""
    stamp, note = stamp_of(location), cache.load(_note_file(location))
    known = Shard.model_validate_json(note) if note else None
    if known and known.stamp == stamp and not again and known._is_indexed():
        return known.model_copy(update={"location": location})
    shard = _scan(location, stamp).shard
    if known and known.sha256 != shard.sha256:
        say(f"The shard {shard.name} has changed since it was last indexed.")
    public = shard.model_copy(update={"location": shard.name})
    cache.keep(_note_file(location), public.model_dump_json().encode())
    return shard


def _note_file(location: str) -> Path:
    return cache_path("indexes", [location, INDEX_VERSION], ".json")


def _scan(location: str, stamp: Stamp) -> _Scan:
    with open_tar(location) as stream:
        contents = read_contents(stream, location)
    shard = Shard(
        location=location,
        stamp=stamp,
        sha256=contents.sha256,
        bytes=contents.bytes,
        samples=len(contents.samples),
        captions=sum(len(sample.record["captions"]) for sample in contents.samples),
        skipped=contents.skipped,
    )
    # The records are copied out, so that reading a caption never fetches a shard.
    lines = [json.dumps(sample.record).encode() + b"\n" for sample in contents.samples]
    offsets = accumulate(map(len, lines), initial=0)
    rows = np.array(list(map(_row, contents.samples, offsets, lines)), dtype=ROW)
    np.save(stored := io.BytesIO(), rows)
    cache.keep(shard.records_file, records := b"".join(lines))
    cache.keep(shard.rows_file, stored.getvalue())
    return _Scan(shard, rows, records)


def _row(sample: Sample, record_offset: int, line: bytes) -> tuple[object, ...]:
    captions, region = len(sample.record["captions"]), sample.record.get("region") or (0, 0, 0, 0)
    record = record_offset, len(line), zlib.crc32(line)
    return *sample.picture, *record, captions, region, sample.aspect
