"""The README's commands, as a reader types them. Only flags that shrink them are added."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import QUICK, ROOT, command, words
from made_cub import write_cub
from PIL import Image

from cafegan.runs.folder import RunFolder
from cafegan.runs.scores import final_scores

SHORT = *QUICK, "--steps", 2, "--eval-samples", 4
SHRINKING = {"train.py": SHORT, "train": SHORT, "launch/submit.py": (*SHORT, "--local", "--wait")}


@pytest.mark.slow
def test_the_readmes_commands_run(tmp_path, monkeypatch, clip):
    names = [f"00{s}.Some_Bird/Some_Bird_000{n}.jpg" for s in (1, 2, 3, 4) for n in (1, 2)]
    write_cub(tmp_path / "birds", names)
    (tmp_path / "photos").mkdir()
    for number in range(12):
        Image.new("RGB", (80, 70), (20 * number, 90, 0)).save(tmp_path / f"photos/{number}.png")
        (tmp_path / f"photos/{number}.txt").write_text(f"picture number {number}")
    for name in ("train.py", "launch"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)

    blocks = re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "README.md").read_text())
    for line in "".join(blocks).splitlines():
        program, *rest = shlex.split(line, comments=True)
        rest += words(*next((SHRINKING[word] for word in rest[:2] if word in SHRINKING), ()))
        if program == "make":  # CI itself runs `make test`, and the wheel's test runs the demo.
            subprocess.run([program, "--dry-run", *rest], cwd=ROOT, check=True)
        elif program == "cafegan":
            assert command(*rest) == 0, line
        else:
            subprocess.run([program, *rest], check=True)

    runs = {path.name: RunFolder(path) for path in (tmp_path / "runs").iterdir()}
    states = {name: run.state()["state"] for name, run in runs.items()}
    assert states == dict.fromkeys(("birds", "mine", "cluster"), "finished")
    assert "fid-galip" in [score.metric for score in final_scores(runs["birds"])]
    assert (tmp_path / "pictures/grid.png").exists() and (tmp_path / "report.html").exists()
