"""Batch statistics measured for a generator's own weights."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from cafegan.models.layers import batch_norms, unpooled


class _RunningPool:
    """Pools each batch's statistics with those of the equal batches before it."""

    def __init__(self) -> None:
        self.means: list[Tensor] = []
        self.variances: list[Tensor] = []

    def __call__(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        self.means.append(mean)
        self.variances.append(variance)
        return self.pooled()

    def pooled(self) -> tuple[Tensor, Tensor]:
        between, mean = torch.var_mean(torch.stack(self.means), dim=0, correction=0)
        return mean, between + torch.stack(self.variances).mean(dim=0)


@torch.no_grad()
def calibrate(generator: nn.Module, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Store the statistics of (noise, text) batches, so that no picture depends on its batch."""
    pools = {norm: _RunningPool() for norm in batch_norms(generator)}
    if pools:
        for norm, pool in pools.items():
            norm.pool = pool
        generator.train()
        for noise, text in batches:
            generator(noise, text)
        for norm, pool in pools.items():
            (norm.mean,), (norm.variance,) = pool.pooled()
            norm.pool = unpooled
    generator.eval()
