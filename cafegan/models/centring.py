"""Centring a frozen network's outputs on the training data's."""

import torch
from torch import Tensor, nn

# A dataset may have one caption for all its photos, and other prompts must then stay in range.
LEAST_RELATIVE_SPREAD = 0.1


class Measured(nn.Module):
    """Its buffers are measured on the data before the first step, and then stored like weights."""


class Centring(Measured):
    """Removes each channel's mean, and gives what is left a deviation of 1."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("deviation", torch.ones(1))

    def fit(self, x: Tensor) -> None:
        if self.mean.any():  # It came with a fine-tune's weights, which rely on it.
            return
        rows = x.flatten(0, -2).float()
        self.mean.copy_(rows.mean(dim=0))
        least = LEAST_RELATIVE_SPREAD * rows.square().mean().sqrt()
        self.deviation.copy_((rows - self.mean).square().mean().sqrt().maximum(least))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.deviation


class TextCentring(Centring):
    """A terse prompt lies further from the mean than captions do, and is pulled in among them."""

    def __init__(self, channels: int, spread: float = 1) -> None:
        super().__init__(channels)
        self.spread = spread

    def forward(self, x: Tensor) -> Tensor:
        x = super().forward(x)
        return self.spread * x * x.square().mean(dim=1, keepdim=True).clamp(min=1).rsqrt()


def measurements(network: nn.Module) -> dict[str, Tensor]:
    """The live statistics, by their names in the network's state."""
    return {
        name: statistic
        for prefix, module in network.named_modules()
        if isinstance(module, Measured)
        for name, statistic in module.named_buffers(prefix)
    }
