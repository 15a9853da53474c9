import io
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from cafegan.cli.main import main
from cafegan.runs.folder import RunFolder

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
CAFEGAN = [sys.executable, "-m", "cafegan"]
DINOV2 = "facebook/dinov2-small"

# `tiny` with every part in place, but one ViT block and few channels.
ON_REAL_CLIP = (
    *("--size", "tiny", "--batch-size", 4, "--device", "cpu", "--log-every", 1),
    *("--eval-every", 0, "--sample-every", 0, "--wandb.mode", "disabled"),
    *("--model.generator.adapter-blocks", 1, "--model.generator.prompt-blocks", 0),
    *("--model.generator.fusion-blocks", 1, "--model.generator.affine-width", 8),
    *("--model.generator.fusion-channels", 16, "--model.generator.channels", 16, 8, 8),
    *("--model.generator.resolutions", 16, 32, 64, "--model.discriminator.taps", 0, 1),
    *("--model.discriminator.project-to", 16, "--model.discriminator.channels", 8),
    *("--ema.calibration-samples", 16, "--ema.ramp", 0.5, "--loss.regulariser-weight", 0.1),
)
QUICK = (*ON_REAL_CLIP, "--model.clip.name", "toy", "--model.clip.pretrained", "random")


def words(*arguments):
    return [str(argument) for argument in arguments]


def command(*arguments):
    return main(words(*arguments))


def train(run, data, *flags):
    assert command("train", "--run", run, "--data", data, *flags) == 0
    return RunFolder(run)


def refusal(capsys, *arguments, status=2):
    """Run a command that must fail, and return its message, which must be short."""
    capsys.readouterr()
    assert command(*arguments) == status
    message = capsys.readouterr().err.rpartition("cafegan: ")[2].strip()
    assert 1 <= len(message.splitlines()) <= 2
    return message


def spawn(*arguments, log, **options):
    with log.open("a") as file:
        return subprocess.Popen(
            words(*arguments),
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
            **options,
        )


def wait_until(condition, seconds=240, every=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(every)
    return value


def logged_steps(run):
    return [row["step"] for row in RunFolder(run).log.rows()]


def every_line_once(run, total):
    lines = (run / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["step"] for line in lines] == list(range(1, total + 1))


def final_bytes(run):
    """Hashes of the last checkpoint's weights, moments and average."""
    checkpoint = RunFolder(run).checkpoints()[-1]
    assert checkpoint.damage() is None
    return checkpoint.step, checkpoint.manifest["files"]


def gap(a, b):
    """The largest difference between two pictures, in levels of 255."""
    return np.abs(np.asarray(a, dtype=int) - np.asarray(b, dtype=int)).max()


def copy_of(run, tmp_path):
    return Path(shutil.copytree(run, tmp_path / "copy"))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def change_in_secret(path, old, new):
    """Change a file, and leave its size and its time stamp as they were."""
    before, data = path.stat(), path.read_bytes()
    assert old in data
    path.write_bytes(data.replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
