"""Caption embeddings, computed once for each shard and read through memory maps."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cafegan.data.index import Index
from cafegan.storage import atomic, cache_path

Embeddings = NDArray[np.float32]


class CaptionCache:
    def __init__(self, index: Index, encoder_name: str) -> None:
        self.index = index
        self._paths = [
            cache_path("captions", [encoder_name, shard.sha256], ".npy")
            for shard in index.split.shards
        ]
        self._first_rows = np.cumsum(index.caption_counts, dtype=np.int64) - index.caption_counts

    def has(self, shard: int) -> bool:
        return self._paths[shard].exists()

    def missing_shards(self) -> list[int]:
        return [shard for shard in range(len(self._paths)) if not self.has(shard)]

    def fill(self, shard: int, encode: Callable[[list[str]], Embeddings]) -> None:
        embeddings = encode(self.index.shard_captions(shard))
        with atomic(self._paths[shard]) as partial, partial.open("wb") as file:
            np.save(file, embeddings)

    def embeddings(self, samples: Iterable[int], captions: Iterable[int]) -> Embeddings:
        rows = []
        for sample, caption in zip(samples, captions, strict=True):
            shard = self.index.shard_of(sample)
            first = self._first_rows[sample] - self._first_rows[self.index.shard_starts[shard]]
            rows.append(_mapped(self._paths[shard])[first + caption])
        return np.stack(rows)


@lru_cache(maxsize=64)
def _mapped(path: Path) -> Embeddings:
    return np.asarray(np.load(path, mmap_mode="r"))
