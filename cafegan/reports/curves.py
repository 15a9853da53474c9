"""A run's log, thinned to a fixed number of points without parsing most of it."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from statistics import fmean

from cafegan.runs.log import MetricsLog

LINES_IN_A_POINT = 5

Curve = list[tuple[float, float]]


def read_curves(log: MetricsLog, points: int, scores: Iterable[str]) -> dict[str, Curve]:
    """Each point averages a few neighbouring lines. `scores` are rare, and are sought by name."""
    data = log.path.read_bytes() if log.path.exists() else b""
    last_line = data.rfind(b"\n", 0, -1) + 1
    edges = [last_line * number // points for number in range(points + 1)]
    curves: dict[str, Curve] = defaultdict(list)
    for start, end in pairwise([*edges, len(data)]):
        lines = islice(_line_starts(data, start, end), LINES_IN_A_POINT)
        rows = [_numbers(data, line) for line in lines]
        for name in dict.fromkeys(name for row in rows for name in row if name != "step"):
            steps, values = zip(*((r["step"], r[name]) for r in rows if name in r), strict=True)
            curves[name].append((fmean(steps), fmean(values)))
    for name in scores:
        found = list(_places(data, json.dumps(name).encode()))
        kept = found[:: -math.ceil(len(found) / points) or 1][::-1]
        rows = [_numbers(data, data.rfind(b"\n", 0, place) + 1) for place in kept]
        curves[name] = [(row["step"], row[name]) for row in rows if name in row]
    return {name: curve for name, curve in curves.items() if curve}


def _line_starts(data: bytes, start: int, end: int) -> Iterator[int]:
    if start == 0 < end:
        yield 0
    for place in _places(data, b"\n", max(start - 1, 0), max(end - 1, 0)):
        yield place + 1


def _places(data: bytes, word: bytes, start: int = 0, end: int | None = None) -> Iterator[int]:
    while (place := data.find(word, start, end)) >= 0:
        yield place
        start = place + 1


def _numbers(data: bytes, start: int) -> dict[str, float]:
    """The finite numbers of the line at `start`. A line that was cut short has none."""
    try:
        row = dict(json.loads(data[start : next(_places(data, b"\n", start), len(data))]))
    except (ValueError, TypeError):
        return {}
    numbers = {k: v for k, v in row.items() if isinstance(v, int | float) and math.isfinite(v)}
    return numbers if "step" in numbers else {}
