"""Sampling, exporting, loading and scoring."""

import json
import shutil

import numpy as np
import pytest
import scipy.linalg
import torch
from helpers import command, copy_of, refusal
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import cafegan
from benchmarks.pair import CPU
from cafegan.data.dataset import Dataset
from cafegan.data.images import View, crop, decode
from cafegan.evaluation.evaluator import Evaluator
from cafegan.inference.pictures import grid
from cafegan.metrics.frechet import Moments, frechet_distance
from cafegan.models.pixels import from_bytes
from cafegan.ranks import Ranks
from cafegan.runs.folder import RunFolder

PROMPT = "a red circle"


def gap(a, b):
    return np.abs(np.asarray(a, dtype=int) - np.asarray(b, dtype=int)).max()


def test_a_picture_depends_on_its_prompt_and_seed_alone(trained):
    model = cafegan.load(trained)
    (alone,) = model.generate([PROMPT], seed=4)
    crowd = model.generate(["blue " * 9, "grey", PROMPT, "a square"], seed=0, count=5)
    assert (alone.size, alone.mode, len(crowd)) == ((64, 64), "RGB", 20)
    assert gap(alone, crowd[14]) <= 1
    assert min(gap(alone, crowd[13]), gap(alone, crowd[4])) > 1


def test_an_export_needs_nothing_from_its_run(trained, tmp_path, capsys):
    run, out = copy_of(trained, tmp_path), tmp_path / "model"
    assert command("export", run, "--out", out) == 0
    assert "not empty" in refusal(capsys, "export", run, "--out", out)
    shutil.rmtree(run)
    assert {p.name for p in out.iterdir()} == {"README.md", "config.json", "generator.safetensors"}
    assert str(tmp_path.parent) not in (out / "config.json").read_text()
    assert gap(*(cafegan.load(model).generate(PROMPT)[0] for model in (out, trained))) == 0


def test_a_run_means_its_best_checkpoint_or_else_its_newest_whole_one(trained, tmp_path):
    run = RunFolder(copy_of(trained, tmp_path))
    first, second, last = run.checkpoints()
    assert cafegan.load(run.path).description.step == 6
    assert cafegan.load(first.path).description.step == 2
    (last.path / "generator.safetensors").write_bytes(b"")
    assert cafegan.load(run.path).description.step == 4
    for checkpoint, fid in ((first, 1), (second, 2)):
        checkpoint.write_scores({"metrics": {"fid-galip": fid}, "protocols": {}})
    assert cafegan.load(run.path).description.step == 2


def test_sample_writes_each_picture_inside_its_folder(trained, tmp_path, capsys):
    prompts = [PROMPT, "../../up $(x) 鳥 🐦", "long " * 300]
    assert command("sample", trained, *prompts, "--out", tmp_path, "--count", 2, "--seed", 3) == 0
    assert "ignores the rest" in capsys.readouterr().err
    assert len(list(tmp_path.iterdir())) == 7
    expected = cafegan.load(trained).generate(PROMPT, seed=4)[0]
    assert gap(Image.open(tmp_path / "000-a-red-circle-seed4.png"), expected) <= 1


def test_what_is_not_a_model_or_a_prompt_is_named(trained, shapes, tmp_path, capsys):
    out = "--out", tmp_path
    assert "does not exist" in refusal(capsys, "sample", tmp_path / "absent", PROMPT, *out)
    assert "is not a model" in refusal(capsys, "sample", shapes, PROMPT, *out)
    assert "empty" in refusal(capsys, "sample", trained, " ", *out)
    assert "no dataset.json" in refusal(capsys, "evaluate", trained, "--data", tmp_path)


@given(st.integers(1, 12), st.integers(1, 14))
def test_a_grid_shows_every_picture_whole(prompts, count):
    red = Image.new("RGB", (128, 128), "red")
    page = np.asarray(grid([red] * prompts * count, ["a caption " * 9] * prompts))
    assert (page == (255, 0, 0)).all(axis=-1).sum() == prompts * count * 128 * 128


@given(st.integers(2, 60), st.integers(1, 7), st.integers(0, 99))
def test_frechet_distance_is_the_textbook_formula(count, batch, seed):
    rng = np.random.default_rng(seed)
    a, b = (rng.normal(size=(n, 5)) @ rng.normal(size=(5, 5)) + 9 for n in (50, count))

    def gaussian(features):
        moments = Moments(5, CPU)
        for part in torch.from_numpy(features).split(batch):
            moments.add(part)
        return moments.gaussian()

    s_a, s_b = np.cov(a.T), np.cov(b.T)
    overlap = np.sqrt(scipy.linalg.eigvals(s_a @ s_b)).real.sum()
    direct = np.square(a.mean(0) - b.mean(0)).sum() + np.trace(s_a + s_b) - 2 * overlap
    assert frechet_distance(gaussian(a), gaussian(b)) == pytest.approx(direct, rel=1e-5)


def test_the_real_photos_score_perfectly(trained, shapes, clip):
    model = RunFolder(trained).checkpoints()[0].config.model
    evaluator = Evaluator(Dataset.open(shapes).split("test"), model, clip, 9, 0, Ranks(CPU))
    photos = (decode(evaluator.index.image(sample)) for sample in evaluator.prompts.samples)

    def copyist(noise, text):
        crops = [np.asarray(crop(next(photos), 64, View())) for _ in noise]
        return from_bytes(torch.from_numpy(np.stack(crops)))

    scores = evaluator.score(copyist, ["fid-galip", "clipsim", "clipsim-shuffled"])["metrics"]
    assert scores["fid-galip"] < 0.01
    assert scores["clipsim"] > scores["clipsim-shuffled"] + 0.02


def test_evaluate_prints_one_object_that_says_how_it_was_made(trained, shapes, capsys):
    assert command("evaluate", trained, "--data", shapes, "--samples", 5, "--json") == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["metrics"]["fid-galip"] > 50
    assert 0 < scores["metrics"]["clipsim"] < 0.3
    assert (scores["samples"], scores["step"]) == (5, 6)
    assert scores["protocols"]["fid-galip"]["real"]["crop_size"] == 64
    assert "Not comparable" in scores["notes"][0]
