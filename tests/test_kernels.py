"""The layers that save arithmetic or memory, against torch's own in float64."""

import gc
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from cafegan.models import recomputing
from cafegan.models.cpu import linear, winograd
from cafegan.models.layers import Conv, EnlargingConv

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


def drawn(*shapes):
    chance = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=chance) for shape in shapes]


def assert_same(fast, plain, inputs, dtype=torch.float32):
    """In the result and in every gradient."""

    def outcomes(function, dtype):
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        result = function(*leaves)
        (direction,) = drawn(result.shape)
        return result, *torch.autograd.grad(result, leaves, direction.to(dtype))

    for found, true in zip(outcomes(fast, dtype), outcomes(plain, torch.float64), strict=True):
        assert found.shape == true.shape
        assert (found - true).norm() <= 5e-5 * (true.norm() + 1)


def convolved(x, weight, bias, side=None):
    planes = F.interpolate(x.permute(0, 3, 1, 2), side or x.shape[1])
    return F.conv2d(planes, weight, bias, padding=1).permute(0, 2, 3, 1)


@given(samples=st.integers(1, 7), side=st.integers(1, 50), channels=st.sampled_from([1, 3, 16]))
def test_winograd_is_the_convolution(samples, side, channels):
    inputs = drawn((samples, side, side, channels), (5, channels, 3, 3), (5,))
    assert_same(winograd.Convolution.apply, convolved, inputs)


def test_winograd_can_be_differentiated_twice_as_the_penalty_does():
    def slope(convolve):
        def of(x, weight, bias):
            result, pull_back = torch.func.vjp(lambda x: convolve(x, weight, bias).sin(), x)
            return pull_back(torch.ones_like(result))[0]

        return of

    x, weight, bias = drawn((3, 10, 10, 4), (6, 4, 3, 3), (6,))
    assert_same(slope(winograd.Convolution.apply), slope(convolved), [x, weight / 6, bias])


@pytest.mark.parametrize(
    ("shape", "uses"),
    [((16, 16, 64), 1), ((16, 16, 32), 0), ((3, 3, 64), 0), ((16, 20, 64), 0), ((260, 260, 64), 0)],
)
def test_a_layer_takes_winograd_only_where_it_fits_and_pays(shape, uses):
    with patch.object(winograd.Convolution, "apply") as convolution:
        Conv(shape[-1], shape[-1], 3)(torch.zeros(1, *shape))
    assert convolution.call_count == uses


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["cpu's", "gpu's"])
@given(samples=st.integers(1, 5), side=st.integers(1, 40), factor=st.sampled_from([1, 1.75, 2, 3]))
def test_enlarging_convolution_is_upsampling_then_convolution(dtype, samples, side, factor):
    layer = EnlargingConv(3, 2, int(side * factor))

    def fast(x, weight, bias):
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, x)

    inputs = drawn((samples, side, side, 3), (2, 3, 3, 3), (2,))
    assert_same(fast, lambda *inputs: convolved(*inputs, layer.side), inputs, dtype)


@given(rows=st.integers(1, 70), inputs=st.integers(1, 70), outputs=st.integers(1, 70))
def test_the_frozen_product_is_the_linear_layer(rows, inputs, outputs):
    x, weight, bias = drawn((2, rows, inputs), (outputs, inputs), (outputs,))
    assert_same(
        lambda x: linear.frozen_linear(x, weight, bias),
        lambda x: F.linear(x, weight.double(), bias.double()),
        [x],
    )


def test_a_packed_weight_goes_when_its_layer_does():
    gc.collect()
    before, (x, weight) = len(linear._PACKED), drawn((2, 8), (4, 8))
    linear.frozen_linear(x, weight, None)
    assert len(linear._PACKED) == before + 1
    del weight
    assert len(linear._PACKED) == before


@given(samples=st.integers(1, 5), side=st.integers(1, 9), piece=st.integers(1, 600))
def test_recomputing_in_pieces_changes_no_value(samples, side, piece):
    def function(x, by_sample, by_row, by_column, shared):
        return (x * by_sample + shared).sin() * by_row * by_column

    shapes = [(samples, *sides, 3) for sides in ((side, side), (1, 1), (side, 1), (1, side))]
    with patch.multiple(recomputing, CPU_PIECE=piece, LARGEST_PLAIN_SAMPLE=0):
        inputs = drawn(*shapes, (1, 1, 1, 3))
        assert_same(lambda *inputs: recomputing.recomputed(function, *inputs), function, inputs)
