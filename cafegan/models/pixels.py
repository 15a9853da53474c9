"""Images: between 8-bit pixels and the networks' range of [-1, 1], and between sizes."""

import torch
import torch.nn.functional as F
from torch import Tensor


def from_bytes(pixels: Tensor) -> Tensor:
    return pixels.float() / 127.5 - 1


def bounded(images: Tensor) -> Tensor:
    """A generator's raw output as an image. NaN becomes black, as in GALIP's evaluation."""
    return images.float().nan_to_num(nan=-1).clamp(-1, 1)


def to_bytes(images: Tensor) -> Tensor:
    return ((bounded(images) + 1) * 127.5).round().to(torch.uint8)


def resized(images: Tensor, side: int, mode: str = "bicubic", antialias: bool = True) -> Tensor:
    """Squares of `side`. Antialiased, the result is Pillow's."""
    if images.shape[1:3] == (side, side):
        return images
    planes = images.permute(0, 3, 1, 2).to(torch.promote_types(images.dtype, torch.float32))
    return F.interpolate(planes, side, mode=mode, antialias=antialias).permute(0, 2, 3, 1)
