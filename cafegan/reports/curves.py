"""A run's log as curves. Thinning leaves points out, and never makes one up."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import count

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from cafegan.runs.log import MetricsLog

POINTS_IN_A_STRETCH = 40


@dataclass(frozen=True)
class Curve:
    steps: NDArray[np.int64]
    values: NDArray[np.float64]

    @classmethod
    def of(cls, points: dict[int, float]) -> "Curve":
        steps = np.fromiter(points, np.int64)
        order = steps.argsort()
        return cls(steps[order], np.fromiter(points.values(), np.float64)[order])

    def __len__(self) -> int:
        return len(self.steps)

    def points(self) -> list[tuple[int, float]]:
        return list(zip(self.steps.tolist(), self.values.tolist(), strict=True))

    def thinned(self, most: int) -> "Curve":
        """Round steps, which other runs keep too, and a few more: ends, spikes and NaNs."""
        if len(self) <= most:
            return self
        kept = _round_steps(self.steps, most)
        finite = np.isfinite(self.values)
        for part in np.array_split(np.arange(len(self)), math.ceil(most / POINTS_IN_A_STRETCH)):
            kept[part[~finite[part]][:1]] = True
            if len(good := part[finite[part]]):
                kept[good[[self.values[good].argmin(), self.values[good].argmax()]]] = True
        turns = np.flatnonzero(finite[:-1] != finite[1:])
        for turn in (*turns[:1], *turns[-1:]):
            kept[turn : turn + 2] = True
        kept[[0, -1]] = True
        return Curve(self.steps[kept], self.values[kept])


def read_curves(log: MetricsLog) -> dict[str, Curve]:
    found: dict[str, dict[int, float]] = defaultdict(dict)
    for line in log.path.read_bytes().splitlines() if log.path.exists() else ():
        try:
            row = from_json(line)  # Several times as fast as json, and the trainer waits for it.
        except ValueError:  # A kill or a full disk can cut a line short.
            continue
        if isinstance(row, dict) and isinstance(step := row.pop("step", None), int):
            for name, value in row.items():
                if isinstance(value, (float, int)):
                    found[name][step] = value
    return {name: Curve.of(points) for name, points in found.items()}


def _round_steps(steps: NDArray[np.int64], most: int) -> NDArray[np.bool_]:
    """Marks the first step at or after each multiple of a round number."""
    strides = (digit * 10**power for power in count() for digit in (1, 2, 5))
    stride = next(s for s in strides if s * most >= steps[-1] - steps[0])
    return np.diff(steps // stride, prepend=steps[0] // stride) > 0
