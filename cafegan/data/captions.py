"""Caption embeddings, computed once for each shard and kept as rows of float32."""

from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cafegan.data.index import Index
from cafegan.storage import (
    GIGABYTES_AT_HOME,
    atomic,
    cache_folder,
    cache_is_at_home,
    cache_path,
    read_span,
)

Embeddings = NDArray[np.float32]


class CaptionCache:
    def __init__(self, index: Index, encoder_name: str) -> None:
        self.index = index
        self._paths = [
            cache_path("captions", [encoder_name, shard.key], ".f32")
            for shard in index.split.shards
        ]
        self._first_rows = np.cumsum(index.caption_counts, dtype=np.int64) - index.caption_counts

    def overflow_to(self, folder: Path, width: int) -> None:
        """Keep the missing embeddings there, if a cache in the home folder has no room for them."""
        missing = self.missing_shards()
        needed = 4 * width * sum(self.index.split.shards[shard].captions for shard in missing)
        used = sum(path.stat().st_size for path in cache_folder("captions").glob("*.f32"))
        if cache_is_at_home() and used + needed > GIGABYTES_AT_HOME * 1e9:
            for shard in missing:
                self._paths[shard] = folder / self._paths[shard].name

    def has(self, shard: int) -> bool:
        return self._paths[shard].exists()

    def missing_shards(self) -> list[int]:
        return [shard for shard in range(len(self._paths)) if not self.has(shard)]

    def fill(self, shard: int, encode: Callable[[list[str]], Embeddings]) -> None:
        embeddings = encode(self.index.shard_captions(shard))
        with atomic(self._paths[shard]) as partial:
            partial.write_bytes(embeddings.astype("<f4").tobytes())

    def embeddings(self, samples: Iterable[int], captions: Iterable[int]) -> Embeddings:
        rows = []
        for sample, caption in zip(samples, captions, strict=True):
            shard = self.index.shard_of(sample)
            first = self._first_rows[sample] - self._first_rows[self.index.shard_starts[shard]]
            size = self._row_bytes
            rows.append(read_span(self._paths[shard], int(first + caption) * size, size))
        return np.stack([np.frombuffer(row, "<f4") for row in rows])

    @cached_property
    def _row_bytes(self) -> int:
        return self._paths[0].stat().st_size // self.index.split.shards[0].captions
