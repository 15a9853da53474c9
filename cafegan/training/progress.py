"""Telling people how a run goes: the bar, metrics.jsonl, run.json and W&B."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from threading import Thread

from cafegan.console import Bar, duration
from cafegan.runs.folder import RunFolder
from cafegan.training.tracking import Tracker

PHASES = ("data", "step", "checkpoint", "review")
SECONDS_BETWEEN_STATES = 2


class Progress:
    def __init__(
        self,
        run: RunFolder,
        tracker: Tracker,
        bar: Bar,
        steps: range,
        batch_size: int,
        train_samples: int,
        writes: bool,
    ) -> None:
        self.run, self.tracker, self.bar, self.writes = run, tracker, bar, writes
        self.total, self.batch_size, self.train_samples = steps.stop, batch_size, train_samples
        self._seconds: dict[str, float] = defaultdict(float)
        self._logged_step, self._state_written_at = steps.start, 0.0
        self._speed, self._losses = 0.0, ""
        self._writing: Thread | None = None

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[phase] += time.perf_counter() - started

    def log(self, step: int, losses: Mapping[str, float]) -> None:
        """Write a line. Its times are the seconds spent since the line before."""
        self._speed = self._recent_speed(step)
        self._losses = f", D {losses['loss/d']:.2f}, G {losses['loss/g']:.2f}"
        row = {
            "epoch": step * self.batch_size / self.train_samples,
            **losses,
            "samples_per_second": self._speed,
            **{f"time/{phase}": self._seconds[phase] for phase in PHASES},
        }
        self._seconds.clear()
        self._logged_step = step
        if self.writes:
            self.run.log.append({"step": step, **row})
            self.tracker.log(step, row)

    def show(self, step: int) -> None:
        speed = self._speed or self._recent_speed(step)
        left = (self.total - step) * self.batch_size / speed
        self.bar.update(step, f"{speed:.1f} samples/s, {duration(left)} left{self._losses}")
        if self.writes and time.monotonic() - self._state_written_at > SECONDS_BETWEEN_STATES:
            self._state_written_at = time.monotonic()
            if not (self._writing and self._writing.is_alive()):
                figures = {"step": step, "samples_per_second": speed, "seconds_left": left}
                self._writing = Thread(target=self._write_state, kwargs=figures)
                self._writing.start()

    def settle(self) -> None:
        """Before the run's last state is written, which a late one must not replace."""
        if self._writing:
            self._writing.join()

    def _write_state(self, **figures: float) -> None:
        """In a thread, since a shared disk can stall for seconds in an fsync."""
        with suppress(OSError):  # The next save reports a full disk.
            self.run.set_state("running", **figures)

    def _recent_speed(self, step: int) -> float:
        seconds = self._seconds["data"] + self._seconds["step"]
        return (step - self._logged_step) * self.batch_size / seconds
