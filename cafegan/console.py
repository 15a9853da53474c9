"""Messages and progress bars, on standard error. Standard output is for results."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

T = TypeVar("T")

SECONDS_BETWEEN_PLAIN_LINES = 20

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def _speaks() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    """Print once, however many ranks there are."""
    if _speaks():
        _console.print(message)


def warn(message: str) -> None:
    """For what only this rank or worker knows."""
    _console.print(message)


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class Bar:
    """A live bar on a terminal, and a plain line now and then in a log file."""

    def __init__(self, label: str, total: int, done: int) -> None:
        self._label, self._total = label, total
        self._printed_at = time.monotonic()
        self.progress = Progress(
            TextColumn(label, markup=False),
            BarColumn(bar_width=20),
            TextColumn("{task.completed}/{task.total} {task.description}", markup=False),
            console=_console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not (_console.is_terminal and _speaks()),
        )
        self._task = self.progress.add_task("", total=total, completed=done)

    def update(self, done: int, note: str) -> None:
        self.progress.update(self._task, completed=done, description=note)
        now = time.monotonic()
        if not _console.is_terminal and now - self._printed_at > SECONDS_BETWEEN_PLAIN_LINES:
            self._printed_at = now
            say(f"{self._label} {done}/{self._total} {note}")


@contextmanager
def bar(label: str, total: int, done: int = 0) -> Iterator[Bar]:
    shown = Bar(label, total, done)
    with shown.progress:
        yield shown


def track(items: Sequence[T], label: str) -> Iterator[T]:
    started = shown_at = time.monotonic()
    with bar(label, len(items)) as shown:
        for done, item in enumerate(items, start=1):
            yield item
            if (now := time.monotonic()) - shown_at > 0.1:
                shown_at, left = now, (now - started) / done * (len(items) - done)
                shown.update(done, f"{duration(left)} left")
