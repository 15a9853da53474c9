"""Between 8-bit pixels and the networks' range of [-1, 1]."""

import torch
from torch import Tensor


def from_bytes(pixels: Tensor) -> Tensor:
    return pixels.float() / 127.5 - 1


def bounded(images: Tensor) -> Tensor:
    """A generator's raw output as an image. NaN becomes black, as in GALIP's evaluation."""
    return images.float().nan_to_num(nan=-1).clamp(-1, 1)


def to_bytes(images: Tensor) -> Tensor:
    return ((bounded(images) + 1) * 127.5).round().to(torch.uint8)
