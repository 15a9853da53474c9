"""The whole loop learns: from shards and captions to pictures that follow their prompts."""

import numpy as np
import pytest
from helpers import ON_REAL_CLIP, command, train
from PIL import Image

import cafegan

COLOURS = {"a red wall": (220, 30, 30), "green grass": (30, 180, 40), "the blue sea": (30, 50, 220)}
SMALL = "--model.generator.channels", 16, 16, "--model.generator.resolutions", 8, 16
SMALL += "--model.crop-size", 16, "--model.discriminator.channels", 32, "--batch-size", 6
BRISK = "--optim.lr-g", 2e-3, "--optim.lr-d", 2e-3, "--loss.regulariser-weight", 0


def share_nearest_to_their_own_colour(run):
    pictures = cafegan.load(run).generate(list(COLOURS), count=8)
    means = np.array([np.asarray(picture).mean(axis=(0, 1)) for picture in pictures])
    distances = np.linalg.norm(means[:, None] - np.array(list(COLOURS.values())), axis=2)
    own = np.arange(len(COLOURS)).repeat(8)
    return np.mean((distances.argmin(axis=1) == own) & (distances.min(axis=1) < 90))


@pytest.mark.parametrize(
    ("recipe", "steps"), [("dfgan", 150), pytest.param("cafegan", 350, marks=pytest.mark.slow)]
)
def test_a_run_learns_each_captions_colour(tmp_path, recipe, steps):
    (photos := tmp_path / "photos").mkdir()
    chance = np.random.default_rng(0)
    for number, (caption, colour) in enumerate([*COLOURS.items()] * 12):
        pixels = colour + chance.integers(-25, 25, (4, 4, 3))
        Image.fromarray(pixels.astype(np.uint8)).resize((64, 64)).save(photos / f"{number}.png")
        (photos / f"{number}.txt").write_text(caption)
    assert command("prepare", "folder", photos, "--out", tmp_path / "data") == 0
    call = tmp_path / "run", tmp_path / "data", *ON_REAL_CLIP, *SMALL, *BRISK, "--recipe", recipe
    assert share_nearest_to_their_own_colour(train(*call, "--steps", 0).path) < 0.1
    assert share_nearest_to_their_own_colour(train(*call, "--steps", steps).path) >= 0.9
