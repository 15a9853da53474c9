"""The parts that `cafegan-plus` adds. Its whole step is checked against the textbook's."""

import pytest
import torch
from helpers import QUICK, train
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from cafegan.config.resolve import resolve
from cafegan.data.sources.shapes import list_shapes
from cafegan.data.writer import write_dataset
from cafegan.models.centring import TextCentring
from cafegan.models.codes import LARGEST_CODE, Codes, layout
from cafegan.training.backends.orthogonal import orthogonalised

LAYOUT_WIDTH = 16 + 192


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_new_photos_codes_are_spread_like_noise_and_leave_out_what_the_caption_says():
    text, poses = 3 * normal(4000, 2, seed=1), normal(4000, 3, seed=2) * torch.tensor([3, 2, 1])
    layouts = 7 + (poses + text @ torch.eye(2, 3) / 2) @ normal(3, LAYOUT_WIDTH)
    (codes := Codes([1], 2, 3)).fit(layouts[:1000], text[:1000])
    found = codes(layouts[1000:], text[1000:])
    assert found.mean(dim=0).abs().max() < 0.1
    torch.testing.assert_close(found.T.cov(), torch.eye(3), atol=0.15, rtol=0)
    correlations = torch.cat([found, text[1000:], poses[1000:]], dim=1).T.corrcoef()[:3]
    assert correlations[:, 3:5].abs().max() < 0.15 and correlations[:, 5].norm() > 0.9


@given(st.integers(1, 20))
def test_a_layout_holds_the_means_of_cells(side):
    x = normal(2, side, side, 4)
    cells = [torch.nn.functional.adaptive_avg_pool2d(x.movedim(3, 1), n).flatten(1) for n in (4, 8)]
    torch.testing.assert_close(layout(x, [x]), torch.cat([cells[0] / 2, 0.3 * cells[1]], dim=1))


@given(st.integers(1, 6), st.integers(1, 8), st.booleans())
def test_few_or_identical_photos_give_codes_in_range(photos, width, identical):
    layouts = normal(1 if identical else photos, LAYOUT_WIDTH).expand(photos, -1)
    (codes := Codes([1], 2, width)).fit(layouts, torch.zeros(photos, 2))
    assert codes(normal(5, LAYOUT_WIDTH, seed=1), normal(5, 2)).abs().max() <= LARGEST_CODE


@given(st.integers(1, 6), st.integers(1, 3), st.integers(1, 12), st.integers(0, 99))
def test_codes_depend_on_neither_rounding_nor_the_photos_order(photos, repeats, width, seed):
    layouts = 3 + normal(photos, LAYOUT_WIDTH, seed=seed).repeat(repeats, 1)
    rounded = (layouts * (1 + 1e-6 * normal(*layouts.shape))).roll(1, dims=0)
    first, second = Codes([1], 2, width), Codes([1], 2, width)
    first.fit(layouts, text := torch.zeros(len(layouts), 2))
    second.fit(rounded, text)
    assert first.basis.any(dim=0).sum() == min(width, photos - 1)
    new = 3 + normal(5, LAYOUT_WIDTH, seed=100), torch.zeros(5, 2)
    torch.testing.assert_close(first(*new), second(*new), atol=1e-3, rtol=0)


@pytest.mark.parametrize("shape", [(8, 16, 3, 3), (64, 8, 1, 1), (1, 5, 2, 2)])
def test_orthogonalising_keeps_the_directions_and_evens_out_their_sizes(shape):
    gradient = 1e-6 * normal(*shape) * torch.logspace(0, 1, shape[0])[:, None, None, None]
    left, _, right = torch.linalg.svd(gradient.flatten(1), full_matrices=False)
    found = orthogonalised(gradient.contiguous(memory_format=torch.channels_last))
    sizes = left.T @ found.flatten(1) @ right.T
    torch.testing.assert_close(sizes, sizes.diag().diag(), atol=1e-4, rtol=0)
    assert 0.6 < sizes.diag().min() <= sizes.diag().max() < 1.25
    assert not orthogonalised(torch.zeros(shape)).any()


def test_text_is_centred_and_no_prompt_lies_further_out_than_the_spread():
    text = 5 + normal(50, 64)
    (centring := TextCentring(64, spread=0.3)).fit(text)
    assert centring(text).mean(dim=0).abs().max() < 0.02
    assert float(centring(text).square().mean().sqrt()) == pytest.approx(0.3, rel=0.1)
    assert float(centring(-text[:1]).square().mean().sqrt()) == pytest.approx(0.3)
    (centring := TextCentring(64)).fit(text[:1].expand(50, -1))
    assert centring(text[:1] + 1e-6).abs().max() < 1e-4


def test_a_fork_keeps_all_that_was_measured_and_a_fine_tune_whitens_its_codes_anew(
    tmp_path, shapes
):
    def measured(run):
        saved = run.checkpoints()[-1].path
        state, model = (load_file(saved / f"{n}.safetensors") for n in ("training", "generator"))
        assert torch.equal(model["centring.mean"], state["g/weights/centring.mean"])
        return {name: x for name, x in state.items() if "centring" in name or "codes" in name}

    def changed(run):
        return {name for name, x in measured(run).items() if not torch.equal(x, before[name])}

    flags = *QUICK, "--recipe", "cafegan-plus", "--steps"
    write_dataset("shapes", list_shapes(12, 2), other := tmp_path / "other")
    before = measured(first := train(tmp_path / "first", other, *flags, 1))
    fork = train(tmp_path / "fork", shapes, *flags, 2, "--from", first.checkpoints()[-1].path)
    assert changed(fork) == set()
    anew = {f"d/weights/codes.{name}" for name in ("mean", "prediction", "whitening")}
    assert changed(train(tmp_path / "tuned", shapes, *flags, 1, "--init", first.path)) == anew
    assert changed(train(tmp_path / "new", shapes, *flags, 1)) == before.keys()


def test_its_own_rates_win_over_the_sizes_and_the_demos_but_not_the_users():
    demo = resolve({"recipe": "cafegan-plus", "optim.lr_d": 0.5})
    assert (demo.optim.lr_g, demo.optim.lr_d, demo.loss.penalty_weight) == (1.5e-3, 0.5, 0)
