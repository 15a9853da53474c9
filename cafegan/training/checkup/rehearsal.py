"""The real run for a short while, and what that says of its whole length."""

import resource
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from cafegan.config.schema import Config
from cafegan.devices import best_seconds
from cafegan.errors import CafeganError, UserError
from cafegan.ranks import Ranks
from cafegan.runs.folder import RunFolder
from cafegan.runs.log import Row
from cafegan.signals import StopRequest
from cafegan.training.inputs import open_inputs
from cafegan.training.trainer import train_on

REDUCED_FLOATS = 2**24
# The first two lines of the log hold the libraries' warm-up and the trials of fast paths.
WARM_UP_LINES = 2
STEPS_IN_A_GPUS_LINE = 10  # Each line waits for the GPU.


class Rehearsal:
    def __init__(self, real: Config, scratch: Path, ranks: Ranks, seconds: float) -> None:
        self.ranks, self.seconds, self.run = ranks, seconds, RunFolder(scratch)
        self._saved = RunFolder(real.run).checkpoints()
        quiet = real.wandb.model_copy(update={"mode": "disabled"})
        lines = STEPS_IN_A_GPUS_LINE if ranks.device.type == "cuda" else 1
        changes = {"run": scratch, "wandb": quiet, "log_every": lines}
        if self._saved:  # What it began from may be gone by now.
            changes |= {"start_from": None, "init": None}
        self.config = real.model_copy(update=changes)
        self.figures: dict[str, Any] = {}

    def reduce(self) -> str:
        ranks = self.ranks
        if ranks.count == 1:
            return "one rank needs none"
        values = torch.zeros(REDUCED_FLOATS, device=ranks.device)
        seconds = max(ranks.gather(best_seconds(lambda: dist.all_reduce(values), ranks.device)))
        speed = self.figures["all_reduce_gigabytes_per_second"] = values.nbytes / seconds / 1e9
        return f"{ranks.count} ranks reduce {speed:.2f} GB of gradients a second"

    def train(self, signalled: StopRequest) -> str:
        ranks, config = self.ranks, self.config
        train_on(ranks, config, _Enough(self, signalled))
        if ranks.any(bool(signalled))[0]:
            raise CafeganError("The checkup was stopped before its end. Run it again.")
        rows = ranks.on_main(lambda: self.timed_rows() or self.run.log.rows())
        if not rows:
            raise UserError("The run has no steps to time. Give more --steps.")
        waiting, working = (sum(row[f"time/{phase}"] for row in rows) for phase in ("data", "step"))
        samples = sum(r["samples_per_second"] * (r["time/data"] + r["time/step"]) for r in rows)
        speed = samples / (waiting + working)
        total = ranks.on_main(lambda: open_inputs(config, ranks.count).total_steps)
        left = max(0, total - (self._saved[-1].step if self._saved else 0))
        self.figures |= {
            "samples_per_second": speed,
            "share_waiting_for_data": waiting / (waiting + working),
            "memory": "GPU" if ranks.device.type == "cuda" else "main",
            "peak_gigabytes": max(ranks.gather(_peak_bytes(ranks.device))) / 1e9,
            "steps_left": left,
            "hours": left * config.batch_size / speed / 3600,
        }
        return (
            f"trained to step {rows[-1]['step']} and saved, and waited for data "
            f"{self.figures['share_waiting_for_data']:.0%} of the time"
        )

    def check_room(self) -> str:
        return self.ranks.on_main(self._room)

    def timed_rows(self) -> list[Row]:
        return self.run.log.rows()[WARM_UP_LINES:]

    def _room(self) -> str:
        each = sum(file.stat().st_size for file in self.run.checkpoints()[-1].path.iterdir())
        # Besides those, it keeps the best one and writes the next.
        count = self.config.keep_checkpoints + self.config.milestones + 2
        needed, free = each * (count - len(self._saved)), shutil.disk_usage(self.run.path).free
        text = f"{count} checkpoints of {each / 1e9:.2f} GB"
        if needed > free + each * len(self.run.checkpoints()):
            raise UserError(
                f"{text} do not fit in the {free / 1e9:.1f} GB that are free. Lower --milestones, "
                "or put --run on a larger disk."
            )
        return f"{text} fit on the disk, if no quota forbids them"


class _Enough(StopRequest):
    """Asks the run to stop once it has been timed for long enough."""

    def __init__(self, rehearsal: Rehearsal, signalled: StopRequest) -> None:
        super().__init__()
        self._rehearsal, self._signalled = rehearsal, signalled
        self._enough, self._looked_at = False, 0.0

    def __bool__(self) -> bool:
        if self._rehearsal.ranks.is_main and time.monotonic() - self._looked_at > 0.5:
            self._looked_at, rows = time.monotonic(), self._rehearsal.timed_rows()
            timed = sum(row["time/data"] + row["time/step"] for row in rows)
            self._enough = bool(rows) and timed >= self._rehearsal.seconds
        return self._enough or bool(self._signalled)


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
