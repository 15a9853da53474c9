"""Real processes, really killed."""

import os
import random
import signal
import subprocess
import sys
import time

import psutil
import pytest
from forks import fork, run_forked, status_of_fork
from helpers import (
    QUICK,
    ROOT,
    command,
    copy_of,
    every_line_once,
    final_bytes,
    logged_steps,
    refusal,
    spawn,
    train,
    wait_until,
    words,
)

from cafegan.runs.folder import RunFolder


def kill_at_random(folder, shapes, kills, steps):
    """Kill a run again and again, and return how many of the kills cut a save short."""
    chance, run = random.Random(kills), folder / "killed"
    flags = *QUICK, "--steps", steps, "--checkpoint-every", 2, "--data", shapes, "--workers", 1
    call, log = ["cafegan", "train", *flags, "--run", run], folder / "log"
    log.touch()
    cut_saves = 0

    def partials():
        return set(run.glob("checkpoints/.*.partial"))

    for kill in range(kills):
        old, starts = partials(), log.read_text().count("Training cafegan")
        process = fork(*call, log=log)
        if kill % 5 == 4:
            time.sleep(chance.uniform(0, 1))
        else:
            wait_until(lambda n=starts: log.read_text().count("Training cafegan") > n)
            time.sleep(chance.uniform(0, 0.6))
            if kill % 2:
                wait_until(lambda old=old: partials() - old, every=0.001)
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]
        process.kill()
        assert status_of_fork(process) != 0
        cut_saves += bool(partials() - old)
        wait_until(lambda family=family: not any(map(is_alive, family)), seconds=30)

    assert status_of_fork(fork(*call, log=log)) == 0, log.read_text()
    run_forked("cafegan", "train", *flags, "--run", folder / "calm")
    assert final_bytes(run) == final_bytes(folder / "calm")
    assert every_line_once(run, steps)
    assert not partials()
    assert "damaged" not in log.read_text()
    return cut_saves


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_a_few_kills_leave_the_same_bytes(tmp_path, shapes):
    assert kill_at_random(tmp_path, shapes, kills=5, steps=50) >= 1


@pytest.mark.long
def test_fifty_kills_leave_the_same_bytes(tmp_path, shapes):
    assert kill_at_random(tmp_path, shapes, kills=50, steps=600) >= 10


def test_ctrl_c_saves_first_and_a_second_process_is_kept_out(tmp_path, shapes, capsys):
    run, log = tmp_path / "run", tmp_path / "log"
    flags = *QUICK, "--steps", 10**6, "--data", shapes, "--run", run, "--workers", 2
    process = spawn(sys.executable, ROOT / "train.py", *flags, log=log)
    try:
        wait_until(lambda: logged_steps(run))
        assert f"live process ({process.pid} on" in refusal(capsys, "train", *flags)
    finally:
        os.killpg(process.pid, signal.SIGINT)  # As a terminal does: to the workers too.
    assert process.wait(60) == 1
    step = final_bytes(run)[0]
    assert every_line_once(run, step)
    assert f"Stopped and saved at step {step}" in log.read_text()
    assert "Traceback" not in log.read_text()
    assert RunFolder(run).state()["state"] == "stopped"
    train(tmp_path / "calm", shapes, *QUICK, "--steps", step)
    assert final_bytes(run) == final_bytes(tmp_path / "calm")


def test_a_full_disk_is_named_and_harms_no_checkpoint(trained, tmp_path, capsys):
    disk = tmp_path / "disk"
    disk.mkdir()
    used = sum(path.stat().st_size for path in trained.rglob("*"))
    mount = words("mount", "-t", "tmpfs", "-o", f"size={used + 500_000}", "tmpfs", disk)
    if sys.platform != "linux" or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root on Linux")
    try:
        run = copy_of(trained, disk)
        message = refusal(capsys, "train", "--run", run, "--steps", 12, status=1)
        assert "No space left" in message
        assert [checkpoint.damage() for checkpoint in RunFolder(run).checkpoints()] == [None] * 3
        subprocess.run(words("mount", "-o", "remount,size=200m", disk), check=True)
        assert command("train", "--run", run) == 0
        assert every_line_once(run, 12)
    finally:
        subprocess.run(words("umount", "--lazy", disk), check=True)
