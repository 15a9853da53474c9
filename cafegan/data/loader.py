"""Batches, read from the shards ahead of their steps."""

import os
import shutil
import signal
import sys
import threading
from collections.abc import Generator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from cafegan.config.schema import Config
from cafegan.data.captions import CaptionCache, LostEmbeddingsError
from cafegan.data.images import View, crop
from cafegan.data.order import Order, Plan, plan_step, rank_slots
from cafegan.errors import CafeganError
from cafegan.launchers import ranks_on_this_node
from cafegan.signals import STOP_SIGNALS

SHARED_MEMORY = Path("/dev/shm")
BATCHES_FOR_A_WORKER = 2  # The DataLoader's default.


class Batch(NamedTuple):
    pixels: Tensor
    """uint8, (batch, height, width, 3)."""
    text: Tensor
    mismatched_text: Tensor
    noise: Tensor
    coins: Tensor
    """A number in [0, 1) for each sample."""

    def to(self, device: torch.device) -> "Batch":
        # Only pinned memory is safe to copy from without waiting.
        return Batch(*(part.to(device, non_blocking=device.type == "cuda") for part in self))

    def split(self, parts: int) -> list["Batch"]:
        return [Batch(*fields) for fields in zip(*(f.chunk(parts) for f in self), strict=True)]


class Batches(Dataset[Batch | CafeganError]):
    """One rank's slice of each step's batch."""

    def __init__(
        self, captions: CaptionCache, config: Config, rank: int = 0, ranks: int = 1
    ) -> None:
        self.captions, self.index, self.config = captions, captions.index, config
        self.order = Order(self.index.shard_sizes, config.seed)
        self.slots = rank_slots(config.batch_size, config.micro_batches or 1, rank, ranks)

    def plan(self, step: int) -> Plan:
        noise_width = self.config.model.generator.noise_width
        counts = self.index.caption_counts
        return plan_step(self.order, counts, step, self.config.batch_size, noise_width)

    def __getitem__(self, step: int) -> Batch | CafeganError:
        try:
            return self.batch(step)
        except CafeganError as error:  # If raised, a worker's would arrive with its traceback.
            return error
        except OSError as error:
            return CafeganError(f"{error}. Check the disks of the data and of CAFEGAN_CACHE.")

    def batch(self, step: int) -> Batch:
        plan = self.plan(step)
        side = self.config.model.crop_size
        pixels = np.empty((len(self.slots), side, side, 3), dtype=np.uint8)
        samples = plan.samples[self.slots]
        for row, slot in enumerate(self.slots):
            samples[row], image = self.index.picture(int(samples[row]), side)
            pixels[row] = np.asarray(crop(image, side, View.drawn(plan.views[slot])))
        # A stand-in brings its own caption. Mismatched ones follow the plan, which all ranks know.
        own = plan.captions[self.slots] % self.index.caption_counts[samples]
        others = plan.mismatched_slots[self.slots]
        text = self.captions.embeddings(samples, own)
        mismatched = self.captions.embeddings(plan.samples[others], plan.captions[others])
        drawn = plan.noise[self.slots], plan.coins[self.slots]
        return _batch_of(pixels, text, mismatched, *drawn)

    def stream(
        self, steps: range, workers: int, device: torch.device
    ) -> Generator[Batch | CafeganError]:
        """A batch that cannot be read comes as its error, for all ranks to act on together."""
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=steps,
            num_workers=workers,
            collate_fn=None if self._fit_in_shared_memory(workers) else _through_the_pipe,
            pin_memory=device.type == "cuda",
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
            worker_init_fn=_leave_signals_to_the_trainer,
        )
        # Workers are born with the signals blocked, so that none can arrive before they are ready.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            batches = iter(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        for step, read in zip(steps, batches, strict=True):
            # Workers have no text encoder.
            batch = self[step] if isinstance(read, LostEmbeddingsError) else read
            yield batch.to(device) if isinstance(batch, Batch) else batch

    def _fit_in_shared_memory(self, workers: int) -> bool:
        """Workers queue their batches there, and Docker allows it only 64 MB."""
        if not (workers and SHARED_MEMORY.is_dir()):
            return True
        batches = (BATCHES_FOR_A_WORKER * workers + 2) * ranks_on_this_node()
        needed = batches * len(self.slots) * 3 * self.config.model.crop_size**2
        return shutil.disk_usage(SHARED_MEMORY).free > 2 * needed


class _Piped:
    """Travels as arrays, which torch leaves out of shared memory, and arrives as a batch."""

    def __init__(self, batch: Batch) -> None:
        self._arrays = tuple(part.numpy() for part in batch)

    def __reduce__(self) -> tuple[Any, ...]:
        return _batch_of, self._arrays


def _through_the_pipe(batch: Any) -> Any:
    return _Piped(batch) if isinstance(batch, Batch) else batch


def _batch_of(*arrays: NDArray[Any]) -> Batch:
    return Batch(*map(torch.from_numpy, arrays))


def _leave_signals_to_the_trainer(worker: int) -> None:
    """Slurm and Ctrl-C signal every process, and a dead worker would end the run unsaved.

    So the signals stay blocked, and only the trainer's own SIGTERM, at its exit, is obeyed.
    """
    if sys.platform == "linux":
        threading.Thread(target=_exit_when_the_trainer_says, daemon=True).start()
    else:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _exit_when_the_trainer_says() -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)
