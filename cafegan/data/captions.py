"""Caption embeddings, computed once for each shard and kept as sealed rows of float32."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cafegan.console import warn
from cafegan.data import cache
from cafegan.data.index import Index
from cafegan.errors import CafeganError
from cafegan.storage import GIGABYTES_AT_HOME, cache_folder, cache_is_at_home, cache_path

Embeddings = NDArray[np.float32]
Encode = Callable[[list[str]], Embeddings]


class LostEmbeddingsError(CafeganError):
    """Raised where there is no encoder to compute them again."""


class CaptionCache:
    def __init__(self, index: Index, encoder_name: str, encode: Encode | None = None) -> None:
        """With `encode`, this process replaces any embeddings that it finds lost or damaged."""
        self.index = index
        self._paths = [
            cache_path("captions", [encoder_name, shard.key], ".f32")
            for shard in index.split.shards
        ]
        self._first_rows = np.cumsum(index.caption_counts, dtype=np.int64) - index.caption_counts
        self._row_bytes = 0  # Known from the first row that is whole.
        # A forked worker cannot use the GPU, and its one thread might round otherwise.
        self._encoders = {os.getpid(): encode}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_encoders": {}}

    def overflow_to(self, folder: Path, width: int) -> None:
        """Keep the missing embeddings there, if a cache in the home folder has no room for them."""
        missing = self.missing_shards()
        needed = 4 * width * sum(self.index.split.shards[shard].captions for shard in missing)
        used = sum(map(cache.size_of, cache_folder("captions").glob("*.f32")))
        if cache_is_at_home() and used + needed > GIGABYTES_AT_HOME * 1e9:
            for shard in missing:
                self._paths[shard] = folder / self._paths[shard].name

    def has(self, shard: int) -> bool:
        """Only the last row is read, so that a start is quick. Each is checked when it is used."""
        return self._stored(shard, self.index.split.shards[shard].captions - 1) is not None

    def missing_shards(self) -> list[int]:
        return [shard for shard in range(len(self._paths)) if not self.has(shard)]

    def fill(self, shard: int, encode: Encode) -> Embeddings:
        """Always the whole shard: how captions are batched decides how they round."""
        embeddings, path = (
            encode(self.index.shard_captions(shard)).astype("<f4"),
            self._paths[shard],
        )
        rows = (cache.sealed(row.tobytes(), f"{path.name} {n}") for n, row in enumerate(embeddings))
        cache.write(path, b"".join(rows))
        return embeddings

    def embeddings(self, samples: Iterable[int], captions: Iterable[int]) -> Embeddings:
        rows = []
        for sample, caption in zip(samples, captions, strict=True):
            shard = self.index.shard_of(sample)
            first = self._first_rows[sample] - self._first_rows[self.index.shard_starts[shard]]
            stored = self._stored(shard, row := int(first + caption))
            rows.append(np.frombuffer(stored or self._refill(shard)[row].tobytes(), "<f4"))
        return np.stack(rows)

    def _stored(self, shard: int, row: int) -> bytes | None:
        path = self._paths[shard]
        size = self._row_bytes or cache.size_of(path) // self.index.split.shards[shard].captions
        if data := cache.unsealed(cache.span(path, row * size, size), f"{path.name} {row}"):
            self._row_bytes = size
        return data

    def _refill(self, shard: int) -> Embeddings:
        loss = f"The cached embeddings of {self.index.split.shards[shard].name} are lost or damaged"
        if not (encode := self._encoders.get(os.getpid())):
            raise LostEmbeddingsError(f"{loss}. Run the same command again.")
        warn(f"{loss}, and are computed again.")
        return self.fill(shard, encode)
