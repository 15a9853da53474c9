"""What a user installs, and what the docs tell them."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, command, words

import cafegan
from cafegan.cli.main import build_parser
from cafegan.cluster.request import Request
from cafegan.config.settings import FIELDS, flag
from cafegan.data.sources.shapes import SCENES, share_with_right_colours


@pytest.mark.slow
def test_a_built_wheel_runs_the_demo_outside_the_checkout(tmp_path, clip):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "cafegan", source / "cafegan")
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "-m", "build", "--no-isolation", "--outdir", tmp_path, source
    subprocess.run(words(sys.executable, *build), check=True, capture_output=True)
    install = "-m", "pip", "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl")
    subprocess.run(words(sys.executable, *install), check=True, capture_output=True)

    def run(*call):
        environment = os.environ | {"PYTHONPATH": str(site)}
        options = {"cwd": tmp_path, "env": environment, "check": True, "capture_output": True}
        return subprocess.run(words(*call), text=True, **options).stdout

    assert str(site) in run(sys.executable, "-c", "import cafegan; print(cafegan.__file__)")
    said = run(site / "bin/cafegan", "demo", "--steps", 2, "--eval-samples", 4)
    assert said.splitlines()[-1].endswith(str(tmp_path / "runs/demo/pictures/grid.png"))
    assert (tmp_path / "runs/demo/pictures/grid.png").exists()


@pytest.mark.long
def test_the_demo_learns_its_prompts(tmp_path):
    assert command("demo", "--run", tmp_path) == 0
    images = cafegan.load(tmp_path).generate([s.caption for s in SCENES], seed=1000, count=4)
    assert share_with_right_colours(images) >= 0.9


def settings_page():
    def table(fields):
        rows = ["| flag | default | meaning |", "|---|---|---|"]
        for name, field in fields.items():
            value = None if field.is_required() else field.default
            shown = " ".join(map(str, value)) if isinstance(value, tuple | list | dict) else value
            default = "" if shown in (None, "") else f"`{shown}`"
            rows.append(f"| `{flag(name)}` | {default} | {field.description} |")
        return "\n".join(rows)

    page = (ROOT / "docs/settings.md").read_text()
    head = page[: page.index("## Training")]
    return f"{head}## Training\n\n{table(FIELDS)}\n\n## Jobs\n\n{table(Request.model_fields)}\n"


def test_the_settings_page_is_current():
    """After changing a setting, run: UPDATE_DOCS=1 pytest -k settings_page"""
    if os.environ.get("UPDATE_DOCS"):
        (ROOT / "docs/settings.md").write_text(settings_page())
    assert (ROOT / "docs/settings.md").read_text() == settings_page()


def test_every_command_in_the_docs_parses():
    spellings = {"cafegan": "", "accelerate launch train.py": "train"}
    spellings |= {"python launch/submit.py": "submit"}
    pages = "\n".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    found = re.findall(rf"(?m)^({'|'.join(spellings)}) ([^#\n]*)", pages.replace("\\\n", ""))
    assert len(found) > 10
    for start, rest in found:
        build_parser().parse_args([*spellings[start].split(), *shlex.split(rest)])
