"""The table: each row's mean and standard deviation over its seeds."""

import json
import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cafegan.config.metrics import METRICS, Metric
from cafegan.reports import protocols
from cafegan.reports.entries import Entry
from cafegan.reports.protocols import Protocol
from cafegan.reports.rows import Row, spelt
from cafegan.reports.sheets import Cell, Record, Sheet
from cafegan.runs.scores import Score

ARROWS = {"lower": " ↓", "higher": " ↑", None: ""}
UNKNOWN_METRIC = Metric("", None, 4)


@dataclass(frozen=True)
class Column:
    """One metric under one protocol. Scores are averaged and compared only within a column."""

    name: str
    protocol: Protocol
    rivals: Sequence[Protocol]
    """The same metric's other protocols."""
    title: str

    @property
    def metric(self) -> Metric:
        return METRICS.get(self.name, UNKNOWN_METRIC)

    def score(self, entry: Entry) -> Score | None:
        score = entry.scores.get(self.name)
        same = score and protocols.identity(score.protocol) == protocols.identity(self.protocol)
        return score if same else None

    def counted(self, row: Row) -> list[Score]:
        """The finished runs' scores. A seed counts once, as its second run is no new draw."""
        finished = [entry for entry in reversed(row.entries) if entry.state == "finished"]
        return list({e.seed: score for e in finished if (score := self.score(e))}.values())

    def figure(self, value: float) -> str:
        return f"{value:.{self.metric.decimals}f}"


def columns_of(rows: Sequence[Row]) -> list[Column]:
    found: dict[str, dict[str, Protocol]] = {name: {} for name in METRICS}
    for entry in (entry for row in rows for entry in row.entries):
        for name, score in entry.scores.items():
            kinds = found.setdefault(name, {})
            kinds.setdefault(protocols.identity(score.protocol), score.protocol)
    return [
        Column(
            name,
            protocol,
            [other for other in kinds.values() if other is not protocol],
            f"{name} ({number})" if len(kinds) > 1 else name,
        )
        for name, kinds in found.items()
        for number, protocol in enumerate(kinds.values(), start=1)
    ]


def summary(rows: Sequence[Row]) -> Sheet:
    columns = columns_of(rows)
    cells = [_cells(column, rows) for column in columns]
    return Sheet(
        header=["model", "runs", *(c.title + ARROWS[c.metric.better] for c in columns)],
        rows=[
            [Cell(row.label), Cell(_standings(row)), *(column[number] for column in cells)]
            for number, row in enumerate(rows)
        ],
        notes=list(_notes(rows, columns)),
        records=[record for row in rows for record in _records(row, columns)],
    )


def run_sheet(rows: Sequence[Row]) -> Sheet:
    """Every run with its own scores, finished or not."""
    columns = columns_of(rows)

    def line(row: Row, entry: Entry) -> list[Cell]:
        progress = f"{entry.step:,}" + (f" of {entry.total_steps:,}" if entry.total_steps else "")
        scored_at = ", ".join({f"{score.step:,}" for score in entry.scores.values()})
        figures = [c.figure(score.value) if (score := c.score(entry)) else "" for c in columns]
        facts = [entry.name, row.label, spelt(entry.seed), entry.standing, progress, scored_at]
        return list(map(Cell, facts + figures))

    return Sheet(
        header=["run", "model", "seed", "state", "step", "scored at", *(c.title for c in columns)],
        rows=[line(row, entry) for row in rows for entry in row.entries],
        notes=[f"{e.name}: {e.cause}" for row in rows for e in row.entries if e.cause],
    )


def mean_and_deviation(scores: Sequence[Score]) -> tuple[float | None, float | None]:
    values = [score.value for score in scores]
    if not all(map(math.isfinite, values)):
        return math.nan, None
    mean = statistics.fmean(values) if values else None
    return mean, statistics.stdev(values) if len(values) > 1 else None


def _cells(column: Column, rows: Sequence[Row]) -> list[Cell]:
    counted = [column.counted(row) for row in rows]
    figures = list(map(mean_and_deviation, counted))
    means = [mean for mean, _ in figures if mean is not None and math.isfinite(mean)]
    pick = min if column.metric.better == "lower" else max
    best = pick(means) if column.metric.better and len(means) > 1 else None
    cells = []
    for row, scores, (mean, deviation) in zip(rows, counted, figures, strict=True):
        if mean is None:
            cells.append(Cell("n/a"))
            continue
        spread = "" if deviation is None else f" ± {column.figure(deviation)}"
        count = f" (n={len(scores)})" if len(scores) < len(row.entries) else ""
        cells.append(Cell(column.figure(mean) + spread + count, best=mean == best))
    return cells


def _standings(row: Row) -> str:
    counts = Counter(entry.standing for entry in row.entries)
    return ", ".join(f"{count} {standing}" for standing, count in counts.items())


def _notes(rows: Sequence[Row], columns: Sequence[Column]) -> Iterator[str]:
    if not columns:
        yield "No run has a score yet. `cafegan evaluate RUN --data DATA` gives it one."
        return
    yield "Mean ± sample standard deviation over the seeds whose runs have finished."
    remarks: dict[str, list[str]] = {}
    for column in columns:
        if column.rivals:
            terms = protocols.describe(column.protocol, column.rivals) or "fewer terms"
            yield f"{column.title} has {terms}. Do not compare it with another {column.name}."
        for remark in _remarks(column, rows):
            remarks.setdefault(remark, []).append(column.title)
    for remark, titles in remarks.items():
        yield f"{', '.join(titles)}: {remark}"
    for row in rows:
        seeds = Counter(entry.seed for entry in row.entries if entry.state == "finished")
        for seed in (seed for seed, count in seeds.items() if count > 1):
            yield f"Several runs of {row.label} have the seed {seed}. Only the first counts."


def _remarks(column: Column, rows: Sequence[Row]) -> list[str]:
    scored = [(row, s) for row in rows for entry in row.entries if (s := column.score(entry))]
    remarks = [note for _, score in scored for note in score.notes]
    if samples := column.protocol.get("samples"):
        remarks.insert(0, f"{samples:,} samples.")
    sides: dict[int | None, dict[str, None]] = {}
    for row, score in scored:
        sides.setdefault(protocols.crop_size(score.protocol), {})[row.label] = None
    if len(sides) > 1:
        each = [f"{side} px for {' and '.join(labels)}" for side, labels in sides.items()]
        remarks.append(f"The real crops differ in size: {'; '.join(each)}.")
    return list(dict.fromkeys(remarks))


def _records(row: Row, columns: Sequence[Column]) -> list[Record]:
    """A line for each of the row's scores, or one line to say that it has none."""

    def record(name: str, scores: Sequence[Score]) -> Record:
        mean, deviation = mean_and_deviation(scores)
        return {
            "model": row.label,
            "runs": _standings(row),
            "metric": name,
            "mean": mean,
            "std": deviation,
            "seeds": len(scores),
            "protocol": json.dumps(scores[0].protocol) if scores else "",
            "notes": " ".join(scores[0].notes) if scores else "",
        }

    scored = [record(c.title, scores) for c in columns if (scores := c.counted(row))]
    return scored or [record("", [])]
