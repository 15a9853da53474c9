"""Sampling, exporting and loading."""

import shutil

import numpy as np
import open_clip
import scipy.stats
import torch
from helpers import ON_REAL_CLIP, command, copy_of, gap, refusal, train
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import cafegan
from benchmarks.textbook import open_clip_model
from cafegan.inference.pictures import grid
from cafegan.models.noise import truncated
from cafegan.runs.folder import RunFolder
from cafegan.runs.stored import find_model

PROMPT = "a red circle"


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
    for checkpoint, fid in ((first, 1), (second, 2), (last, 3)):
        protocols = {"fid-galip": {"real": {"split": "val"}}}
        checkpoint.write_scores({"metrics": {"fid-galip": fid}, "protocols": protocols})
    assert cafegan.load(run.path).description.step == 2


def test_sample_writes_each_picture_inside_its_folder(trained, tmp_path, capsys):
    prompts = [PROMPT, "../../up $(x) 鳥 🐦", "long " * 300]
    assert command("sample", trained, *prompts, "--out", tmp_path, "--count", 2, "--seed", 3) == 0
    assert "ignores the rest" in capsys.readouterr().err
    assert [len(list(tmp_path.glob(kind))) for kind in ("*.png", "*.txt", "*")] == [7, 6, 13]
    expected = cafegan.load(trained).generate(PROMPT, seed=4)[0]
    assert gap(Image.open(tmp_path / "000-a-red-circle-seed4.png"), expected) <= 1


def test_what_is_not_a_model_or_a_prompt_is_named(trained, shapes, tmp_path, capsys):
    out = "--out", tmp_path
    assert "does not exist" in refusal(capsys, "sample", tmp_path / "absent", PROMPT, *out)
    assert "is not a model" in refusal(capsys, "sample", shapes, PROMPT, *out)
    assert "empty" in refusal(capsys, "sample", trained, " ", *out)
    assert "no prompt" in refusal(capsys, "sample", trained, *out)


@given(st.integers(1, 12), st.integers(1, 14))
def test_a_grid_shows_every_picture_whole(prompts, count):
    red = Image.new("RGB", (128, 128), "red")
    page = np.asarray(grid([red] * prompts * count, ["a caption " * 9] * prompts))
    assert (page == (255, 0, 0)).all(axis=-1).sum() == prompts * count * 128 * 128


def test_a_prompt_file_gives_the_pictures_of_its_lines(trained, tmp_path):
    (file := tmp_path / "prompts.txt").write_bytes(b"\xef\xbb\xbfa red circle\r\n\r\n007\r\n")
    assert command("sample", trained, "--prompts-file", file, "--out", tmp_path / "out") == 0
    names = sorted(path.name for path in (tmp_path / "out").glob("*.png"))
    assert names == ["000-a-red-circle-seed0.png", "001-007-seed0.png", "grid.png"]


def test_truncated_noise_is_a_scaled_normal_cut_at_two():
    quantiles = np.linspace(1e-6, 1 - 1e-6, 99)
    found = truncated(torch.from_numpy(scipy.stats.norm.ppf(quantiles)).float(), 0.88)
    np.testing.assert_allclose(found, 0.88 * scipy.stats.truncnorm.ppf(quantiles, -2, 2), atol=1e-5)


def test_truncation_to_zero_leaves_the_seed_no_say(trained, tmp_path, capsys):
    flags = "sample", trained, PROMPT, "--count", 2, "--out", tmp_path, "--truncation"
    assert command(*flags, 0) == 0
    assert gap(*map(Image.open, tmp_path.glob("000-*.png"))) == 0
    assert "cannot be" in refusal(capsys, *flags, "nan")


def test_best_of_keeps_clips_choice_and_its_seed(shapes, tmp_path, clip):
    flags = *ON_REAL_CLIP, "--steps", 6, "--optim.lr-d", 2e-3  # So that CLIP has a clear choice.
    model = cafegan.load(train(tmp_path, shapes, *flags).path)
    candidates, judge = model.generate(PROMPT, 2, count=8), open_clip_model(clip)
    inputs = torch.stack(list(map(open_clip.image_transform(224, is_train=False), candidates)))
    scores = torch.cosine_similarity(judge.encode_image(inputs), clip.text().encode([PROMPT]))
    for nth, kept in enumerate(model.generate(["blue", PROMPT], 2, count=2, best_of=4)[2:]):
        chosen, rivals = kept.info["seed"] - 2, scores.view(2, 4)[nth]
        assert chosen // 4 == nth
        assert rivals.max() - scores[chosen] < 0.2 * (rivals.max() - rivals.min())
        assert gap(kept, candidates[chosen]) <= 1


def test_an_interpolation_runs_between_its_two_pictures(trained, tmp_path, capsys):
    model, flags = cafegan.load(trained), ("--out", tmp_path, "--interpolate", 4)
    assert command("sample", trained, PROMPT, "blue", *flags, "--to-seed", 3, "--gif") == 0
    frames = np.split(np.asarray(Image.open(tmp_path / "interpolation.png")), 4, axis=1)
    assert gap(frames[0], model.generate(PROMPT)[0]) <= 1
    assert gap(frames[3], model.generate("blue", seed=3)[0]) <= 1
    assert 1 < gap(frames[0], frames[1]) < gap(frames[0], frames[3])
    assert Image.open(tmp_path / "interpolation.gif").n_frames == 6
    assert "two ends" in refusal(capsys, "sample", trained, PROMPT, *flags)


def test_a_model_loads_by_its_name_on_the_hub(trained, tmp_path, monkeypatch, capsys):
    """From the hub client's own cache, with the network off."""
    repository = tmp_path / "hub/models--lab--birds"
    assert command("export", trained, "--out", repository / "snapshots" / ("a" * 40)) == 0
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    expected = cafegan.load(trained).description
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    assert find_model("lab/birds").description == expected
    assert "model hub" in refusal(capsys, "export", "lab/fish", "--out", "out")
    assert "model hub" not in refusal(capsys, "export", "hub/fish", "--out", "out")


def test_a_checkpoint_with_an_unknown_setting_asks_for_an_upgrade(trained, tmp_path, capsys):
    file = RunFolder(run := copy_of(trained, tmp_path)).checkpoints()[-1].path / "checkpoint.json"
    file.write_text(file.read_text().replace('"range_weight"', '"future_weight"'))
    message = refusal(capsys, "export", file.parent, "--out", run / "model")
    assert "Upgrade" in message and "loss.future_weight" in message
