"""Which points share a chart, and the form in which the page's script gets them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cafegan.config.metrics import METRICS
from cafegan.errors import UserError
from cafegan.reports import protocols
from cafegan.reports.curves import Curve, read_curves
from cafegan.reports.entries import Entry
from cafegan.reports.protocols import Protocol
from cafegan.runs.scores import Score, all_scores

MAIN_CURVES = ("loss/d", "loss/g", "samples_per_second")
DIGITS = 6
UNRECORDED = "protocol not recorded"


@dataclass(frozen=True)
class Line:
    run: int
    """Its place among the report's runs."""
    curve: Curve
    logged: int
    """How many points it had before it was thinned."""
    unsure: frozenset[int] = frozenset()
    """The steps of scores whose protocol is lost. No line joins them."""

    def packed(self, exact: bool) -> dict[str, Any]:
        return {
            "run": self.run,
            "gaps": np.diff(self.curve.steps, prepend=0).tolist(),
            "values": [_number(value, exact) for value in self.curve.values.tolist()],
            "logged": self.logged,
            "unsure": sorted(self.unsure),
        }


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    lines: Sequence[Line]
    is_score: bool = False
    protocol: Protocol | None = None

    @property
    def is_main(self) -> bool:
        return self.is_score or self.name in MAIN_CURVES

    def packed(self) -> dict[str, Any]:
        return {
            "isScore": self.is_score,
            "digits": DIGITS,
            "decimals": METRICS[self.name].decimals if self.name in METRICS else None,
            "lines": [line.packed(exact=self.is_score) for line in self.lines],
        }


def charts_of(entries: Sequence[Entry], most_points: int) -> list[Chart]:
    """The scores, with a chart for each metric and protocol, and then all else that was logged."""
    known: dict[str, Protocol] = {}
    scored: dict[str, dict[str | None, list[Line]]] = {name: {} for name in METRICS}
    logged: dict[str, list[Line]] = {name: [] for name in MAIN_CURVES}
    for run, entry in enumerate(entries):
        curves, scores = read_curves(entry.run.log), _scores(entry)
        known |= {protocols.identity(score.protocol): score.protocol for score in scores}
        for name in dict.fromkeys([*METRICS, *(score.metric for score in scores)]):
            own = [score for score in scores if score.metric == name]
            in_log = dict(curves.pop(name).points()) if name in curves else {}
            for kind, line in _score_lines(run, own, in_log):
                scored.setdefault(name, {}).setdefault(kind, []).append(line)
        curves.pop("epoch", None)
        for name, curve in curves.items():
            logged.setdefault(name, []).append(Line(run, curve.thinned(most_points), len(curve)))
    return [
        *(chart for name, kinds in scored.items() for chart in _score_charts(name, kinds, known)),
        *(Chart(name, name, lines) for name, lines in logged.items() if lines),
    ]


def _scores(entry: Entry) -> list[Score]:
    try:
        return all_scores(entry.run)
    except UserError:  # The table says what is wrong with the run.
        return []


def _score_lines(
    run: int, scores: Sequence[Score], in_log: Mapping[int, float]
) -> Iterator[tuple[str | None, Line]]:
    """One run's scores of one metric, by their protocol's identity, or None if it is lost."""
    points: dict[str | None, dict[int, float]] = defaultdict(dict)
    lost, in_training = dict(in_log), set()
    for score in scores:
        identity = protocols.identity(score.protocol)
        points[identity][score.step] = score.value
        if np.array_equal(in_log.get(score.step, []), score.value, equal_nan=True):
            lost.pop(score.step, None)
            in_training.add(identity)
    # Earlier releases deleted a score's protocol with its checkpoint. Such a score stands,
    # marked, beside the run's other scores from training, if those have one protocol.
    home = in_training.pop() if len(in_training) == 1 else None
    if lost.keys() & points[home].keys():
        home = None
    points[home] |= lost
    for kind, own in points.items():
        if own:
            yield kind, Line(run, Curve.of(own), len(own), frozenset(lost if kind == home else ()))


def _score_charts(
    name: str, kinds: Mapping[str | None, list[Line]], known: Mapping[str, Protocol]
) -> Iterator[Chart]:
    if recorded := [kind for kind in kinds if kind is not None]:
        datasets = {protocol["data"] for protocol in known.values() if "data" in protocol}
        titles = protocols.headings(name, [known[kind] for kind in recorded], len(datasets) > 1)
        for kind, title in zip(recorded, titles, strict=True):
            yield Chart(name, title, kinds[kind], is_score=True, protocol=known[kind])
    if None in kinds:
        yield Chart(name, f"{name} ({UNRECORDED})", kinds[None], is_score=True)


def _number(value: float, exact: bool) -> float | str:
    """JSON has no NaN or infinity, but JavaScript's Number() reads these words."""
    if math.isfinite(value):
        return value if exact else float(f"{value:.{DIGITS}g}")
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
