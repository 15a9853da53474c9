"""Signals as a request to save and stop. Imports no torch, so it can be in place first."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class StopRequest:
    """A flag that a signal raises and the training loop reads between steps."""

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None
        self.work_to_save = False
        """Until this is set, Ctrl-C ends the process at once."""

    def __bool__(self) -> bool:
        return self.signal is not None

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and not self.work_to_save:
            raise KeyboardInterrupt
        self.signal = self.signal or signal.Signals(number)


@contextmanager
def interrupt_on_sigterm() -> Iterator[None]:
    """So that work with nothing to save still cleans up."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextmanager
def stop_on_signals(restore: bool = True) -> Iterator[StopRequest]:
    """Without `restore`, a late signal cannot kill the process while it exits."""
    request = StopRequest()
    # Under nohup, a closed terminal is no reason to stop.
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = [n for n in STOP_SIGNALS if not (n == signal.SIGHUP and under_nohup)]
    before = {number: signal.signal(number, request._handle) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler if restore else signal.SIG_IGN)
