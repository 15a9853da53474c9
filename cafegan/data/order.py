"""What each step trains on: a pure function of the seed, the step and the shards' sizes.

So resuming needs no loader state, and any number of ranks or workers sees the same batches.
"""

from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

LANES = 16
WINDOW = 4096

Integers = NDArray[np.int64]


class Stream(IntEnum):
    """Keeps each use of a seed independent of the others."""

    LINE = 1
    WINDOW = 2
    STEP = 3
    FIXED_PROMPTS = 4
    REFERENCE_VIEWS = 5
    SCORED_NOISE = 6
    DISTRACTORS = 7


def chance(stream: Stream, seed: int, *position: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *position)))


class Order:
    """An endless sequence of epochs, each of which holds every sample once.

    An epoch lines the samples up by shuffled shard, cuts the line into equal lanes, and
    shuffles inside windows of each lane. It then deals from the lanes in turn. Reads stay within
    a few shards at a time, and memory does not grow with the dataset.
    """

    def __init__(self, shard_sizes: Sequence[int] | Integers, seed: int) -> None:
        self.sizes = np.asarray(shard_sizes)
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.length = int(self.sizes.sum())
        self.seed = seed

    def locate(self, position: int) -> tuple[int, int]:
        """The sample at a position of the sequence, and the lane that it came from."""
        epoch, turn = divmod(position, self.length)
        depth, lane = divmod(turn, LANES)
        shortest, longer_lanes = divmod(self.length, LANES)
        lane_start = lane * shortest + min(lane, longer_lanes)
        lane_length = shortest + (lane < longer_lanes)

        window, offset = divmod(depth, WINDOW)
        window_length = min(WINDOW, lane_length - window * WINDOW)
        shuffled = _window(self.seed, epoch, lane, window, window_length)[offset]

        shards, ends, rotation = _line(self, epoch)
        place = (lane_start + window * WINDOW + shuffled + rotation) % self.length
        nth = int(np.searchsorted(ends, place, side="right"))
        shard = shards[nth]
        return int(self.starts[shard] + self.sizes[shard] - (ends[nth] - place)), lane


@lru_cache(maxsize=4)
def _line(order: Order, epoch: int) -> tuple[Integers, Integers, int]:
    rng = chance(Stream.LINE, order.seed, epoch)
    shards = rng.permutation(len(order.sizes))
    # Turning the line moves the lanes' borders, even in a dataset of one shard.
    return shards, np.cumsum(order.sizes[shards]), int(rng.integers(order.length))


@lru_cache(maxsize=4 * LANES)
def _window(seed: int, epoch: int, lane: int, window: int, length: int) -> Integers:
    return chance(Stream.WINDOW, seed, epoch, lane, window).permutation(length)


class Plan(NamedTuple):
    """One entry for each slot of a step's global batch."""

    samples: Integers
    captions: Integers
    mismatched_slots: Integers
    views: NDArray[np.float64]
    noise: NDArray[np.float32]
    coins: NDArray[np.float32]


def plan_step(
    order: Order, caption_counts: NDArray[np.int32], step: int, batch_size: int, noise_width: int
) -> Plan:
    """The batch of `step`, counted from 0."""
    positions = range(step * batch_size, (step + 1) * batch_size)
    dealt, lanes = np.array([order.locate(position) for position in positions]).T
    # Neighbouring slots share a lane, so a rank's slice touches few shards. A mismatched
    # caption comes from the sample dealt next, which is in another lane.
    by_lane = np.argsort(lanes, kind="stable")
    samples = dealt[by_lane]
    rng = chance(Stream.STEP, order.seed, step)
    return Plan(
        samples=samples,
        captions=rng.integers(caption_counts[samples]),
        mismatched_slots=np.argsort(by_lane)[(by_lane + 1) % batch_size],
        views=rng.random((batch_size, 3)),
        noise=rng.standard_normal((batch_size, noise_width), dtype=np.float32),
        coins=rng.random(batch_size, dtype=np.float32),
    )


def rank_slots(batch_size: int, micro_batches: int, rank: int, ranks: int) -> Integers:
    """A rank's slice of each micro-batch. What a micro-batch holds never depends on the ranks."""
    return np.arange(batch_size).reshape(micro_batches, ranks, -1)[:, rank].flatten()


class Prompts(NamedTuple):
    samples: Integers
    captions: Integers
    noise: NDArray[np.float32]


def fixed_prompts(
    caption_counts: NDArray[np.int32], count: int, noise_width: int, seed: int
) -> Prompts:
    """Captions and noise to generate from, in shuffled passes of one caption for each photo."""
    rng = chance(Stream.FIXED_PROMPTS, seed)
    photos = len(caption_counts)
    samples = np.concatenate([rng.permutation(photos) for _ in range(0, count, photos)])[:count]
    captions = rng.integers(caption_counts[samples])
    return Prompts(samples, captions, rng.standard_normal((count, noise_width), dtype=np.float32))
