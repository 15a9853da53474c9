"""What saving, stopping and restarting cost at the paper's size, timed from outside the process."""

import json
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from safetensors import safe_open

from cafegan.runs.checkpoints import MANIFEST, TRAINING_FILE, checkpoint_name
from cafegan.runs.folder import RunFolder

LATE_STEP = 1_000_000
CAFEGAN = [sys.executable, "-m", "cafegan"]


def time_saving(size: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        data, run = Path(folder) / "data", RunFolder(Path(folder) / "run")
        _quietly("prepare", "shapes", "--train-samples", 54, "--out", data).wait()
        flags = ["--size", size, "--batch-size", 2, "--steps", 2 * LATE_STEP, "--log-every", 1]
        flags += ["--data", data, "--run", run.path, "--wandb.mode", "disabled", "--eval-every", 0]
        flags += ["--sample-every", 0]

        process = _quietly("train", *flags, "--checkpoint-every", 3)
        _wait(lambda: len(run.log.rows()) >= 4, process)
        _wait(lambda: bool(run.checkpoints()), process)
        process.kill()
        process.wait()
        rows = run.log.rows()
        figures = {
            "pause_seconds": rows[3]["time/checkpoint"],
            "step_seconds": rows[2]["time/step"],
        }

        flags += ["--checkpoint-every", 10 * LATE_STEP]
        figures["restart_seconds_early"], process = _restart(run, flags)
        signalled = time.perf_counter()
        _stop(process)
        figures["signal_to_exit_seconds"] = time.perf_counter() - signalled

        _age(run)
        figures["restart_seconds_at_step_1000000"], process = _restart(run, flags)
        process.kill()
        process.wait()
        with safe_open(run.checkpoints()[-1].path / TRAINING_FILE, "np") as file:
            weights = [name for name in file.keys() if "/weights/" in name]  # noqa: SIM118
            figures["gradient_megabytes"] = sum(file.get_tensor(n).nbytes for n in weights) / 1e6
    return figures


def _quietly(*arguments: object) -> subprocess.Popen[bytes]:
    call = [*CAFEGAN, *map(str, arguments)]
    return subprocess.Popen(call, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def _wait(condition: Callable[[], bool], process: subprocess.Popen[bytes]) -> None:
    while not condition():
        if process.poll() is not None:
            raise SystemExit(f"Training ended early: {process.args!r}")
        time.sleep(0.05)


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.send_signal(signal.SIGTERM)
    process.wait()


def _restart(run: RunFolder, flags: list[object]) -> tuple[float, subprocess.Popen[bytes]]:
    """Seconds from the command to the end of its first step."""
    saved, started, clock = run.checkpoints()[-1].step, time.perf_counter(), time.time()
    process = _quietly("train", *flags)

    def stepped() -> bool:
        state = run.state()
        return state["updated"] > clock and state["state"] == "running" and state["step"] > saved

    _wait(stepped, process)
    return time.perf_counter() - started, process


def _age(run: RunFolder) -> None:
    """Relabel the run as a million steps old, with a log line for every 20 of them."""
    path = run.checkpoints()[-1].path.rename(run.checkpoint_folder / checkpoint_name(LATE_STEP))
    manifest = json.loads((path / MANIFEST).read_text()) | {"step": LATE_STEP}
    (path / MANIFEST).write_text(json.dumps(manifest))
    row = run.log.rows()[-1]
    lines = (json.dumps(row | {"step": step}) + "\n" for step in range(20, LATE_STEP + 1, 20))
    run.log.path.write_text("".join(lines))
