"""The table: each row's mean and standard deviation over its seeds."""

import json
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from cafegan.config.metrics import METRICS, Metric
from cafegan.reports.entries import Entry
from cafegan.reports.protocols import headings
from cafegan.reports.rows import Row, spelt
from cafegan.reports.sheets import Cell, Record, Sheet
from cafegan.runs.protocols import Protocol, grouped_names, identity, real_side, reference_in_words
from cafegan.runs.scores import Score

ARROWS = {"lower": " ↓", "higher": " ↑", None: ""}
UNKNOWN_METRIC = Metric("", None, 4)
# An evaluation's notes that the table says in its own words, or that only a terminal needs.
ROUTINE_NOTES = ("Not comparable", "fid-galip only", "The detector", "Scored on the train")


@dataclass(frozen=True)
class Column:
    """One metric under one protocol. Scores are averaged and compared only within a column."""

    name: str
    protocol: Protocol
    title: str

    @property
    def metric(self) -> Metric:
        return METRICS.get(self.name, UNKNOWN_METRIC)

    def score(self, entry: Entry) -> Score | None:
        own = self.name, identity(self.protocol)
        return next((s for s in entry.scores if (s.metric, identity(s.protocol)) == own), None)

    def counted(self, row: Row) -> list[Score]:
        """The finished runs' scores. A seed counts once, as its second run is no new draw."""
        finished = [entry for entry in reversed(row.entries) if entry.state == "finished"]
        return list({e.seed: score for e in finished if (score := self.score(e))}.values())

    def figure(self, value: float) -> str:
        return f"{value:.{self.metric.decimals}f}"


def columns_of(rows: Sequence[Row]) -> list[Column]:
    found: dict[str, dict[str, Protocol]] = {name: {} for name in METRICS}
    for score in (score for row in rows for entry in row.entries for score in entry.scores):
        kinds, key = found.setdefault(score.metric, {}), identity(score.protocol)
        kinds[key] = {**score.protocol, **kinds.get(key, {})}  # An older one may lack names.
    every = [protocol for kinds in found.values() for protocol in kinds.values()]
    name_data = len({protocol["data"] for protocol in every if "data" in protocol}) > 1
    return [
        Column(name, protocol, title)
        for name, kinds in found.items()
        for protocol, title in zip(
            kinds.values(), headings(name, list(kinds.values()), name_data), strict=True
        )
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
        scored_at = ", ".join({f"{score.step:,}" for score in entry.scores})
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
    """What could mislead comes first, and then one note on the method."""
    if not columns:
        yield "No run has a score yet. `cafegan evaluate RUN --data DATA` gives it one."
        return
    yield from _warnings(rows, columns)
    finished = [e.selection for row in rows for e in row.entries if e.selection and e.scores]
    rules = dict.fromkeys(
        f"best checkpoint by {s.metric} on the {s.split} split" if s.split else "last checkpoint"
        for s in finished
    )
    method = [f"Mean ± sample deviation over finished seeds, at each run's {' or '.join(rules)}."]
    for fact, titles in grouped_names({c.title: _method(c) for c in columns}).items():
        method.append(f"{titles}: {fact}." if len(columns) > 1 else f"{fact}.")
    if any(c.protocol.get("samples", 0) < c.metric.usual_samples for c in columns):
        method.append("Published figures use more samples, and are not comparable.")
    yield " ".join(method)


def _method(column: Column) -> str:
    reference = reference_in_words(column.protocol)
    return f"{column.protocol.get('samples', 0):,} samples" + (reference and f", on {reference}")


def _warnings(rows: Sequence[Row], columns: Sequence[Column]) -> Iterator[str]:
    remarks: dict[str, dict[str, None]] = defaultdict(dict)
    for row, column in product(rows, columns):
        for entry in row.entries:
            if score := column.score(entry):
                own = [note for note in score.notes if not note.startswith(ROUTINE_NOTES)]
                split = entry.selection and entry.selection.split
                if split and split == real_side(score.protocol).get("split"):
                    own.append(
                        f"Its checkpoint was chosen on the {split} split, which flatters it."
                    )
                for remark in own:
                    remarks[remark][row.label] = None
    for remark, labels in remarks.items():
        yield f"{'; '.join(labels)}: {remark}"
    for row in rows:
        seeds = Counter(entry.seed for entry in row.entries if entry.state == "finished")
        for seed in (seed for seed, count in seeds.items() if count > 1):
            yield f"Several runs of {row.label} have the seed {seed}. Only the first counts."


def _records(row: Row, columns: Sequence[Column]) -> list[Record]:
    """A line for each of the row's scores, or one line to say that it has none."""

    def record(name: str, scores: Sequence[Score]) -> Record:
        mean, deviation = mean_and_deviation(scores)
        weights = [{"step": score.step, "sha256": score.weights} for score in scores]
        return {
            "model": row.label,
            "runs": _standings(row),
            "metric": name,
            "mean": mean,
            "std": deviation,
            "seeds": len(scores),
            "protocol": json.dumps(scores[0].protocol | {"of": weights}) if scores else "",
            "notes": " ".join(scores[0].notes) if scores else "",
        }

    scored = [record(c.title, scores) for c in columns if (scores := c.counted(row))]
    return scored or [record("", [])]
