"""A fresh process for a measurement, so that its memory and its caches are its own."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def alone(function: Any, *inputs: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *inputs).result()
