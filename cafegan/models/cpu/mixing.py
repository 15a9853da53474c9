"""Sparse linear maps between the pixels of square maps and the terms of a convolution."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

# The tables grow with the pixels, and take 100 MB at this side.
LARGEST_SIDE = 256


def fits(x: Tensor, side: int) -> bool:
    return x.shape[1] == x.shape[2] and side <= LARGEST_SIDE


@dataclass(frozen=True)
class Mixing:
    """A sparse matrix for each sample, which mixes rows of channels.

    `embedding_bag` applies it in one pass, over twice as fast as `torch.sparse`.
    """

    rows: Tensor
    columns: Tensor
    values: Tensor
    shape: tuple[int, int]
    most_samples: int

    @classmethod
    def along_both_axes(cls, along_one: Tensor, most_samples: int) -> Self:
        """From (tiles, terms, pixels). Rows run over a map's tiles, then over a tile's terms."""
        tiles, terms, side = along_one.shape
        tile, term, pixel = along_one.nonzero().T
        rows = ((tile[:, None] * tiles + tile) * terms + term[:, None]) * terms + term
        columns, values = pixel[:, None] * side + pixel, along_one[tile, term, pixel]
        entries = rows.int().flatten(), columns.int().flatten(), values.outer(values).flatten()
        return cls(*entries, ((tiles * terms) ** 2, side**2), most_samples)

    @cached_property
    def transposed(self) -> "Mixing":
        return Mixing(self.columns, self.rows, self.values, self.shape[::-1], self.most_samples)

    def __call__(self, x: Tensor) -> Tensor:
        """(samples, ..., channels) to (samples, rows, channels)."""
        sources, starts, weights = self._bags
        entries, rows = len(x) * len(self.values), len(x) * self.shape[0]
        table = x.detach().reshape(len(x) * self.shape[1], -1).contiguous()
        mixed = F.embedding_bag(
            sources[:entries],
            table,
            starts[:rows],
            mode="sum",
            per_sample_weights=weights[:entries],
        )
        return mixed.view(len(x), self.shape[0], -1)

    @cached_property
    def _bags(self) -> tuple[Tensor, Tensor, Tensor]:
        order, copies = self.rows.argsort(stable=True), self.most_samples
        sources = self.columns[order] + self.shape[1] * torch.arange(copies).int()[:, None]
        lengths = self.rows.bincount(minlength=self.shape[0]).repeat(copies)
        starts = (lengths.cumsum(0) - lengths).int()
        return sources.flatten(), starts, self.values[order].repeat(copies)


class Mix(torch.autograd.Function):
    """A `Mixing` with a gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mixing: Mixing) -> Tensor:
        ctx.mixing, ctx.shape = mixing, x.shape
        return mixing(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.mixing.transposed(gradient).view(ctx.shape), None
