"""A planted secret reaches the server and the ranks, and no output, name or file but its own."""

import stat
import subprocess
from pathlib import Path

import pytest
from helpers import QUICK, command, refusal
from servers import http_server

from cafegan import secrets
from cafegan.cluster.environment import export_line
from cafegan.config.data import concealed, revealed
from cafegan.errors import UserError

SECRET = "pl4nted-s3cret"
SMALL = *QUICK, "--steps", 1, "--eval-samples", 2, "--metrics", "clipsim"


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("CAFEGAN_CACHE", "XDG_STATE_HOME", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    return tmp_path


def assert_it_stayed_home(folder, capfd):
    assert SECRET not in "".join(capfd.readouterr())
    paths = list(folder.rglob("*"))
    assert not [path for path in paths if SECRET in str(path)]
    holders = [path for path in paths if path.is_file() and SECRET.encode() in path.read_bytes()]
    assert {path.parent for path in holders} == {secrets.folder()}
    assert {stat.S_IMODE(path.stat().st_mode) for path in holders} == {0o600}


def test_no_command_spreads_a_urls_token(home, shapes, capfd):
    with http_server(shapes) as server:
        data = "--data", f"{server.url}/?token={SECRET}"
        Path("grid.yaml").write_text(f"data: ['{data[1]}', '{shapes}']")
        scoring = "--samples", 2, "--metrics", "clipsim"
        for call in (
            ("inspect", data[1], "--out", "inspected.png"),
            ("train", *QUICK, *data, "--run", "run", "--steps", 1, "--wandb.mode", "offline"),
            ("train", "--run", "run", "--steps", 2, "--wandb.mode", "disabled"),
            ("train", "--from", "run/checkpoints/step-00000002", "--run", "fork", "--steps", 3),
            ("evaluate", "run", *data, *scoring, "--json", "--out", "scores.json"),
            ("sample", "run", "a circle", "--out", "pictures"),
            ("export", "run", "--out", "model"),
            ("status", "run", "--json"),
            ("report", "run", "fork", "--out", "report.html", "--out", "table.csv"),
            ("study", "build", "run", "fork", *data, "--count", 2, "--out", "study"),
            ("doctor", *QUICK, *data, "--seconds", 0, "--out", "doctor.json"),
            ("submit", "--dry-run", *QUICK, *data, "--run", "job", "--env", f"HF_TOKEN={SECRET}"),
            ("submit", "--dry-run", "evaluate", "run", *data),
            ("sweep", "grid.yaml", *SMALL, "--out", "sweep", "--dry-run"),
        ):
            assert command(*call) == 0, call
        assert command("train", *QUICK, "--data", f"{server.url}/absent.tar?token={SECRET}") == 2
    Path("grid.yaml").unlink()
    assert_it_stayed_home(home, capfd)


@pytest.mark.slow
def test_a_job_gets_its_secrets_and_writes_none_down(home, shapes, capfd):
    check = f"sh -c 'test ${{#MY_API_KEY}} = {len(SECRET)} && exec \"$@\"' sh"
    job = "--local", "--wait", "--env", f"MY_API_KEY={SECRET}", "--wrap", check
    with http_server(shapes) as server:
        data = "--data", f"{server.url}/?token={SECRET}"
        Path("one.yaml").write_text("recipe: cafegan")
        assert command("sweep", "one.yaml", *SMALL, *data, *job, "--out", "sweep") == 0
    assert_it_stayed_home(home, capfd)
    assert {stat.S_IMODE(path.stat().st_mode) for path in home.rglob("job.sh")} == {0o600}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HF_TOKEN", "it's $$(x) `y`"),
        ("wandb_api_key", "a b"),
        ("PROXY", "http://me:pw@localhost"),
        ("MINE", "ghp_0123456789"),
    ],
)
def test_a_secret_variable_arrives_whole_and_is_not_in_the_script(home, name, value):
    line = export_line(name, value)
    shown = subprocess.run(
        ["bash", "-c", f"{line}; printenv {name}"], capture_output=True, text=True
    )
    assert shown.stdout == value.replace("$$", "$") + "\n"
    assert value[-3:] not in line


def test_a_token_goes_only_to_its_own_url_and_a_missing_one_is_named(home, capsys):
    stored = concealed(url := f"http://127.0.0.1:9/data?token={SECRET}")
    assert (revealed(stored), concealed(url), concealed(stored)) == (url, stored, stored)
    with pytest.raises(UserError):
        revealed(stored.replace("/data", "/other"))
    next(secrets.folder().iterdir()).unlink()
    assert "Give the whole URL again" in refusal(capsys, "train", *QUICK, "--data", stored)
