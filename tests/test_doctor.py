"""`doctor` and `download`."""

import json
import os
import subprocess
from types import SimpleNamespace

import pytest
from helpers import CAFEGAN, QUICK, command, copy_of, refusal, words
from huggingface_hub import constants

from cafegan import pretrained
from cafegan.training.checkup import rehearsal


def test_doctor_times_the_steps_that_are_left_and_changes_nothing(trained, tmp_path, capsys):
    run = copy_of(trained, tmp_path)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    flags = "--steps", 90_006, "--checkpoint-every", 1000, "--seconds", 0
    assert command("doctor", "--run", run, *flags, "--out", tmp_path / "found.json") == 0
    found = json.loads((tmp_path / "found.json").read_text())
    assert found["hours"] == pytest.approx(100 / found["samples_per_second"])
    assert 0.1 < found["peak_gigabytes"] < 24
    assert "90,000 steps should take" in capsys.readouterr().out.splitlines()[-1]
    (tmp_path / "found.json").unlink()
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_doctor_names_all_that_a_node_lacks(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    flags = "--size", "tiny", "--device", "cpu", "--data", "absent", "--run", tmp_path / "run"
    assert command("doctor", *flags) == 1
    out, err = capsys.readouterr()
    assert [line.split()[1] for line in out.splitlines() if "FIX" in line] == ["weights", "data"]
    assert "Fix the weights" in err and "cafegan download" in err


def test_doctor_finds_that_the_checkpoints_will_not_fit(shapes, tmp_path, monkeypatch, capsys):
    small = SimpleNamespace(disk_usage=lambda path: SimpleNamespace(free=1e6))
    monkeypatch.setattr(rehearsal, "shutil", small)
    flags = *QUICK, "--data", shapes, "--run", tmp_path / "run", "--steps", 1
    assert "Lower --milestones" in refusal(capsys, "doctor", *flags, status=1)


@pytest.mark.slow
def test_what_download_fetches_is_all_that_a_node_without_a_network_needs(
    shapes, tmp_path, monkeypatch
):
    fetched, cached = set(), pretrained.try_to_load_from_cache

    def noting(repository, name):
        fetched.add("models--" + repository.replace("/", "--"))
        return cached(repository, name)

    monkeypatch.setattr(pretrained, "try_to_load_from_cache", noting)
    assert command("download", "--recipe", "cafegan-plus") == 0
    (tmp_path / "hub").mkdir()
    for name in fetched:
        (tmp_path / "hub" / name).symlink_to(f"{constants.HF_HUB_CACHE}/{name}")
    offline = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    flags = "--recipe", "cafegan-plus", "--size", "tiny", "--data", shapes, "--run", tmp_path / "r"
    flags += "--steps", 1, "--batch-size", 2, "--eval-every", 1, "--eval-samples", 2
    subprocess.run(
        words(*CAFEGAN, "train", *flags, "--wandb.mode", "disabled"), env=offline, check=True
    )
