"""One pass over a set of pictures, shared among ranks, and the things that collect from it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import ceil
from typing import Protocol, Self

import torch
from torch import Tensor

from cafegan.console import track
from cafegan.errors import CafeganError
from cafegan.evaluation.pictures import Pictures
from cafegan.metrics.features import FeatureNetwork, Images
from cafegan.metrics.frechet import Moments
from cafegan.models.pixels import from_bytes, to_bytes
from cafegan.ranks import Ranks


class InterruptedScoringError(Exception):
    """Raised on every rank at once, between two batches."""


class Seen:
    """A batch. Each network looks at it once, however many metrics want its features."""

    def __init__(self, rows: range, images: Images) -> None:
        self.rows, self._exact = rows, images
        # As a saved picture would be. Only GALIP's protocols skip this rounding.
        self.images = [from_bytes(to_bytes(image)) for image in images]
        self._features: dict[FeatureNetwork, Tensor] = {}

    def features(self, network: FeatureNetwork) -> Tensor:
        if network not in self._features:
            self._features[network] = network(self._exact if network.unrounded else self.images)
        return self._features[network]


class Collector(Protocol):
    def add(self, seen: Seen) -> None: ...


class Sums:
    """The moments of a network's features."""

    def __init__(self, network: FeatureNetwork, device: torch.device) -> None:
        self.network, self.moments = network, Moments(network.width, device)

    def add(self, seen: Seen) -> None:
        self.moments.add(seen.features(self.network))


class Rows:
    """A row of values for each picture. Other ranks' rows stay zero, so a sum gathers them."""

    def __init__(self, count: int, width: int, measure: Callable[[Seen], Tensor]) -> None:
        self.values, self._measure = torch.zeros(count, width), measure

    def add(self, seen: Seen) -> None:
        self.values[seen.rows.start : seen.rows.stop] = self._measure(seen)


@dataclass(frozen=True)
class Passes:
    ranks: Ranks
    batch_size: int
    should_stop: Callable[[], bool]

    @classmethod
    def on(
        cls, ranks: Ranks, batch_size: int | None = None, should_stop: Callable[[], bool] = bool
    ) -> Self:
        # A CPU is fastest while a batch's activations fit in its cache.
        return cls(ranks, batch_size or (8 if ranks.device.type == "cpu" else 16), should_stop)

    def run(self, pictures: Pictures, collectors: Iterable[Collector], label: str) -> None:
        """Each picture goes to exactly one rank, and none is padded."""
        ranks, count, size = self.ranks, len(pictures), self.batch_size
        share = range(count * ranks.index // ranks.count, count * (ranks.index + 1) // ranks.count)
        failure = None
        for start in track(range(0, ceil(count / ranks.count), size), label):
            try:
                if rows := share[start : start + size]:
                    seen = Seen(rows, [image.to(ranks.device) for image in pictures.images(rows)])
                    for collector in collectors:
                        collector.add(seen)
            except CafeganError as error:  # The other ranks must not be left waiting.
                failure = error
            stopping, failed = ranks.any(self.should_stop(), failure is not None)
            if failed:
                raise ranks.first(failure)
            if stopping:
                raise InterruptedScoringError
