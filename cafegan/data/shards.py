"""A shard as it was found: read through once, and then known by its stamp."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from cafegan.config.data import without_query
from cafegan.console import say
from cafegan.data.samples import Sample, read_contents
from cafegan.data.streams import Stamp, open_tar, stamp_of
from cafegan.errors import UserError
from cafegan.storage import atomic, cache_path, write_text

# Raise it when the rows, or the reading of samples, change.
INDEX_VERSION = 1
ROW = np.dtype(
    [
        *(("offset", "<i8"), ("size", "<i4"), ("crc", "<u4"), ("photo", "<u8")),
        *(("record_offset", "<i8"), ("record_size", "<i4"), ("captions", "<i4")),
        *(("region", "<i4", 4), ("aspect", "<f4")),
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
        """A node that shares no cache with the one that found the shard reads it again."""
        if not self._is_indexed() and _scan(self.location, self.stamp).sha256 != self.sha256:
            raise self.changed()
        return np.load(self.rows_file)

    def changed(self) -> UserError:
        _note_file(self.location).unlink(missing_ok=True)  # Its stamp may not have moved.
        return UserError(
            f"The shard {self.name} has changed since it was indexed. Restore it, and run the "
            "same command."
        )

    def _is_indexed(self) -> bool:
        return self.rows_file.exists() and self.records_file.exists()


def find_shard(location: str, again: bool = False) -> Shard:
    """With `again`, it is read through even if its stamp is known."""
    stamp, note = stamp_of(location), _note_file(location)
    known = Shard.model_validate_json(note.read_bytes()) if note.exists() else None
    if known and known.stamp == stamp and known._is_indexed() and not again:
        return known.model_copy(update={"location": location})
    shard = _scan(location, stamp)
    if known and known.sha256 != shard.sha256:
        say(f"The shard {shard.name} has changed since it was last indexed.")
    write_text(note, shard.model_copy(update={"location": shard.name}).model_dump_json())
    return shard


def _note_file(location: str) -> Path:
    return cache_path("indexes", [location, INDEX_VERSION], ".json")


def _scan(location: str, stamp: Stamp) -> Shard:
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
    with atomic(shard.records_file) as partial, partial.open("wb") as file:
        rows = []
        for sample in contents.samples:
            start = file.tell()
            rows.append(_row(sample, start, file.write(json.dumps(sample.record).encode() + b"\n")))
    with atomic(shard.rows_file) as partial, partial.open("wb") as file:
        np.save(file, np.array(rows, dtype=ROW))
    return shard


def _row(sample: Sample, record_offset: int, record_size: int) -> tuple[object, ...]:
    captions, region = len(sample.record["captions"]), sample.record.get("region") or (0, 0, 0, 0)
    return *sample.picture, record_offset, record_size, captions, region, sample.aspect
