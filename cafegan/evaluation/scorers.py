"""Each metric as something that watches the generated batches go by and then gives a number."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from cafegan.metrics.frechet import Gaussian, Moments, frechet_distance
from cafegan.ranks import Ranks


class Scorer(Protocol):
    protocol: dict[str, Any]
    """How the number is made."""

    def add(self, images: Tensor, rows: slice) -> None: ...

    def result(self) -> float: ...


class FrechetScorer:
    def __init__(
        self,
        network: Callable[[Tensor], Tensor],
        reference: Gaussian,
        ranks: Ranks,
        protocol: dict[str, Any],
    ) -> None:
        self.network, self.reference, self.ranks = network, reference, ranks
        self.protocol = protocol
        self.moments = Moments(len(reference.mean), ranks.device)

    def add(self, images: Tensor, rows: slice) -> None:
        self.moments.add(self.network(images))

    def result(self) -> float:
        generated = self.moments.gaussian(self.ranks.sum)
        return self.ranks.on_main(lambda: frechet_distance(self.reference, generated))


class SimilarityScorer:
    def __init__(
        self,
        embed: Callable[[Tensor], Tensor],
        text: Tensor,
        ranks: Ranks,
        protocol: dict[str, Any],
    ) -> None:
        self.embed, self.text, self.ranks = embed, text, ranks
        self.protocol = protocol
        self.total = torch.zeros((), dtype=torch.float64)

    def add(self, images: Tensor, rows: slice) -> None:
        self.total += F.cosine_similarity(self.embed(images).cpu(), self.text[rows]).double().sum()

    def result(self) -> float:
        return float(self.ranks.sum(self.total)) / len(self.text)
