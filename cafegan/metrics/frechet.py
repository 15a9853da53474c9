"""The Fréchet distance between two sets of features, from their running sums."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Gaussian(NamedTuple):
    mean: Tensor
    covariance: Tensor
    rows: int = 0
    """How many it was fitted to, where that is known."""


class Moments:
    """Float64 sums, so memory does not grow with the samples and ranks can simply add theirs."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.device = torch.device("cpu") if device.type == "mps" else device  # MPS has no float64.
        self.count = 0
        self.total = torch.zeros(width, dtype=torch.float64, device=self.device)
        self.products = torch.zeros(width, width, dtype=torch.float64, device=self.device)

    def add(self, features: Tensor) -> None:
        precise = features.to(self.device).double()
        self.count += len(precise)
        self.total += precise.sum(dim=0)
        self.products.addmm_(precise.T, precise)

    def gaussian(self, combine: Callable[[Tensor], Tensor] = Tensor.cpu) -> Gaussian:
        count = int(combine(torch.tensor(self.count)))
        mean = combine(self.total) / count
        covariance = (combine(self.products) - count * mean.outer(mean)) / (count - 1)
        return Gaussian(mean, covariance, count)


def frechet_distance(a: Gaussian, b: Gaussian) -> float:
    # tr sqrt(AB) comes from the symmetric sqrt(A) B sqrt(A). Its eigenvalues are real even when
    # there are fewer samples than features.
    values, vectors = torch.linalg.eigh(a.covariance)
    root = (vectors * values.sqrt())[:, _significant(values)]
    values = torch.linalg.eigvalsh(root.T @ b.covariance @ root)
    overlap = values[_significant(values)].sqrt().sum()
    spread = a.covariance.trace() + b.covariance.trace() - 2 * overlap
    return float(((a.mean - b.mean).square().sum() + spread).clamp(min=0))


def _significant(eigenvalues: Tensor) -> Tensor:
    """The others are zeros with rounding noise, which a square root would magnify."""
    return eigenvalues > eigenvalues[-1:].clamp(min=0) * torch.finfo(eigenvalues.dtype).eps
