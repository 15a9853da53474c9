"""Layers on (batch, height, width, channels) tensors.

torch's `channels_last` holds the same bytes, but a (batch, channels, 1, 1) operand hides that
format, and the result of each affine or gate falls back to strided loops ten times slower.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cafegan.models import cpu
from cafegan.models.cpu import enlarging, winograd
from cafegan.models.recomputing import recomputed

SLOPE = 0.2
EPSILON = 1e-5
# Below this input side, a plain convolution of the enlarged map is the faster one.
SMALLEST_TRANSPOSED = 16

Pool = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def leaky_relu(x: Tensor) -> Tensor:
    return F.leaky_relu(x, SLOPE)


def mean_over(x: Tensor, *dims: int) -> Tensor:
    """In float32 or better. `mean` would divide its gradient after spreading it over the map."""
    total = x.sum(dim=dims, dtype=torch.promote_types(x.dtype, torch.float32))
    return total * (total.numel() / x.numel())


def enlarge(x: Tensor, side: int) -> Tensor:
    # Autocast would copy the map in float32, though copying pixels rounds nothing.
    with torch.autocast(x.device.type, enabled=False):
        return F.interpolate(x.permute(0, 3, 1, 2), side, mode="nearest").permute(0, 2, 3, 1)


def halve(x: Tensor) -> Tensor:
    return F.avg_pool2d(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)


class Conv(nn.Conv2d):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        bias: bool = True,
        padded: bool = True,
        stride: int = 1,
    ) -> None:
        padding = (kernel - 1) // 2 if padded else 0
        super().__init__(inputs, outputs, kernel, stride, padding, bias=bias)
        self.weight.data = self.weight.data.contiguous(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        keeps_size = self.kernel_size == (3, 3) and self.padding == self.stride == (1, 1)
        if keeps_size and cpu.suits(x) and winograd.pays(x, self.weight):
            return winograd.Convolution.apply(x, self.weight, self.bias)
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class EnlargingConv(Conv):
    """Nearest-neighbour upsampling to `side`, then a 3x3 convolution."""

    def __init__(self, inputs: int, outputs: int, side: int, bias: bool = True) -> None:
        super().__init__(inputs, outputs, 3, bias)
        self.side = side

    def forward(self, x: Tensor) -> Tensor:
        if cpu.suits(x) and enlarging.pays(x, self.side):
            return enlarging.convolve(x, self.weight, self.bias, self.side)
        if self.side != 2 * x.shape[1] or x.shape[1] < SMALLEST_TRANSPOSED:
            return super().forward(enlarge(x, self.side))
        # After doubling, neighbouring taps read the same pixel. Summing their weights gives a
        # 4x4 transposed convolution with 4/9 of the work.
        taps = self.weight.flip(2, 3).transpose(0, 1)
        taps = F.pad(taps, (1, 0, 0, 0)) + F.pad(taps, (0, 1, 0, 0))
        taps = F.pad(taps, (0, 0, 1, 0)) + F.pad(taps, (0, 0, 0, 1))
        doubled = F.conv_transpose2d(x.permute(0, 3, 1, 2), taps, self.bias, stride=2, padding=1)
        return doubled.permute(0, 2, 3, 1)


def unpooled(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    return mean, variance


def _squared_distance(x: Tensor, mean: Tensor) -> Tensor:
    return (x - mean).square()


class BatchStatistics(nn.Module):
    """What a batch norm divides by. It keeps no running average.

    In training, each `group` of neighbouring samples has its own statistics, which `pool` may
    widen, for instance to other processes. Otherwise the stored statistics are used, which
    `calibrate` measures for the weights at hand.
    """

    mean: Tensor
    variance: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("variance", torch.ones(channels))
        self.group: int | None = None
        """None is the whole batch."""
        self.pool: Pool = unpooled

    def measure(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each channel's mean, and the reciprocal of its deviation. Both broadcast over x."""
        if not self.training:
            return self.mean, torch.rsqrt(self.variance + EPSILON)
        group, pixels = self.group or len(x), range(1, x.dim() - 1)
        over_pixels = (slice(None), *(None for _ in pixels))
        tall = x.reshape(len(x) // group, -1, *x.shape[2:])  # One sample for each group.
        # `var_mean` down a column is several times slower on a CPU.
        mean = mean_over(tall, *pixels)
        squares = recomputed(_squared_distance, tall, mean.detach()[over_pixels])
        mean, variance = self.pool(mean, mean_over(squares, *pixels))
        reciprocal = torch.rsqrt(variance + EPSILON)
        if len(tall) > 1:
            mean, reciprocal = (s.repeat_interleave(group, dim=0) for s in (mean, reciprocal))
        return mean[over_pixels], reciprocal[over_pixels]


class BatchNorm(BatchStatistics):
    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        mean, reciprocal = self.measure(x)
        return (x - mean) * (self.weight * reciprocal) + self.bias


def batch_norms(network: nn.Module) -> list[BatchStatistics]:
    return [module for module in network.modules() if isinstance(module, BatchStatistics)]


@contextmanager
def grouped(norms: Iterable[BatchStatistics], group: int, pool: Pool) -> Iterator[None]:
    norms = list(norms)
    for norm in norms:
        norm.group, norm.pool = group, pool
    try:
        yield
    finally:
        for norm in norms:
            norm.group, norm.pool = None, unpooled
