"""The training loop."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch

from cafegan.config.schema import Config
from cafegan.console import say
from cafegan.data.loader import Batch
from cafegan.errors import CafeganError
from cafegan.ranks import Ranks
from cafegan.signals import StopRequest
from cafegan.training.agreement import check_agreement
from cafegan.training.average import Average
from cafegan.training.losses import Terms
from cafegan.training.progress import Progress
from cafegan.training.review import Review
from cafegan.training.saving import Saver, diverged
from cafegan.training.step import Step
from cafegan.training.trials import Trials

# Under fp16, a run has diverged once no loss that was read in this many steps was finite.
OVERFLOWS = 100


@dataclass
class Loop:
    config: Config
    ranks: Ranks
    step: Step
    trials: Trials
    average: Average
    saver: Saver
    review: Review
    progress: Progress
    stop: StopRequest
    done: int
    """Steps taken so far. When `run` ends without an error, they are all in a checkpoint."""
    _overflowing_since: int | None = None

    def run(self, batches: Iterator[Batch | CafeganError], total: int) -> bool:
        """Train to step `total`. False if a signal came first."""
        config, timing = self.config, self.progress.timing
        with timing("review"):
            self.review(self.done, self.average, self.saver)
        with timing("data"):
            batch = next(batches, None)
        stopping = self.done < total and self.ranks.any(self._must_stop(batch))[0]
        first = self.done + 1
        while isinstance(batch, Batch) and not stopping:
            if self.done:  # Many gradients are zero at first, and would prove nothing.
                self.trials(batch)
            with timing("data"):
                current, batch = batch, next(batches, None)
            with timing("step"):
                # Each rank has its own signals, data and clock, and all must act as one.
                votes = self.ranks.vote(partial(self._wishes, batch))
                terms = self.step(current)
                self.done += 1
                self.average.update(self.step.networks.generator, self.done)
                stopping, overdue, save_failed = votes()
                stopping &= self.done < total
                saving = stopping or overdue or self._checkpoint_due(total)
                logging = saving or self.done % config.log_every == 0
                losses = self._read(terms) if logging else None
            if save_failed:
                self.ranks.on_main(self.saver.wait)
            if losses:
                self.progress.log(self.done, losses)
            self.progress.show(self.done)
            if saving:
                with timing("checkpoint"):
                    self.save()
            elif self.done == first:
                check_agreement(self.step, self.done)
            if not stopping:
                with timing("review"):
                    self.review(self.done, self.average, self.saver)
        unreadable = batch if isinstance(batch, CafeganError) else None
        if stopping and self.ranks.any(unreadable is not None)[0]:
            self.ranks.on_main(self.saver.wait)
            raise self.ranks.first(unreadable)
        return not stopping

    def save(self) -> None:
        self.ranks.on_main(self.saver.wait)
        check_agreement(self.step, self.done)
        self.saver.start(self.done, self.step, self.average)

    def _wishes(self, next_batch: object) -> list[bool]:
        return [self._must_stop(next_batch), self.saver.overdue, self.saver.failed]

    def _must_stop(self, next_batch: object) -> bool:
        return bool(self.stop) or isinstance(next_batch, CafeganError)

    def _checkpoint_due(self, total: int) -> bool:
        on_schedule = self.done % self.config.checkpoint_every == 0
        return on_schedule or self.done == total or self.review.scores_at(self.done)

    def _read(self, terms: Terms) -> dict[str, float] | None:
        """The losses over all ranks. NaN spreads through the weights, so none can slip by."""
        values = (self.ranks.sum(torch.stack(list(terms.values()))) / self.ranks.count).tolist()
        if all(map(math.isfinite, values)):
            self._overflowing_since = None
            return dict(zip(terms, values, strict=True))
        self._overflowing_since = self._overflowing_since or self.done
        if self.config.precision == "fp16" and self.done - self._overflowing_since < OVERFLOWS:
            say(f"Step {self.done} overflowed in fp16, so the loss scaler skipped its update.")
            return None
        self.ranks.on_main(self.saver.wait)
        raise diverged(self.done, self.saver.run)
