"""Enlarging and then a 3x3 convolution, with every product taken on the smaller map."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from cafegan.models.cpu.mixing import Mix, Mixing, fits

PIXELS_AT_ONCE = 4096


def pays(x: Tensor, side: int) -> bool:
    return fits(x, side) and side >= 1.5 * x.shape[1]


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, side: int) -> Tensor:
    """Each pixel meets the nine taps once, and each output sums the nine products that it needs."""
    outputs, inputs = weight.shape[:2]
    taps = weight.permute(2, 3, 0, 1).reshape(9 * outputs, inputs, 1, 1)
    # The middle tap reaches every output once, even at the border, so it carries the bias.
    bias = None if bias is None else F.pad(bias, (4 * outputs, 4 * outputs))
    summing = _summing(x.shape[1], side)
    parts = [
        Mix.apply(F.conv2d(part.permute(0, 3, 1, 2), taps, bias).permute(0, 2, 3, 1), summing)
        for part in x.split(summing.most_samples)
    ]
    return (torch.cat(parts) if len(parts) > 1 else parts[0]).view(len(x), side, side, outputs)


@lru_cache(maxsize=32)
def _summing(small: int, side: int) -> Mixing:
    identity = torch.eye(small, dtype=torch.float32)
    source_of = F.interpolate(identity[None], side, mode="nearest")[0]
    by_tap = F.pad(source_of, (1, 1)).unfold(1, side, 1)
    return Mixing.along_both_axes(by_tap, max(1, PIXELS_AT_ONCE // small**2)).transposed
