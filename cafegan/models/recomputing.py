"""Elementwise functions of large maps, which keep only their inputs for the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import product
from math import ceil
from typing import Any

import torch
from torch import Tensor

from cafegan.models import cpu

LARGEST_PLAIN_SAMPLE = 2**16
# On a CPU, a piece and its intermediate results stay in the cache, so extra passes cost little.
# On a GPU, pieces only bound the memory of those results.
CPU_PIECE, GPU_PIECE = 2**20, 2**26

Function = Callable[..., Tensor]
Piece = tuple[slice, slice]

_compiler: ContextVar[Callable[[Function], Function] | None] = ContextVar("compiler", default=None)


def recomputed(function: Function, x: Tensor, *others: Tensor) -> Tensor:
    """`function(x, *others)`, where `others` have x's dimensions or broadcast along them."""
    if x[0].numel() <= LARGEST_PLAIN_SAMPLE or torch.compiler.is_compiling():
        return function(x, *others)
    if compiler := _compiler.get():
        return compiler(function)(x, *others)  # It fuses and recomputes by itself.
    return _Recomputed.apply(function, x, *others)


@contextmanager
def compiled_by(compiler: Callable[[Function], Function]) -> Iterator[None]:
    token = _compiler.set(compiler)
    try:
        yield
    finally:
        _compiler.reset(token)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Function, *inputs: Tensor) -> Tensor:
        ctx.function, ctx.pieces = function, list(_pieces(inputs[0]))
        ctx.save_for_backward(*inputs)
        result = None
        for piece in ctx.pieces:
            part = function(*(_cut(x, piece) for x in inputs))
            result = _placed(part, result, piece, inputs[0])
        assert result is not None
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, *others = ctx.saved_tensors
        of_x, of_others = None, [torch.zeros_like(other) for other in others]
        for piece in ctx.pieces:
            with torch.enable_grad():
                inputs = [_cut(whole, piece).detach().requires_grad_() for whole in (x, *others)]
                first, *rest = torch.autograd.grad(ctx.function(*inputs), inputs, gradient[piece])
            of_x = _placed(first, of_x, piece, x)
            for total, part in zip(of_others, rest, strict=True):
                _cut(total, piece).add_(part)
        return None, of_x, *of_others


def _pieces(x: Tensor) -> Iterator[Piece]:
    """Runs of samples, or of one sample's rows."""
    most = CPU_PIECE if cpu.suits(x) else GPU_PIECE
    samples, rows = max(1, most // x[0].numel()), ceil(x.shape[1] / ceil(x[0].numel() / most))
    for sample, row in product(range(0, len(x), samples), range(0, x.shape[1], rows)):
        yield slice(sample, sample + samples), slice(row, row + rows)


def _cut(x: Tensor, piece: Piece) -> Tensor:
    return x[tuple(cut if x.shape[n] > 1 else slice(None) for n, cut in enumerate(piece))]


def _placed(part: Tensor, whole: Tensor | None, piece: Piece, like: Tensor) -> Tensor:
    if part.shape == like.shape:
        return part
    whole = part.new_empty(like.shape) if whole is None else whole
    whole[piece] = part
    return whole
