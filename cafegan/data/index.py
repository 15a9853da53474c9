"""Random access to a split's shards."""

import json
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cafegan.console import track
from cafegan.data.dataset import Shard, Split
from cafegan.errors import UserError
from cafegan.storage import atomic, cache_path, file_hash

ROW = np.dtype([("image", "<i8", 2), ("record", "<i8", 2), ("captions", "<i4"), ("photo", "<u8")])
CURE = "Copy it again, or run the same `cafegan prepare` to restore it."


class Index:
    """Where each sample lies. Samples are numbered through the shards in the manifest's order.

    A shard is checked against its hash when first seen, and again whenever its file changes.
    """

    def __init__(self, split: Split) -> None:
        self.split = split
        self.shard_sizes = np.array([shard.samples for shard in split.shards])
        self.shard_starts = np.cumsum(self.shard_sizes) - self.shard_sizes
        self._paths = [split.folder / shard.name for shard in split.shards]
        self._rows = np.concatenate(
            [_rows(split.folder, shard) for shard in track(split.shards, "Indexing shards")]
        )
        self.caption_counts: NDArray[np.int32] = self._rows["captions"]
        self.photo_ids: NDArray[np.uint64] = self._rows["photo"]
        """The first 8 bytes of each source photo's SHA-256."""

    def __len__(self) -> int:
        return len(self._rows)

    def shard_of(self, sample: int) -> int:
        return int(np.searchsorted(self.shard_starts, sample, side="right")) - 1

    def image(self, sample: int) -> bytes:
        return self._read(sample, "image")

    def record(self, sample: int) -> dict[str, Any]:
        return dict(json.loads(self._read(sample, "record")))

    def caption(self, sample: int, number: int) -> str:
        return str(self.record(sample)["captions"][number])

    def shard_captions(self, shard: int) -> list[str]:
        start = self.shard_starts[shard]
        samples = range(start, start + self.shard_sizes[shard])
        return [caption for sample in samples for caption in self.record(sample)["captions"]]

    def _read(self, sample: int, member: str) -> bytes:
        offset, size = self._rows[sample][member]
        with self._paths[self.shard_of(sample)].open("rb", buffering=0) as file:
            file.seek(offset)
            return file.read(size)


def _rows(folder: Path, shard: Shard) -> NDArray[Any]:
    path = folder / shard.name
    if not path.is_file():
        raise UserError(f"The shard {path} is missing. {CURE}")
    status = path.stat()
    key = [shard.sha256, status.st_size, status.st_mtime_ns, str(ROW)]
    cached = cache_path("indexes", key, ".npy")
    if not cached.exists():
        if status.st_size != shard.bytes or file_hash(path) != shard.sha256:
            raise UserError(f"The shard {path} was cut short or changed after `prepare`. {CURE}")
        with atomic(cached) as partial, partial.open("wb") as file:
            np.save(file, np.array(list(_scan(path)), dtype=ROW))
    rows: NDArray[Any] = np.load(cached)
    if len(rows) != shard.samples:
        raise UserError(f"{path} holds {len(rows)} samples, not the {shard.samples} listed. {CURE}")
    return rows


def _scan(path: Path) -> Iterator[tuple[tuple[int, int], tuple[int, int], int, int]]:
    with tarfile.open(path, "r:") as tar, path.open("rb") as file:
        spans = {member.name: (member.offset_data, member.size) for member in tar}
        for name, (offset, size) in spans.items():
            key, _, extension = name.partition(".")
            if extension == "json":
                file.seek(offset)
                record = json.loads(file.read(size))
                photo = int(record["photo_sha256"][:16], 16)
                yield spans[f"{key}.jpg"], (offset, size), len(record["captions"]), photo
