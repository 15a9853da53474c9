"""Work that releases the interpreter's lock, such as decoding and hashing, on every core."""

import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

import psutil

from cafegan.console import track

T = TypeVar("T")
R = TypeVar("R")

# The variable that tells a job how many jobs share its machine.
SHARING = "CAFEGAN_JOBS_SHARING"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def physical_cores() -> int:
    return min(psutil.cpu_count(logical=False) or 1, usable_cores())


def map_in_threads(work: Callable[[T], R], items: Sequence[T], label: str) -> Generator[R]:
    """In order, with a progress bar, and only a few results ahead of the caller."""
    count = usable_cores()
    with ThreadPoolExecutor(count) as threads:
        submitted = (threads.submit(work, item) for item in items)
        ahead: deque[Future[R]] = deque(islice(submitted, 4 * count))
        try:
            for _ in track(items, label):
                ahead.extend(islice(submitted, 1))
                yield ahead.popleft().result()
        finally:
            threads.shutdown(cancel_futures=True)
