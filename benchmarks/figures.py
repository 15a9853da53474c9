"""A measurement with its spread, and contenders that are timed in turns."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Self

from cafegan.allocator import keep_freed_memory

SHIPPED, TUNED, PRODUCT = "textbook", "textbook with allocator", "product"
# The heap still grows in the second call, and touching new pages is slow.
WARM_UPS = {SHIPPED: 1, TUNED: 2, PRODUCT: 2}

Work = Callable[[], Any]


class Figure(NamedTuple):
    median: float
    least: float
    most: float

    @classmethod
    def of(cls, *values: float) -> Self:
        return cls(statistics.median(values), min(values), max(values))

    def __str__(self) -> str:
        spread = f" ({self.least:.4g} to {self.most:.4g})" if self.least < self.most else ""
        return f"{self.median:.5g}{spread}"


Figures = dict[str, Figure]


def seconds(work: Work) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def ratio(above: Sequence[float], below: Sequence[float]) -> Figure:
    """Round by round, so that a machine whose speed drifts changes both alike."""
    return Figure.of(*(a / b for a, b in zip(above, below, strict=True)))


def against_the_textbook(
    name: str,
    prepare: Callable[[str], tuple[Work, Work]],
    compare: Callable[[Any, Any], Figures],
    rounds: int,
) -> Figures:
    """`prepare(contender)` gives a first call, whose results are compared, and the call to time."""
    times: dict[str, list[float]] = {contender: [] for contender in WARM_UPS}
    with _contenders(prepare) as (pipes, firsts):
        checks = compare(firsts[PRODUCT], firsts[SHIPPED])
        for _ in range(rounds):
            for contender, pipe in pipes.items():
                pipe.send(True)
                times[contender].append(pipe.recv())
    return {
        name: ratio(times[SHIPPED], times[PRODUCT]),
        f"{name}, against the {TUNED}": ratio(times[TUNED], times[PRODUCT]),
        **{f"{name}, seconds of the {who}": Figure.of(*each) for who, each in times.items()},
        **{f"{name}, {what}": figure for what, figure in checks.items()},
    }


@contextmanager
def _contenders(prepare: Any) -> Iterator[tuple[Mapping[str, Connection], Mapping[str, Any]]]:
    """The allocator setting is process-wide, so each has a process of its own."""
    context, pipes, firsts, processes = multiprocessing.get_context("spawn"), {}, {}, []
    try:
        for contender in WARM_UPS:
            pipes[contender], theirs = context.Pipe()
            processes.append(context.Process(target=_serve, args=(prepare, contender, theirs)))
            processes[-1].start()
            theirs.close()
            firsts[contender] = pipes[contender].recv()
        yield pipes, firsts
    finally:
        for process in processes:
            process.kill()
            process.join()


def _serve(prepare: Any, contender: str, pipe: Connection) -> None:
    if contender != SHIPPED:
        keep_freed_memory()
    first, work = prepare(contender)
    result = first()
    for _ in range(WARM_UPS[contender] - 1):
        work()
    pipe.send(result)
    while pipe.recv():
        pipe.send(seconds(work))
