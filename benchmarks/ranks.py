"""Two ranks of one core each, against one rank of one core."""

import os
import socket
from datetime import timedelta

import torch
import torch.multiprocessing

from benchmarks.figures import Figure, Figures, ratio, seconds
from benchmarks.pair import Pair, configure
from cafegan.allocator import keep_freed_memory
from cafegan.config.schema import Config
from cafegan.data.loader import Batch
from cafegan.ranks import Ranks
from cafegan.training.step import Step

RANKS, WARM_UPS = 2, 1


def time_ranks(name: str, size: str, batch_size: int, rounds: int) -> Figures:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    torch.multiprocessing.spawn(_rank, (port, size, batch_size, rounds, results), RANKS)
    alone, each, split, apart = zip(*results.get(), strict=True)
    return {
        # Each rank takes as many samples as the one rank does.
        name: ratio([RANKS * taken for taken in alone], each),
        f"{name}, sharing the one rank's batch": ratio(alone, split),
        # Cores share caches and memory, so this is the most that any exchange could allow.
        f"{name}, with no exchange at all": ratio([RANKS * taken for taken in alone], apart),
        f"{name}, seconds of one rank": Figure.of(*alone),
    }


def _rank(rank: int, port: int, size: str, batch_size: int, rounds: int, results) -> None:
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": RANKS, "LOCAL_WORLD_SIZE": RANKS}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": 1}
    os.environ.update({name: str(value) for name, value in place.items()})
    torch.set_num_threads(1)
    keep_freed_memory()
    ranks = Ranks.join("cpu", timedelta(hours=1))
    group = Config.model_fields["batch_norm_group"].default
    pair = Pair(configure("cafegan", size, batch_size, batch_norm_group=group))
    shared, half = Step(pair.networks(), pair.config, ranks), pair.batch.split(RANKS)[rank]

    def together(batch: Batch, step: Step = shared) -> float:
        ranks.any(True)
        return seconds(lambda: (step(batch), ranks.any(True)))

    times = []
    for _ in range(WARM_UPS + rounds):
        alone = seconds(lambda: pair.product(pair.batch)) if ranks.is_main else 0
        apart = together(pair.batch, pair.product)
        times.append((alone, together(pair.batch), together(half), apart))
    if ranks.is_main:
        results.put(times[WARM_UPS:])
    ranks.leave()
