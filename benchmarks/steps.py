"""The training step on a CPU, against the textbook baseline.

The allocator setting is process-wide, so each contender has a process of its own. They take turns,
which spreads a noisy machine over all of them.
"""

import multiprocessing
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from benchmarks.pair import Pair, configure, relative_errors
from cafegan.allocator import keep_freed_memory

SHIPPED, TUNED, PRODUCT = "textbook as shipped", "textbook with our allocator", "product"
LARGEST_GRADIENT_ERROR = 1e-2


def time_steps(recipe: str, size: str, batch_size: int, rounds: int) -> dict[str, Any]:
    context = multiprocessing.get_context("spawn")
    seconds: dict[str, list[float]] = {SHIPPED: [], TUNED: [], PRODUCT: []}
    pipes = {}
    with tempfile.TemporaryDirectory() as folder:
        files = {name: Path(folder) / name for name in seconds}
        for name in seconds:
            pipes[name], theirs = context.Pipe()
            job = name, recipe, size, batch_size, files[name], theirs
            context.Process(target=_contender, args=job, daemon=True).start()
            theirs.close()
            pipes[name].recv()
        errors = relative_errors(load_file(files[PRODUCT]), load_file(files[SHIPPED]))
    if not all(error < LARGEST_GRADIENT_ERROR for error in errors.values()):
        raise SystemExit(f"The two steps' gradients differ, so a ratio means nothing: {errors}")
    for _ in range(rounds):
        for name, pipe in pipes.items():
            pipe.send(True)
            seconds[name].append(pipe.recv())
    for pipe in pipes.values():
        pipe.send(False)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    return {
        "ratio": medians[SHIPPED] / medians[PRODUCT],
        "ratio_with_allocator": medians[TUNED] / medians[PRODUCT],
        "seconds": {
            name: {"median": medians[name], "least": min(times), "most": max(times)}
            for name, times in seconds.items()
        },
        "gradient_error": errors,
    }


def _contender(
    name: str, recipe: str, size: str, batch_size: int, gradient_file: Path, pipe: Connection
) -> None:
    if name != SHIPPED:
        keep_freed_memory()
    # Adam turns rounding noise into whole steps. D stays put, so that G's gradients compare.
    pair = Pair(configure(recipe, size, batch_size, **{"optim.lr_d": 1e-12}))
    gradients = pair.product_gradients() if name == PRODUCT else pair.textbook_gradients()
    save_file({key: value.contiguous() for key, value in gradients.items()}, gradient_file)
    del gradients
    pipe.send(None)
    while pipe.recv():
        started = time.perf_counter()
        if name == PRODUCT:
            pair.product(pair.batch)
        else:
            pair.textbook.step(pair.inputs)
        pipe.send(time.perf_counter() - started)
