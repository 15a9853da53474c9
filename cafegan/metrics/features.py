"""What the feature networks share."""

from collections.abc import Callable, Sequence
from itertools import groupby

import torch
from torch import Tensor, nn

Images = Sequence[Tensor]
"""Each (height, width, 3) in [-1, 1]. Their sizes may differ."""


class FeatureNetwork(nn.Module):
    identity: str
    """Names its weights and its input. Only features with one identity can be compared."""
    width: int
    unrounded = False
    """Whether its protocol takes a generator's output without rounding it to 8 bits."""

    def prepare(self, images: Tensor) -> Tensor:
        """The network's input, for images of one size."""
        raise NotImplementedError

    def embed(self, inputs: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, images: Images) -> Tensor:
        return self.embed(by_size(self.prepare, images))


def by_size(function: Callable[[Tensor], Tensor], images: Images) -> Tensor:
    runs = groupby(images, key=lambda image: image.shape)
    return torch.cat([function(torch.stack(list(run))) for _, run in runs])


def planes(images: Tensor) -> Tensor:
    """As (batch, 3, height, width), which is what other libraries take."""
    return images.permute(0, 3, 1, 2)
