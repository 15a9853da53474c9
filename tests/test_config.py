import subprocess
import sys

import pytest
from helpers import refusal, words
from hypothesis import given
from hypothesis import strategies as st

from cafegan.cli.arguments import chosen_settings
from cafegan.cli.main import build_parser
from cafegan.config.resolve import preset_names, resolve
from cafegan.config.settings import FIELDS, read_settings, to_yaml
from cafegan.runs.folder import RunFolder
from cafegan.runs.settings import settings_for_run


def config_of(*flags):
    return resolve(chosen_settings(build_parser().parse_args(words("train", *flags))))


def test_the_defaults_are_the_papers():
    config = config_of("--data", "cub")
    assert (config.recipe, config.size, config.epochs) == ("cafegan", "paper", 1500)
    adam = {"lr_g": 1e-4, "lr_d": 4e-4, "beta1": 0, "beta2": 0.9}
    assert config.optim.model_dump() == adam | {"orthogonalise": False}
    assert config.model.discriminator.taps == (1, 4, 7)
    assert config.total_steps(8855) == 207_540


def test_no_flags_means_the_demo():
    config = config_of()
    assert (config.size, config.data, config.run.parts[-2:]) == ("tiny", None, ("runs", "demo"))


def test_flags_beat_the_file_which_beats_the_size_which_beats_the_recipe(tmp_path):
    file = tmp_path / "settings.yaml"
    file.write_text("recipe: galip\nsize: tiny\nseed: 1\nbatch_size: 6\nsteps: 5\n")
    config = config_of("--config", file, "--seed", 2, "--epochs", 3)
    assert (config.seed, config.batch_size, config.steps, config.epochs) == (2, 6, None, 3)
    assert config.model.discriminator.taps == (0, 1, 2)
    assert config.loss.penalty_norm == "joint"


@pytest.mark.parametrize(
    "text",
    [
        b"optim:\n  lr_g: 2e-4\nwandb:\n  project: 007\nprecision: bf16\n",
        b"\xef\xbb\xbf# mine\r\n\r\nOptim:\r\n  LR-G: 0.0002\r\n"
        b"wandb.project: 007\r\nprecision: BF16\r\n",
        "optim.lr_g: '2e-4'\nwandb: {project: 007}\nloss:\nprecision: bf16".encode("utf-16"),
    ],
)
def test_a_file_means_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "s.yaml").write_bytes(text)
    expected = config_of("--optim.lr_g=2e-4", "--wandb.project", "007", "--precision", "bf16")
    assert config_of("--config", tmp_path / "s.yaml") == expected
    assert (expected.optim.lr_g, expected.wandb.project) == (2e-4, "007")


@given(
    recipe=st.sampled_from(preset_names("recipe")),
    size=st.sampled_from(preset_names("size")),
    project=st.text(st.characters(codec="utf-8"), min_size=1).filter(lambda t: t.lower() != "none"),
    rate=st.floats(1e-12, 10),
)
def test_a_written_config_reads_back_the_same(tmp_path_factory, recipe, size, project, rate):
    chosen = {"recipe": recipe, "size": size, "wandb.project": project, "optim.lr_g": rate}
    config = resolve(chosen | {"data": "shards-{000..003}"})
    file = tmp_path_factory.getbasetemp() / "round-trip.yaml"
    file.write_text(to_yaml(config), encoding="utf-8")
    assert resolve(read_settings(file)) == config


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--batchsize", 4], "Did you mean '--batch-size'"),
        (["--lr-g", 1], "Did you mean '--optim.lr-g'"),
        (["--recipe", "gallip"], "Did you mean 'galip'"),
        (["--steps", "many"], "--steps cannot be 'many'"),
        (["--optim.lr-g", "nan"], "finite"),
        (["--steps", 1, "--epochs", 1], "either --steps or --epochs"),
        (["--model.generator.channels", 8], "one value for each up block"),
        (["--size", "paper"], "needs --data"),
        (["--config", "absent.yaml"], "Cannot read absent.yaml"),
        (["--from", "somewhere"], "--run"),
    ],
)
def test_a_wrong_flag_is_named(capsys, flags, expected):
    assert expected in refusal(capsys, "train", *flags)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("optim:\n  lr_gg: 1\n", "line 2. Did you mean 'optim.lr_g'"),
        ("seed: 1\nSeed: 2\n", "second time"),
        ("seed = 1\n", "`name: value`"),
        ("seed: [1\n", "not valid YAML"),
        ("seed: !!python/object/apply:os.getpid []\n", "--seed cannot be"),
    ],
)
def test_a_wrong_file_is_named(capsys, tmp_path, text, expected):
    (tmp_path / "s.yaml").write_text(text)
    assert expected in refusal(capsys, "train", "--config", tmp_path / "s.yaml")


def test_every_setting_is_described():
    assert all(field.description for field in FIELDS.values())


def test_help_does_not_import_torch():
    call = [sys.executable, "-X", "importtime", "-m", "cafegan", "train", "--help"]
    result = subprocess.run(call, capture_output=True, text=True, check=True)
    assert "--optim.lr-g" in result.stdout
    assert "pydantic" in result.stderr
    assert " torch" not in result.stderr


def test_a_run_with_no_checkpoint_keeps_its_settings_until_a_command_describes_another(tmp_path):
    (run := RunFolder(tmp_path)).create()
    run.write_config(first := resolve({"run": tmp_path, "data": "birds", "seed": 7}))
    longer = settings_for_run({"run": tmp_path, "steps": 100})
    assert longer == first.model_copy(update={"steps": 100, "epochs": None})
    smaller = settings_for_run({"run": tmp_path, "size": "tiny"})
    assert (smaller.data, smaller.model.crop_size) == (first.data, 64)
