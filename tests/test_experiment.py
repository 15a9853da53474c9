"""A run trains what its settings say, and belongs to no other run."""

import json
import math
import os
import shutil

import pytest
import torch
from helpers import QUICK, command, copy_of, final_bytes, logged_steps, refusal, train
from PIL import Image

from cafegan.cli.arguments import chosen_settings
from cafegan.cli.main import build_parser
from cafegan.cluster.record import JobRecord, process_fields
from cafegan.cluster.status import status_of
from cafegan.config.resolve import preset_names, resolve
from cafegan.config.settings import to_yaml
from cafegan.ranks import Ranks
from cafegan.runs.folder import RunFolder
from cafegan.runs.settings import settings_for_run
from cafegan.runs.stored import find_model
from cafegan.training import loop, machine, step
from cafegan.training.tracking import Tracker


def config_of(*flags):
    return settings_for_run(chosen_settings(build_parser().parse_args(["train", *map(str, flags)])))


@pytest.mark.parametrize("recipe", ["cafegan", "galip", "dfgan-plus", "cafegan-plus"])
@pytest.mark.parametrize("size", ["tiny", "paper"])
def test_another_preset_on_a_runs_config_is_that_preset_with_the_users_changes(
    tmp_path, recipe, size
):
    own = {"data": "birds", "seed": 7, "optim.beta2": 0.5}
    (file := tmp_path / "config.yaml").write_text(to_yaml(resolve(own | {"size": "small"})))
    found = config_of("--config", file, "--recipe", recipe, "--size", size)
    assert found == resolve(own | {"recipe": recipe, "size": size})


def test_a_file_written_by_hand_wins_over_any_preset(tmp_path):
    (file := tmp_path / "mine.yaml").write_text("size: small\nbatch_size: 32\ndata: birds")
    assert config_of("--config", file, "--size", "tiny").batch_size == 32


@pytest.mark.parametrize(
    ("side", "crop", "seen", "cause"),
    [
        (256, 64, 256, "64 px crops, enlarged"),
        (256, 256, 64, "shrunk to 64 px"),
        (32, 64, 64, "sharper photos"),
        (512, 512, 512, "at most 256 px"),
    ],
)
def test_sizes_that_disagree_are_refused(capsys, side, crop, seen, cause):
    flags = "--model.generator.resolutions", 4, 8, 16, 32, side, "--model.crop-size", crop
    assert cause in refusal(capsys, "train", *flags, "--model.clip.image-size", seen)


def test_every_preset_has_sizes_that_agree():
    for recipe in preset_names("recipe"):
        for size in preset_names("size"):
            assert config_of("--data", "birds", "--recipe", recipe, "--size", size).size == size


def test_tiny_has_the_rates_of_the_published_results():
    optim = resolve({"data": "birds", "size": "tiny"}).optim
    assert (optim.lr_g, optim.lr_d) == (5e-4, 1e-3)


@pytest.mark.parametrize("lasting", [False, True])
def test_fp16_outlives_an_overflow_but_not_an_endless_one(
    tmp_path, shapes, monkeypatch, capsys, lasting
):
    true, calls = step.generator_loss, []

    def overflowing(*arguments):
        calls.append(terms := true(*arguments))
        spoilt = len(calls) >= 2 if lasting else len(calls) == 2
        return terms | {"loss/g": terms["loss/g"] * (math.inf if spoilt else 1)}

    monkeypatch.setattr(step, "generator_loss", overflowing)
    monkeypatch.setattr(loop, "OVERFLOWS", 2)
    flags = *QUICK, "--precision", "fp16", "--steps", 4, "--data", shapes, "--run", tmp_path
    if lasting:
        assert "non-finite" in refusal(capsys, "train", *flags, status=1)
    else:
        assert command("train", *flags) == 0
        assert (logged_steps(tmp_path), final_bytes(tmp_path)[0]) == ([1, 3, 4], 4)


def test_a_copy_of_a_live_run_is_a_run_of_its_own(trained, tmp_path):
    original = RunFolder(copy_of(trained, tmp_path / "original"))
    original.set_state("running")
    JobRecord(original).begin(**process_fields(os.getpid()), log=str(original.path / "job.log"))
    copy = RunFolder(shutil.copytree(original.path, tmp_path / "twin"))
    assert (status_of(original.path).state, status_of(copy.path).state) == ("running", "stopped")
    assert status_of(copy.path).log is None
    assert command("train", "--config", copy.config_file, "--steps", 7) == 0
    assert (final_bytes(original.path)[0], final_bytes(copy.path)[0]) == (6, 7)
    assert len({RunFolder(trained).state()["id"], original.state()["id"], copy.state()["id"]}) == 3
    assert {checkpoint.config.run for checkpoint in copy.checkpoints()} == {copy.path}
    files = [path for path in copy.path.rglob("*") if path.is_file()]
    assert not [path for path in files if str(trained).encode() in path.read_bytes()]


def test_a_grid_shows_the_users_prompts_or_distinct_captions(tmp_path, shapes, monkeypatch):
    shown = []
    monkeypatch.setattr(Tracker, "log_pictures", lambda *given: shown.append(given[-1]))
    (photos := tmp_path / "photos").mkdir()
    for number in range(12):
        Image.new("RGB", (64, 64), (20 * number, 0, 0)).save(photos / f"{number}.png")
        (photos / f"{number}.txt").write_text("a bird" if number > 1 else f"bird {number}")
    assert command("prepare", "folder", photos, "--out", tmp_path / "data", "--test-share", 0) == 0
    flags = tmp_path / "run", tmp_path / "data", *QUICK, "--sample-every", 1
    train(*flags, "--steps", 1)
    train(*flags, "--steps", 2, "--sample-prompts", "one", "and two")
    assert [sorted(prompts) for prompts in shown] == [
        ["a bird", "bird 0", "bird 1"],
        ["and two", "one"],
    ]


def test_memory_never_cuts_groups_that_more_micro_batches_would_keep_whole(monkeypatch):
    monkeypatch.setattr(machine, "_micro_batches", lambda *_: 2)
    config = resolve({"data": "birds", "batch_size": 96, "precision": "bf16"})
    fitted = machine.fit_to_machine(config, None, Ranks(torch.device("cpu"), 0, 8))
    assert (fitted.micro_batches, fitted.groups_span_ranks(8)) == (3, False)


def test_an_export_of_version_1_keeps_its_colours(trained, tmp_path):
    model = tmp_path / "model"
    assert command("export", trained, "--out", model) == 0
    manifest = json.loads((model / "config.json").read_text())
    manifest["model"]["clip"] |= {"name": "ViT-L-14", "pretrained": "laion2b_s32b_b82k"}
    for version, preprocessing in ((1, "openai"), (2, "clip")):
        (model / "config.json").write_text(json.dumps(manifest | {"version": version}))
        assert find_model(model).description.model.clip.preprocessing == preprocessing


def test_a_whole_config_cannot_be_given_another_recipes_name(tmp_path, capsys):
    whole = to_yaml(resolve({"data": "birds", "size": "tiny"}), exclude={"run", "seed"})
    (file := tmp_path / "edited.yaml").write_text(whole.replace("recipe: cafegan", "recipe: galip"))
    assert "spells out cafegan's model" in refusal(capsys, "train", "--config", file)
    whole = whole.replace("sample_prompts: []\n", "")
    file.write_text(whole.replace("recipe: cafegan", "recipe: [cafegan, galip]"))
    assert "a whole model" in refusal(capsys, "sweep", file, "--out", tmp_path / "sweep")
