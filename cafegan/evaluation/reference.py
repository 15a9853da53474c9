"""The real photos that generated pictures are compared with."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cafegan.data.images import View, crop, decode, resize_for_storage
from cafegan.data.index import Index
from cafegan.data.order import Stream, chance
from cafegan.metrics.frechet import Gaussian
from cafegan.storage import atomic, cache_path


class Reference:
    """Crops of a split's photos, at least as many as there are generated pictures.

    The first pass takes each photo's centre. The papers grew CUB's small test set with shifts
    and flips, and so do the later passes.
    """

    def __init__(self, index: Index, side: int, at_least: int) -> None:
        self.index, self.side = index, side
        self.passes = ceil(at_least / len(index))

    def __len__(self) -> int:
        return self.passes * len(self.index)

    def describe(self) -> dict[str, Any]:
        split = self.index.split
        return {
            "split": split.name,
            "content": split.fingerprint,
            "photos": split.samples,
            "crops": len(self),
            "crop_size": self.side,
        }

    def pixels(self, numbers: Sequence[int]) -> Tensor:
        # A photo's crops are numbered together, so that it is decoded once for all of them.
        photos = dict.fromkeys(number // self.passes for number in numbers)
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            decoded = dict(zip(photos, threads.map(self._photo, photos), strict=True))
        crops = [crop(decoded[n // self.passes], self.side, self._view(n)) for n in numbers]
        return torch.from_numpy(np.stack([np.asarray(image) for image in crops]))

    def _photo(self, sample: int) -> Any:
        region = self.index.record(sample).get("region")
        return resize_for_storage(decode(self.index.image(sample), region))

    def _view(self, number: int) -> View:
        if number % self.passes == 0:
            return View()
        return View.drawn(chance(Stream.REFERENCE_VIEWS, 0, number).random(3))


class StatisticsCache:
    """A reference's mean and covariance, kept under everything that they depend on."""

    def __init__(self, reference: Reference, protocol: str) -> None:
        self.path = cache_path("statistics", [protocol, reference.describe()], ".npz")

    def read(self) -> Gaussian:
        with np.load(self.path) as arrays:
            return Gaussian(torch.from_numpy(arrays["mu"]), torch.from_numpy(arrays["sigma"]))

    def write(self, statistics: Gaussian) -> None:
        with atomic(self.path) as partial, partial.open("wb") as file:
            np.savez(file, mu=statistics.mean.numpy(), sigma=statistics.covariance.numpy())
