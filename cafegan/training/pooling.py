"""Batch statistics of groups that span ranks."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from cafegan.models.layers import Pool
from cafegan.ranks import Ranks


def pool_over_ranks(ranks: Ranks, pieces_per_group: int) -> Pool:
    """Each rank measures equal pieces of the batch, and neighbouring pieces make a group."""

    def pool(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        precise, own = mean.double(), len(mean)
        moments = torch.stack([precise, variance + precise.square()])
        before, after = ranks.index * own, (ranks.count - 1 - ranks.index) * own
        everyones = _SumOverRanks.apply(F.pad(moments, (0, 0, before, after)))
        of_groups = everyones.unflatten(1, (-1, pieces_per_group)).mean(dim=2)
        first, second = of_groups.repeat_interleave(pieces_per_group, dim=1).narrow(1, before, own)
        return first.to(mean.dtype), (second - first.square()).to(mean.dtype)

    return pool


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return _all_reduced(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _all_reduced(gradient)


def _all_reduced(values: Tensor) -> Tensor:
    total = values.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total
