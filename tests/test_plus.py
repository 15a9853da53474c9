"""The parts that `cafegan-plus` adds. Its whole step is checked against the textbook's."""

import numpy as np
import pytest
import torch
from helpers import QUICK, train
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from cafegan.config.resolve import resolve
from cafegan.data.sources.shapes import list_shapes
from cafegan.data.writer import write_dataset
from cafegan.models.centring import Centring
from cafegan.training.augmentation import shifted
from cafegan.training.losses import energy_score

draws = st.floats(0, 1, exclude_max=True, width=32)


@given(st.integers(3, 20), st.floats(0, 0.5), draws, draws)
def test_a_shift_is_a_crop_of_the_mirrored_picture(side, most, down, across):
    picture, reach = np.arange(side * side * 3.0).reshape(side, side, 3), int(most * side)
    padded = np.pad(picture, [(reach, reach), (reach, reach), (0, 0)], mode="reflect")
    top, left = (int(np.float32(draw) * np.float32(2 * reach + 1)) for draw in (down, across))
    (moved,) = shifted(torch.from_numpy(picture)[None], torch.tensor([[down, across]]), most)
    np.testing.assert_array_equal(moved, padded[top : top + side, left : left + side])


def test_the_energy_score_is_least_at_the_photos_own_mean_and_spread():
    chance = torch.Generator().manual_seed(0)
    photos, noise = (torch.randn(n, 16, 16, 3, generator=chance) for n in (200, 400))
    tried = [(mean, spread) for mean in (0, 0.2, 0.4) for spread in (0, 0.25, 0.5, 0.75)]
    scores = {(m, s): energy_score(m + s * noise, 0.2 + 0.5 * photos) for m, s in tried}
    assert min(scores, key=scores.get) == (0.2, 0.5)


def test_two_equal_pictures_have_a_finite_gradient():
    pair = torch.zeros(2, 32, 32, 3, requires_grad=True)
    energy_score(pair, torch.ones(1, 40, 40, 3)).backward()
    assert pair.grad.isfinite().all() and pair.grad.all()


def test_centring_gives_the_spread_asked_for_and_survives_one_caption_for_all():
    text = 5 + torch.randn(50, 8, generator=torch.Generator().manual_seed(0))
    (centring := Centring(8, spread=0.3)).fit(text)
    assert centring(text).mean(dim=0).abs().max() < 1e-5
    assert float(centring(text).square().mean().sqrt()) == pytest.approx(0.3)
    centring.fit(text[:1].expand(50, -1))
    assert centring(text).abs().max() < 5


def test_forks_and_fine_tunes_keep_the_centre_that_their_weights_learnt_with(tmp_path, shapes):
    def centres(run):
        saved = run.checkpoints()[-1].path
        state, model = (load_file(saved / f"{n}.safetensors") for n in ("training", "generator"))
        assert torch.equal(model["centring.mean"], state["g/weights/centring.mean"])
        return torch.cat([state[name] for name in sorted(state) if "centring" in name])

    flags = *QUICK, "--recipe", "cafegan-plus", "--steps"
    write_dataset("shapes", list_shapes(12, 2), other := tmp_path / "other")
    first = train(tmp_path / "first", shapes, *flags, 1)
    fork = train(tmp_path / "fork", other, *flags, 2, "--from", first.checkpoints()[-1].path)
    tuned = train(tmp_path / "tuned", other, *flags, 1, "--init", first.path)
    assert torch.equal(centres(fork), centres(first))
    assert torch.equal(centres(tuned), centres(first))
    assert not torch.allclose(centres(train(tmp_path / "new", other, *flags, 1)), centres(first))


def test_its_own_rates_win_over_the_sizes_and_the_demos_but_not_the_users():
    demo = resolve({"recipe": "cafegan-plus", "optim.lr_d": 0.5})
    assert (demo.optim.lr_g, demo.optim.lr_d, demo.loss.penalty_weight) == (1e-3, 0.5, 0)
