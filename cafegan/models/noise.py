"""The noise that a trained generator is sampled with."""

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

BOUND = 2.0


def truncated(noise: Tensor, scale: float | None) -> Tensor:
    """`scale` times a normal truncated at ±2, from normal noise. None leaves the noise as it is.

    Each value keeps its quantile, so a seed gives much the same picture at any scale.
    """
    if scale is None:
        return noise
    tail = ndtr(torch.tensor(-BOUND))
    return scale * ndtri(tail + (1 - 2 * tail) * ndtr(noise))


def between(start: Tensor, end: Tensor, shares: Tensor) -> Tensor:
    """Points on the way between two noises. A straight line would pass through tamer noise."""
    line = torch.lerp(start, end, shares[:, None])
    lengths = torch.lerp(start.norm(), end.norm(), shares[:, None])
    return line * lengths / line.norm(dim=1, keepdim=True)
