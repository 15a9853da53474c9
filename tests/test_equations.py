"""CAFE-GAN's equations 1-11, each against a direct evaluation in float64."""

from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from cafegan.config.schema import DiscriminatorConfig, LossConfig
from cafegan.models.blocks import CoordinateAttention
from cafegan.models.discriminator import ClipDiscriminator
from cafegan.training import losses

B, H, W, C = 3, 5, 4, 6


def randomised(module):
    torch.manual_seed(0)
    for parameter in module.double().parameters():
        parameter.data.normal_(std=0.3)
    return module.requires_grad_(False)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.fixture
def coa():
    """The module's input and output, and what passed between its layers."""
    module = randomised(CoordinateAttention(C))
    seen = {}
    for name, layer in module.named_children():
        layer.register_forward_hook(
            lambda _, given, out, name=name: seen.update({name: (given[0].numpy(), out.numpy())})
        )
    x = 3 * torch.randn(B, H, W, C, dtype=torch.float64)
    y = module(x).numpy()
    return SimpleNamespace(
        x=x.numpy(),
        y=y,
        weights={name: p.numpy() for name, p in module.named_parameters()},
        f_cat=seen["squeeze"][0],
        f_s=np.concatenate([seen["row_gate"][0], seen["column_gate"][0]], axis=1),
        a_h=sigmoid(seen["row_gate"][1]),
        a_w=sigmoid(seen["column_gate"][1]),
    )


def test_equation_1_averages_each_row(coa):
    for b, i, c in product(range(B), range(H), range(C)):
        assert coa.f_cat[b, i, c] == pytest.approx(sum(coa.x[b, i, j, c] for j in range(W)) / W)


def test_equation_2_averages_each_column(coa):
    for b, j, c in product(range(B), range(W), range(C)):
        assert coa.f_cat[b, H + j, c] == pytest.approx(sum(coa.x[b, i, j, c] for i in range(H)) / H)


def test_equation_3_joins_them_along_space(coa):
    assert coa.f_cat.shape == (B, H + W, C)
    np.testing.assert_allclose(coa.f_cat, np.hstack([coa.x.mean(axis=2), coa.x.mean(axis=1)]))


def test_equation_4_is_convolution_batch_norm_and_h_swish(coa):
    mixed = np.einsum("mc,bpc->bpm", coa.weights["squeeze.weight"], coa.f_cat)
    normal = (mixed - mixed.mean(axis=(0, 1))) / np.sqrt(mixed.var(axis=(0, 1)) + 1e-5)
    v = normal * coa.weights["norm.weight"] + coa.weights["norm.bias"]
    np.testing.assert_allclose(coa.f_s, v * np.clip(v + 3, 0, 6) / 6)
    assert [CoordinateAttention(c).squeeze.out_features for c in (16, 256, 512)] == [8, 8, 16]


def test_equation_5_gates_the_rows(coa):
    direct = np.einsum("cm,bim->bic", coa.weights["row_gate.weight"], coa.f_s[:, :H])
    np.testing.assert_allclose(coa.a_h, sigmoid(direct))


def test_equation_6_gates_the_columns(coa):
    direct = np.einsum("cm,bjm->bjc", coa.weights["column_gate.weight"], coa.f_s[:, H:])
    np.testing.assert_allclose(coa.a_w, sigmoid(direct))


def test_equation_7_reweights_each_pixel(coa):
    for b, i, j, c in product(range(B), range(H), range(W), range(C)):
        direct = coa.x[b, i, j, c] * coa.a_h[b, i, c] * coa.a_w[b, j, c]
        assert coa.y[b, i, j, c] == pytest.approx(direct)


@pytest.fixture
def game():
    vit = SimpleNamespace(width=3, grid=2, require_blocks=lambda count: None)
    d = randomised(ClipDiscriminator(DiscriminatorConfig(channels=5, head_channels=6), 4, vit))
    real, fake = (tuple(3 * torch.randn(3, B, 2, 2, 3, dtype=torch.float64)) for _ in "rf")
    text, other, embedding = 3 * torch.randn(3, B, 4, dtype=torch.float64)

    def terms(**settings):
        return losses.discriminator_loss(d, real, fake, text, other, LossConfig(**settings))

    return SimpleNamespace(**locals())


def direct_regulariser(game):
    total = 0
    for f_r, f_g in zip(game.d.features(game.real), game.d.features(game.fake), strict=True):
        _, height, width, channels = f_r.shape
        places = product(range(B), range(height), range(width), range(channels))
        total += sum(float(f_r[p] - f_g[p]) ** 2 for p in places) / (channels * height * width) / B
    return total


def slope_norms(score, inputs):
    """Each sample's gradient norm, by central differences."""
    squares = torch.zeros(B, dtype=torch.float64)
    for place in np.ndindex(inputs.shape[1:]):
        nudge = torch.zeros_like(inputs)
        nudge[(slice(None), *place)] = 1e-6
        squares += ((score(inputs + nudge) - score(inputs - nudge)) / 2e-6) ** 2
    return squares.sqrt()


def test_equation_8_is_the_mean_squared_gap_at_each_scale(game):
    assert len(game.d.features(game.real)) == 3
    assert float(game.terms()["loss/regulariser"]) == pytest.approx(direct_regulariser(game))


def test_equation_9_adds_it_at_a_thousandth(game):
    added = game.terms()["loss/d"] - game.terms(regulariser_weight=0)["loss/d"]
    assert float(added) == pytest.approx(1e-3 * direct_regulariser(game))


def test_equation_10_is_the_discriminators_loss(game):
    d, zero = game.d, torch.zeros(())
    by_image = slope_norms(lambda c: d(c.unbind(1), game.text), torch.stack(game.real, dim=1))
    by_text = slope_norms(lambda e: d(game.real, e), game.text)
    penalty = 2 * ((by_image + by_text) ** 6).mean()
    direct = (
        -torch.minimum(zero, -1 + d(game.real, game.text)).mean()
        - torch.minimum(zero, -1 - d(game.fake, game.text)).mean() / 2
        - torch.minimum(zero, -1 - d(game.real, game.other)).mean() / 2
        + penalty
        + 1e-3 * direct_regulariser(game)
    )
    assert 1e-3 < penalty < 1e3
    assert float(game.terms()["loss/d"]) == pytest.approx(float(direct), rel=1e-6)
    joint = 2 * ((by_image**2 + by_text**2) ** 3).mean()
    assert float(game.terms(penalty_norm="joint")["loss/penalty"]) == pytest.approx(float(joint))


def test_equation_11_is_the_generators_loss(game):
    pairs = zip(game.embedding, game.text, strict=True)
    similarity = sum(a @ b / (a.norm() * b.norm()) for a, b in pairs) / B
    direct = -game.d(game.fake, game.text).mean() - 4 * similarity
    fake = losses.Generated(torch.tensor([0.5, -1.5, 4.0, -3.0]), game.fake, game.embedding)
    terms = losses.generator_loss(game.d, fake, game.text, LossConfig())
    assert float(terms["loss/g"]) == pytest.approx(float(direct))
    bounded = losses.generator_loss(game.d, fake, game.text, LossConfig(range_weight=2))
    assert float(bounded["loss/g"]) == pytest.approx(float(direct) + 2 * (2 + 1) / 4)
