"""A frozen linear layer on oneDNN, which is up to three times as fast as MKL on an AMD CPU."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary


def frozen_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`weight` is packed at its first use, and must never change."""
    if weight not in _PACKED:
        _PACKED[weight] = _Packed(weight.detach())
    return _Product.apply(x, _PACKED[weight], bias)


class _Packed:
    """A weight in the blocks that the kernel reads, for each direction that is used."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight

    @cached_property
    def forwards(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self._weight, 64)

    @cached_property
    def backwards(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self._weight.T, 64)


# By weight, since several towers share one CLIP.
_PACKED = WeakTensorKeyDictionary()


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: _Packed, bias: Tensor | None) -> Tensor:
        ctx.packed = packed
        return _times(x, packed.forwards, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _times(gradient, ctx.packed.backwards, None), None, None


def _times(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), packed, bias, "none", [], "")
