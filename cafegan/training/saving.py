"""Writing checkpoints off the training thread."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from cafegan.config.schema import Config
from cafegan.data.dataset import Split
from cafegan.errors import CafeganError, DivergedError
from cafegan.inference.weights import ModelWeights, storable
from cafegan.runs.checkpoints import (
    GENERATOR_FILE,
    TRAINING_FILE,
    Checkpoint,
    checkpoint_name,
    seal,
)
from cafegan.runs.folder import RunFolder
from cafegan.runs.selection import expendable
from cafegan.storage import atomic
from cafegan.training.average import Average
from cafegan.training.reporting import refresh_report
from cafegan.training.step import Step

Tensors = dict[str, Tensor]


def diverged(step: int, run: RunFolder) -> DivergedError:
    saved = run.checkpoints()
    kept = f"The last good checkpoint is {saved[-1].path}." if saved else "Nothing was saved."
    return DivergedError(
        f"Training became non-finite (NaN or infinity) by step {step}. {kept}\nStart a new run "
        "with a lower --optim.lr-g or another --precision; --from keeps the progress."
    )


class Saver:
    """Training pauses only to copy the state. One save is in flight at a time."""

    def __init__(
        self,
        config: Config,
        data: Split,
        companions: ModelWeights,
        writes: bool,
    ) -> None:
        """`companions` is what every generator file of this run holds besides the generator."""
        self.config, self.data = config, data
        self.run, self.companions, self.writes = RunFolder(config.run), companions, writes
        self._pending: Future[None] | None = None
        self._started_at = time.monotonic()

    @property
    def overdue(self) -> bool:
        return time.monotonic() - self._started_at > 60 * self.config.checkpoint_minutes

    @property
    def failed(self) -> bool:
        return bool(self._pending and self._pending.done() and self._pending.exception())

    def checkpoint(self, number: int) -> Checkpoint:
        return Checkpoint(self.run.checkpoint_folder / checkpoint_name(number))

    def start(self, number: int, step: Step, average: Average) -> None:
        """Call after `wait`, on every rank: a backend may hold its state in pieces."""
        state = {f"g/{name}": value for name, value in step.g.state().items()}
        state |= {f"d/{name}": value for name, value in step.d.state().items()}
        if self.writes:
            generator = average.generator.copy()
            averaged = cache(lambda: storable(average.calibrate(generator).state_dict()))
            if step.device.type != "cpu":
                averaged()  # It takes a GPU a moment, and its libraries do not like threads.
            # A thread for each save. One that lingered would keep its OpenMP team, and with more
            # threads than cores OpenMP stops spinning, which slows a CPU's steps by a third.
            thread = ThreadPoolExecutor(1)
            self._pending = thread.submit(self._write, number, storable(state), averaged)
            thread.shutdown(wait=False)
        self._started_at = time.monotonic()

    def wait(self) -> None:
        """Return once the last save is on disk, or raise what went wrong with it."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def settle(self) -> None:
        """Let a save in flight end, well or not, so that the run's lock outlasts it."""
        if self._pending:
            self._pending.exception()

    def _write(self, number: int, state: Tensors, averaged: Callable[[], Tensors]) -> None:
        # A sum is finite only if all of its terms are, and takes one pass and no memory.
        if not all(t.sum().isfinite() for t in (*state.values(), *averaged().values())):
            raise diverged(number, self.run)
        model = replace(self.companions, generator=averaged())
        files = {TRAINING_FILE: state, GENERATOR_FILE: model.tensors()}
        path = self.checkpoint(number).path
        try:
            self.run.log.sync()
            with atomic(path) as folder:
                folder.mkdir()
                for name, tensors in files.items():
                    save_file(tensors, folder / name)
                seal(folder, number, self.config, self.data.fingerprint)
        except (OSError, SafetensorError) as error:
            raise CafeganError(
                f"Could not write {path}: {error}.\nEarlier checkpoints are intact. Free some "
                "disk space and run the same command to resume."
            ) from None
        for checkpoint in expendable(self.run, self.config.keep_checkpoints, self.data.samples):
            checkpoint.delete()
        refresh_report(self.run)
