"""A private Slurm, and a training job on it."""

import os
import re
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from forks import run_forked
from helpers import (
    QUICK,
    ROOT,
    command,
    every_line_once,
    final_bytes,
    logged_steps,
    wait_until,
    words,
)

from cafegan.cluster.status import status_of

ENDLESS = "--steps", 10**6
# The tests of one group go to one worker, and so share its cluster.
on_slurm = pytest.mark.xdist_group("slurm")


def shell(*arguments, **options):
    result = subprocess.run(words(*arguments), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@contextmanager
def cluster():
    has_slurm = shutil.which("slurmctld", path="/usr/sbin:/sbin") and os.geteuid() == 0
    if not has_slurm:
        assert not os.environ.get("CI"), "CI must test on a real Slurm"
        pytest.skip("needs root and Slurm: apt-get install slurmctld slurmd slurm-client munge")
    # A socket's path is limited to about 100 characters, and pytest's folders are longer.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        shell(ROOT / "slurm/local-cluster.sh", "start", folder)
        try:
            yield Path(folder)
        finally:
            shell(ROOT / "slurm/local-cluster.sh", "stop", folder)


def empty_the_queue():
    def is_empty():
        shell("scancel", "--me")
        return not shell("squeue", "--noheader")

    wait_until(is_empty, every=0.2)


def preempt():
    shell("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=sleep 2")


class Job:
    def __init__(self, run, shapes, *flags):
        self.run, self.shapes = run, shapes
        assert command("submit", "--nodes", 2, *QUICK, "--data", shapes, "--run", run, *flags) == 0

    @property
    def id(self):
        return status_of(self.run).slurm_id

    @property
    def log(self):
        path = Path(status_of(self.run).log)
        return path.read_text() if path.exists() else ""

    def rank(self, number):
        pid = re.findall(rf"Rank {number} of \d+: process (\d+)", self.log)[-1]
        return psutil.Process(int(pid))

    def reach(self, step):
        wait_until(lambda: max(logged_steps(self.run), default=0) >= step, every=0.2)

    def wait_for(self, state):
        wait_until(lambda: status_of(self.run).state == state, every=0.5, seconds=400)

    def cancel_once_it_trains_again(self):
        wait_until(lambda: self.log.count("Training cafegan") == 2, every=0.5, seconds=400)
        self.reach(int(re.findall(r"steps (\d+) to", self.log)[-1]) + 3)
        shell("scancel", self.id)
        self.wait_for("cancelled")

    def assert_same_as_undisturbed(self, tmp_path):
        step = final_bytes(self.run)[0]
        assert every_line_once(self.run, step)
        flags = *QUICK, "--data", self.shapes, "--run", tmp_path / "calm", "--steps", step
        run_forked(ROOT / "train.py", *flags, ranks=2)
        assert final_bytes(self.run) == final_bytes(tmp_path / "calm")

    def assert_no_step_was_repeated(self):
        stopped = re.findall(r"Stopped and saved at step (\d+)", self.log)
        assert re.findall(r"steps (\d+) to", self.log) == ["0", stopped[0]]
