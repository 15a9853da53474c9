"""The generator's blocks. `condition` is the noise and the text, side by side."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cafegan.models.layers import (
    SLOPE,
    BatchNorm,
    BatchStatistics,
    Conv,
    EnlargingConv,
    enlarge,
    mean_over,
)
from cafegan.models.recomputing import recomputed

REDUCTION = 32


class Affines(nn.Module):
    """Scales and shifts for each channel, each a two-layer MLP of the condition.

    The MLPs are stacked, in the order scale, shift, scale, shift, and so take two products in all.
    """

    def __init__(self, condition_width: int, channels: int, hidden: int | None, count: int) -> None:
        super().__init__()
        hidden = hidden or channels
        self.hidden = nn.Linear(condition_width, 2 * count * hidden)
        self.weight = nn.Parameter(torch.zeros(2 * count, channels, hidden))
        self.bias = nn.Parameter(torch.tensor([[1.0], [0.0]]).repeat(count, channels))

    def coefficients(self, condition: Tensor) -> tuple[Tensor, ...]:
        hidden = F.relu(self.hidden(condition)).unflatten(1, (len(self.bias), -1)).transpose(0, 1)
        outputs = torch.baddbmm(self.bias[:, None], hidden, self.weight.transpose(1, 2))
        return outputs[:, :, None, None].unbind()


def _activated(x: Tensor, *coefficients: Tensor) -> Tensor:
    for scale, shift in zip(coefficients[::2], coefficients[1::2], strict=True):
        # `addcmul` takes a pass less, and its backward pass two more.
        x = (x * scale).add_(shift) if torch.is_grad_enabled() else shift.addcmul(x, scale)
        x = F.leaky_relu_(x, SLOPE)
    return x


def _gated(x: Tensor, by_row: Tensor, by_column: Tensor) -> Tensor:
    return x * by_row * by_column


class Fuse(Affines):
    """Affine, LeakyReLU, affine, LeakyReLU."""

    def __init__(self, condition_width: int, channels: int, hidden: int | None) -> None:
        super().__init__(condition_width, channels, hidden, count=2)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        return recomputed(_activated, x, *self.coefficients(condition))


class NormalisedFuse(Affines):
    """Batch norm, affine, LeakyReLU. The first two make one scale and one shift."""

    def __init__(self, condition_width: int, channels: int, hidden: int | None) -> None:
        super().__init__(condition_width, channels, hidden, count=1)
        self.norm = BatchStatistics(channels)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        (scale, shift), (mean, reciprocal) = self.coefficients(condition), self.norm.measure(x)
        scale, shift = scale * reciprocal, shift - mean * scale * reciprocal
        return recomputed(_activated, x, scale.to(x.dtype), shift.to(x.dtype))


class CoordinateAttention(nn.Module):
    """CAFE-GAN's equations 1-7."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        reduced = max(8, channels // REDUCTION)
        self.squeeze = nn.Linear(channels, reduced, bias=False)
        self.norm = BatchNorm(reduced)
        self.row_gate = nn.Linear(reduced, channels, bias=False)
        self.column_gate = nn.Linear(reduced, channels, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        _, height, width, _ = x.shape
        context = torch.cat([mean_over(x, 2), mean_over(x, 1)], dim=1)  # (1), (2), (3)
        shared = F.hardswish(self.norm(self.squeeze(context)))  # (4)
        rows, columns = shared.split([height, width], dim=1)
        row_attention = torch.sigmoid(self.row_gate(rows))  # (5)
        column_attention = torch.sigmoid(self.column_gate(columns))  # (6)
        return recomputed(_gated, x, row_attention[:, :, None], column_attention[:, None])  # (7)


def _attention(channels: int, wanted: bool) -> nn.Module:
    return CoordinateAttention(channels) if wanted else nn.Identity()


class FusionBlock(nn.Module):
    """A residual block of the F-module."""

    def __init__(
        self, condition_width: int, channels: int, affine_width: int | None, attention: bool
    ) -> None:
        super().__init__()
        narrow = channels // 2
        self.conv1 = Conv(channels, narrow, 3)
        self.attention1 = _attention(narrow, attention)
        self.fuse1 = Fuse(condition_width, narrow, affine_width)
        self.conv2 = Conv(narrow, channels, 3)
        self.attention2 = _attention(channels, attention)
        self.fuse2 = Fuse(condition_width, channels, affine_width)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        residual = self.fuse1(self.attention1(self.conv1(x)), condition)
        return x + self.fuse2(self.attention2(self.conv2(residual)), condition)


class UpBlock(nn.Module):
    """A block of the G-module. Whatever acts on single pixels runs before the map is enlarged."""

    def __init__(
        self,
        condition_width: int,
        inputs: int,
        outputs: int,
        side: int,
        affine_width: int | None,
        attention: bool,
    ) -> None:
        super().__init__()
        self.side = side
        self.fuse1 = Fuse(condition_width, inputs, affine_width)
        self.attention1 = _attention(inputs, attention)
        self.conv1 = EnlargingConv(inputs, outputs, side)
        self.fuse2 = Fuse(condition_width, outputs, affine_width)
        self.attention2 = _attention(outputs, attention)
        self.conv2 = Conv(outputs, outputs, 3)
        self.shortcut = Conv(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        residual = self.conv1(self.attention1(self.fuse1(x, condition)))
        residual = self.conv2(self.attention2(self.fuse2(residual, condition)))
        return residual + enlarge(self.shortcut(x), self.side)


class NormalisedUpBlock(nn.Module):
    """DF-GAN+'s up block: two fusion blocks, each with two normalised affines and convolutions."""

    def __init__(
        self, condition_width: int, inputs: int, outputs: int, side: int, affine_width: int | None
    ) -> None:
        super().__init__()
        self.side = side
        widths = (inputs, outputs, outputs, outputs)
        self.fuses = nn.ModuleList(NormalisedFuse(condition_width, w, affine_width) for w in widths)
        # A bias before a batch norm would do nothing.
        later = [Conv(outputs, outputs, 3, bias=last) for last in (False, False, True)]
        self.convs = nn.ModuleList([EnlargingConv(inputs, outputs, side, bias=False), *later])
        self.shortcut = Conv(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        residual = x
        for fuse, conv in zip(self.fuses, self.convs, strict=True):
            residual = conv(fuse(residual, condition))
        return residual + enlarge(self.shortcut(x), self.side)
