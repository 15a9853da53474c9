import json
import math
import os
import shutil
import subprocess

import pytest
import torch
import yaml
from helpers import (
    CAFEGAN,
    ON_REAL_CLIP,
    QUICK,
    command,
    copy_of,
    every_line_once,
    final_bytes,
    logged_steps,
    refusal,
    spawn,
    train,
    words,
)
from safetensors.torch import load_file

from cafegan.config.migrate import migrated
from cafegan.runs.folder import RunFolder
from cafegan.runs.selection import winners
from cafegan.training import losses, machine


def test_a_run_folder_holds_what_the_docs_say(trained):
    run = RunFolder(trained)
    assert [checkpoint.step for checkpoint in run.checkpoints()] == [2, 4, 6]
    assert {p.suffix for p in run.checkpoint_folder.glob("*/*.*")} == {".json", ".safetensors"}
    assert sorted(p.stem for p in run.sample_folder.iterdir()) == ["step-00000004", "step-00000006"]
    assert every_line_once(trained, 6)
    for row in run.log.rows():
        assert {"loss/d", "loss/g", "samples_per_second", "time/data"} <= row.keys()
        assert all(map(math.isfinite, row.values()))
    assert yaml.safe_load(run.config_file.read_text())["precision"] == "float32"
    assert (run.state()["state"], run.state()["step"]) == ("finished", 6)


def test_a_larger_steps_extends_a_run_exactly(trained, shapes, tmp_path):
    run = train(tmp_path / "run", shapes, *QUICK, "--steps", 0).path
    assert command("train", "--run", run, "--steps", 3) == 0
    moved = shutil.copytree(shapes, tmp_path / "moved data")
    train(run.rename(tmp_path / "moved run"), moved, "--steps", 6)
    assert final_bytes(tmp_path / "moved run") == final_bytes(trained)
    assert every_line_once(tmp_path / "moved run", 6)


@pytest.mark.parametrize(
    "flags",
    [("--precision", "bf16", "--optim.beta1", 0.5), ("--precision", "fp16", "--micro-batches", 2)],
)
def test_resume_is_exact_in_half_precision(shapes, tmp_path, flags):
    whole = train(tmp_path / "whole", shapes, *QUICK, *flags, "--steps", 6)
    for steps in (1, 4, 6):
        train(tmp_path / "parts", shapes, *QUICK, *flags, "--steps", steps)
    assert final_bytes(tmp_path / "parts") == final_bytes(whole.path)
    state = load_file(whole.checkpoints()[-1].path / "training.safetensors")
    assert state["g/updates"] > 0 < state["d/updates"]


def test_a_runs_config_repeats_it_and_another_seed_does_not(trained, tmp_path):
    again = ["train", "--config", trained / "config.yaml", "--run"]
    assert command(*again, tmp_path / "same") == command(*again, tmp_path / "b", "--seed", 1) == 0
    assert final_bytes(tmp_path / "same") == final_bytes(trained) != final_bytes(tmp_path / "b")


@pytest.mark.usefixtures("quick_judge")
def test_scoring_changes_no_weight_and_a_missed_score_is_made_up(trained, shapes, tmp_path):
    flags = *QUICK, "--steps", 6, "--eval-every", 4, "--eval-samples", 5
    run = train(tmp_path / "run", shapes, *flags)
    assert final_bytes(run.path) == final_bytes(trained)
    scores = {row["step"]: row["fid-galip"] for row in run.log.rows() if "fid-galip" in row}
    assert list(scores) == [4, 6]
    assert winners(run.checkpoints())[0].value == min(scores.values())
    (run.checkpoints()[-1].path / "scores.json").unlink()
    train(run.path, shapes, *flags)
    assert run.checkpoints()[-1].scores["metrics"] == {"fid-galip": scores[6]}
    assert every_line_once(run.path, 6)


def test_a_fork_has_its_parents_state_and_its_own_settings(trained, tmp_path, capsys):
    fork = ["train", "--from", RunFolder(trained).checkpoints()[0].path, "--run"]
    assert command(*fork, tmp_path / "same") == 0
    assert final_bytes(tmp_path / "same") == final_bytes(trained)
    assert command(*fork, tmp_path / "slow", "--optim.lr-g", 1e-5) == 0
    assert final_bytes(tmp_path / "slow") != final_bytes(trained)
    assert [row["step"] for row in RunFolder(tmp_path / "slow").log.rows()] == [3, 4, 5, 6]
    assert "has begun" in refusal(capsys, *fork, copy_of(trained, tmp_path))
    assert "keeps the model" in refusal(capsys, *fork, tmp_path / "c", "--model.crop-size", 32)


def test_a_batch_that_does_not_fit_is_split_and_trains_the_same_model(
    shapes, tmp_path, monkeypatch
):
    flags = *QUICK, "--steps", 1, "--batch-size", 8, "--batch-norm-group", 2
    roomy = train(tmp_path / "roomy", shapes, *flags)
    monkeypatch.setattr(machine, "memory_bytes", lambda device: 1)
    tight = train(tmp_path / "tight", shapes, *flags)
    assert [run.checkpoints()[-1].config.micro_batches for run in (roomy, tight)] == [1, 4]
    for loss in ("loss/d", "loss/g"):
        assert tight.log.rows()[0][loss] == pytest.approx(roomy.log.rows()[0][loss], abs=1e-4)


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_run_of_version_1_keeps_the_groups_that_it_had(shapes, tmp_path, micro_batches):
    flags = *QUICK, "--batch-size", 16, "--micro-batches", micro_batches
    flags += "--batch-norm-group", 16 // micro_batches
    run, calm = (train(tmp_path / f"{n}", shapes, *flags, "--steps", n) for n in (1, 2))
    manifest_file = run.checkpoints()[-1].path / "checkpoint.json"
    manifest = json.loads(manifest_file.read_text()) | {"version": 1}
    del manifest["config"]["batch_norm_group"], manifest["config"]["cuda_graph"]
    manifest_file.write_text(json.dumps(manifest))
    run.config_file.write_text(yaml.safe_dump(manifest["config"]))
    assert command("train", "--run", run.path, "--steps", 2) == 0
    assert final_bytes(run.path) == final_bytes(calm.path)


def test_a_run_of_version_1_keeps_the_colour_statistics_that_it_had():
    clip = {"name": "ViT-L-14", "pretrained": "laion2b_s32b_b82k", "preprocessing": "clip"}
    stored = {"batch_size": 8} | {f"model.clip.{name}": value for name, value in clip.items()}
    assert migrated(stored)["model.clip.preprocessing"] == "openai"
    assert migrated(stored | {"batch_norm_group": 4})["model.clip.preprocessing"] == "clip"


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(
    trained, tmp_path, capsys, monkeypatch
):
    run, calls, real = RunFolder(copy_of(trained, tmp_path)), [], losses.gradient_penalty

    def overflowing(*arguments):
        calls.append(None)
        return real(*arguments) * (torch.inf if len(calls) > 2 else 1)

    monkeypatch.setattr(losses, "gradient_penalty", overflowing)
    message = refusal(capsys, "train", "--run", run.path, "--steps", 20, "--log-every", 9, status=1)
    assert "non-finite" in message
    assert "step-00000008" in message
    assert final_bytes(run.path)[0] == 8
    assert run.state()["state"] == "failed"


@pytest.mark.parametrize(
    "file", ["training.safetensors", "generator.safetensors", "checkpoint.json"]
)
@pytest.mark.parametrize("harm", ["cut", "missing"])
def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(
    trained, tmp_path, capsys, file, harm
):
    run = RunFolder(copy_of(trained, tmp_path))
    path = run.checkpoints()[-1].path / file
    os.truncate(path, 100) if harm == "cut" else path.unlink()
    assert command("train", "--run", run.path) == 0
    said = capsys.readouterr().err
    assert f"damaged: {file}" in said
    assert "steps 4 to 6" in said
    assert final_bytes(run.path) == final_bytes(trained)
    assert every_line_once(run.path, 6)


def test_a_checkpoint_from_a_later_release_is_left_alone(trained, tmp_path, capsys):
    run = RunFolder(copy_of(trained, tmp_path))
    path = run.checkpoints()[-1].path / "checkpoint.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    assert "Upgrade cafegan" in refusal(capsys, "train", "--run", run.path)
    assert path.exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--recipe", "galip"], "--recipe is cafegan, not galip"),
        (["--model.discriminator.channels", 4], "--model.discriminator.channels is 8, not 4"),
        (["--seed", 5], "--seed is 0, not 5"),
        (["--batch-norm-group", 2], "--batch-norm-group is 4, not 2"),
        (["--steps", 2], "Give --steps 6 or more"),
        (["--data", "no such folder"], "does not exist"),
        (["--batch-size", 64], "larger than the dataset"),
        (["--micro-batches", 3], "does not divide"),
    ],
)
def test_a_refused_resume_changes_nothing(trained, tmp_path, capsys, flags, cause):
    run = copy_of(trained, tmp_path)

    def contents():
        return {path: path.read_bytes() for path in run.rglob("[!.]*") if path.is_file()}

    before = contents()
    assert cause in refusal(capsys, "train", "--run", run, *flags)
    assert contents() == before


def test_a_resume_on_other_data_is_refused(trained, tmp_path, capsys):
    command("prepare", "shapes", "--train-samples", 8, "--test-samples", 0, "--out", tmp_path / "d")
    run = copy_of(trained, tmp_path)
    assert "data differs" in refusal(capsys, "train", "--run", run, "--data", tmp_path / "d")
    train(tmp_path / "new", tmp_path / "d", *QUICK, "--steps", 1, "--eval-every", 1)
    assert "FID is skipped" in capsys.readouterr().err


def test_a_folder_with_the_users_own_config_is_not_taken(shapes, tmp_path, capsys):
    (tmp_path / "config.yaml").write_text("mine")
    assert "not a run" in refusal(capsys, "train", *QUICK, "--run", tmp_path, "--data", shapes)
    assert (tmp_path / "config.yaml").read_text() == "mine"


@pytest.mark.slow
def test_weights_that_cannot_be_downloaded_are_named(shapes, tmp_path):
    offline = os.environ | {"HF_HUB_CACHE": str(tmp_path / "empty"), "HF_HUB_OFFLINE": "1"}
    call = words(*CAFEGAN, "train", *ON_REAL_CLIP, "--data", shapes, "--run", tmp_path / "run")
    result = subprocess.run(call, env=offline, capture_output=True, text=True)
    assert result.returncode == 2
    assert "Traceback" not in result.stderr
    assert "Could not download the weights" in result.stderr.splitlines()[-1]


@pytest.mark.slow
def test_a_run_with_no_compiler_says_so_once_and_goes_on(tmp_path, shapes):
    flags = "--run", tmp_path / "run", "--data", shapes, *QUICK, "--steps", 2, "--compile"
    flags += "--model.generator.channels", 16, 8, 32
    broken = {"CXX": str(tmp_path / "none"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    process = spawn(*CAFEGAN, "train", *flags, log=tmp_path / "log", env=os.environ | broken)
    assert process.wait() == 0
    assert (tmp_path / "log").read_text().count("Not using compiled kernels, which failed") == 1
    assert "compiler" in (tmp_path / "log").read_text().partition("which failed")[2]
    assert logged_steps(tmp_path / "run") == [1, 2]
