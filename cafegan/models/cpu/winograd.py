"""A 3x3 convolution with a quarter of the products: Winograd's F(4x4, 3x3).

Each tile of 4x4 outputs is OUT' [(TAPS w TAPS') * (IN x IN')] OUT, which takes 36 products in
place of 144 (Lavin and Gray, 2016). It rounds to about 5e-6 of the result.
"""

from functools import lru_cache
from math import ceil
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cafegan.models.cpu.mixing import Mixing, fits

TILE, TERMS, TILES_AT_ONCE = 4, 36, 512
# With fewer channels, the mixing costs as much as the products save.
FEWEST_CHANNELS = 64

# The polynomials are evaluated at 0, 1, -1, 2, -2 and infinity.
IN = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
TAPS_TIMES_24 = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
OUT = [[1, 0, 0, 0], [1, 1, 1, 1], [1, -1, 1, -1], [1, 2, 4, 8], [1, -2, 4, -8], [0, 0, 0, 1]]


def pays(x: Tensor, weight: Tensor) -> bool:
    """The weights grow fourfold, so enough tiles must share them."""
    tiles, channels = len(x) * (x.shape[1] // TILE) ** 2, weight.shape[:2]
    return fits(x, x.shape[1]) and min(channels) >= FEWEST_CHANNELS and 4 * tiles >= max(channels)


class Convolution(torch.autograd.Function):
    """With padding, on a square map. A few samples at a time, since the terms are large."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        taps = _taps_to_terms() @ weight.permute(2, 3, 0, 1).reshape(9, -1)
        # As a grouped 1x1 convolution the products go to oneDNN, which beats MKL on an AMD CPU.
        plain = [0, 0], [1, 1], [1, 1], TERMS
        kernel = torch.ops.mkldnn._reorder_convolution_weight(
            taps.view(-1, x.shape[-1], 1, 1), *plain, [1, TERMS * x.shape[-1], TILES_AT_ONCE, 1]
        )
        result = x.new_empty(*x.shape[:3], len(weight))
        read, written, samples = _mixings(x.shape[1])
        for inputs, outputs in zip(x.split(samples), result.split(samples), strict=True):
            terms = read(inputs).view(1, -1, 1, TERMS * x.shape[-1]).permute(0, 3, 1, 2)
            products = torch.ops.mkldnn._convolution_pointwise(
                terms, kernel, None, *plain, "none", [], ""
            )
            mixed = written.transposed(products.permute(0, 2, 3, 1).view(len(inputs), -1))
            torch.add(mixed.view_as(outputs), 0 if bias is None else bias, out=outputs)
        return result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, weight, _ = inputs
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        gradient, mirrored = gradient.contiguous(), weight.flip(2, 3).transpose(0, 1)
        return (
            # Itself a `Convolution`, so that the gradient penalty can differentiate it again.
            Convolution.apply(gradient, mirrored, None) if wanted[0] else None,
            _weight_gradient(x, gradient) if wanted[1] else None,
            gradient.sum(dim=(0, 1, 2)) if wanted[2] else None,
        )


def _weight_gradient(x: Tensor, gradient: Tensor) -> Tensor:
    total = x.new_zeros(TERMS, gradient.shape[-1], x.shape[-1])
    read, written, samples = _mixings(x.shape[1])
    for inputs, outputs in zip(x.split(samples), gradient.split(samples), strict=True):
        of_inputs = read(inputs).view(-1, TERMS, inputs.shape[-1]).transpose(0, 1)
        of_outputs = written(outputs).view(-1, TERMS, outputs.shape[-1]).transpose(0, 1)
        total.baddbmm_(of_outputs.mT, of_inputs)
    taps = _taps_to_terms().T @ total.flatten(1)
    return taps.view(3, 3, *total.shape[1:]).permute(2, 3, 0, 1)


@lru_cache(maxsize=32)
def _mixings(side: int) -> tuple[Mixing, Mixing, int]:
    """From the input's and from the output's pixels to the terms, and the samples at a time."""
    tiles = ceil(side / TILE)
    padded = F.pad(torch.eye(side, dtype=torch.float32), (0, 0, 1, 1 + tiles * TILE - side))
    read = _matrix(IN) @ padded.unfold(0, TILE + 2, TILE).mT
    written = _matrix(OUT) @ padded[1:-1].unflatten(0, (tiles, TILE))
    samples = max(1, TILES_AT_ONCE // tiles**2)
    return Mixing.along_both_axes(read, samples), Mixing.along_both_axes(written, samples), samples


def _taps_to_terms() -> Tensor:
    return torch.kron(_matrix(TAPS_TIMES_24), _matrix(TAPS_TIMES_24)) / 24**2


def _matrix(rows: list[list[int]]) -> Tensor:
    return torch.tensor(rows, dtype=torch.float32)
