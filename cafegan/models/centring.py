"""Centring a frozen network's outputs on the training data's."""

import torch
from torch import Tensor, nn

# A dataset may have one caption for all its photos, and other prompts must then stay in range.
LEAST_RELATIVE_SPREAD = 0.1


class Centring(nn.Module):
    """Removes each channel's mean, and gives what is left a deviation of `spread`.

    Its statistics are measured once, before the first step, and are then stored like weights.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, channels: int, spread: float = 1) -> None:
        super().__init__()
        self.spread = spread
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("deviation", torch.ones(1))

    def fit(self, x: Tensor) -> None:
        rows = x.flatten(0, -2).float()
        self.mean.copy_(rows.mean(dim=0))
        least = LEAST_RELATIVE_SPREAD * rows.square().mean().sqrt()
        self.deviation.copy_((rows - self.mean).square().mean().sqrt().maximum(least))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) * (self.spread / self.deviation)


def centrings(network: nn.Module) -> dict[str, Tensor]:
    """The live statistics, by their names in the network's state."""
    return {
        name: statistic
        for prefix, module in network.named_modules()
        if isinstance(module, Centring)
        for name, statistic in module.named_buffers(prefix)
    }
