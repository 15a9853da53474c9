"""What must hold for every recipe."""

import math
from itertools import product

import pytest
import torch
from helpers import QUICK, command, final_bytes, gap, refusal, train

import cafegan
from benchmarks.pair import CPU
from cafegan.config.resolve import preset_names, resolve
from cafegan.config.settings import flatten
from cafegan.data.sources.shapes import SCENES, share_with_right_colours
from cafegan.models.networks import Networks

RECIPES = preset_names("recipe")
MODELS = ["cafegan", "cafegan-plus", "galip", "dfgan", "dfgan-plus"]
long = pytest.mark.long


def settings(recipe, size="paper"):
    config = resolve({"recipe": recipe, "size": size, "data": "unused"})
    return flatten(config.model_dump(exclude={"recipe", "run"}))


def test_the_ablation_runs_from_dfgan_to_cafegan_by_three_separate_parts():
    baseline = settings("dfgan")
    parts = {
        part: {k: v for k, v in settings(f"ablation-{part}").items() if v != baseline[k]}
        for part in "fgd"
    }
    assert sum(map(len, parts.values())) == len(parts["f"] | parts["g"] | parts["d"])
    for one, other in ("fg", "fd", "gd"):
        assert settings(f"ablation-{one}{other}") == baseline | parts[one] | parts[other]
    assert settings("cafegan") == baseline | parts["f"] | parts["g"] | parts["d"]


@pytest.mark.parametrize(("recipe", "size"), list(product(RECIPES, ["paper", "small"])))
def test_pictures_have_the_stated_side_and_get_one_logit(recipe, size, clip):
    config = resolve({"recipe": recipe, "size": size, "data": "unused"}).model
    networks = Networks.build(config, type(clip)(config.clip), 0, CPU)
    with torch.no_grad():
        noise = torch.zeros(1, config.generator.noise_width)
        images = networks.generator(noise, text := torch.ones(1, 512))
        real = torch.zeros(1, config.crop_size, config.crop_size, 3)
        logits = [networks.discriminator(networks.perceive(x)[0], text) for x in (images, real)]
    as_dfgan = recipe.startswith("dfgan") or recipe in ("ablation-f", "ablation-d", "ablation-fd")
    side = 128 if size == "small" else 256 if as_dfgan else 224
    assert images.shape == (1, side, side, 3)
    assert [logit.shape for logit in logits] == [(1,), (1,)]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_resumes_exactly_and_draws_each_picture_on_its_own(recipe, tmp_path, shapes):
    flags = *QUICK, "--recipe", recipe
    whole, parted = (train(tmp_path / f"{n}", shapes, *flags, "--steps", n).path for n in (3, 1))
    assert final_bytes(train(parted, shapes, *flags, "--steps", 3).path) == final_bytes(whole)
    assert command("export", whole, "--out", tmp_path / "model") == 0
    model, prompts = cafegan.load(tmp_path / "model"), [scene.caption for scene in SCENES[:16]]
    together, backwards = model.generate(prompts, 5), model.generate(prompts[::-1], 5)
    (alone,) = model.generate(prompts[3], 5)
    assert max(gap(alone, together[3]), gap(alone, backwards[12])) <= 1
    assert gap(alone, model.generate(prompts[3], 6)[0]) > 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--model.generator.resolutions", 1, 8, 64), "must start at CLIP's grid"),
        (("--model.generator.resolutions", 64, 32, 16), "must not shrink"),
        (("--model.generator.resolutions", 8, 64, 10**5), "must not pass"),
        (("--model.generator.resolutions", 8, 64), "one value for each"),
        (("--model.generator.up-block", "normalised"), "no attention"),
        (("--loss.reconstruction-weight", 1), "unless D reads resnet"),
        (("--model.text.encoder", "damsm", "--loss.similarity-weight", 1), "must be 0"),
    ],
)
def test_what_cannot_be_built_is_refused(flags, cause, tmp_path, shapes, capsys):
    assert cause in refusal(capsys, "train", "--run", tmp_path, "--data", shapes, *QUICK, *flags)


@long
@pytest.mark.parametrize("recipe", MODELS)
def test_a_recipe_learns_the_shapes(recipe, tmp_path):
    assert command("train", "--recipe", recipe, "--run", tmp_path, "--wandb.mode", "disabled") == 0
    images = cafegan.load(tmp_path).generate([scene.caption for scene in SCENES], 1000, count=2)
    assert share_with_right_colours(images) >= 0.9


@long
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_takes_steps_at_the_papers_size_on_birds(recipe, tmp_path, shared):
    assert command("prepare", "cub", shared("data/cub-originals"), "--out", tmp_path / "cub") == 0
    flags = "--recipe", recipe, "--batch-size", 2, "--steps", 2, "--log-every", 1
    flags += "--sample-every", 0, "--ema.calibration-samples", 1, "--wandb.mode", "disabled"
    rows = train(tmp_path / "run", tmp_path / "cub", *flags).log.rows()
    assert [math.isfinite(row["loss/d"] + row["loss/g"]) for row in rows] == [True, True]
