"""A sweep's folder: its manifest, what its runs still lack, and its table."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from cafegan.cluster.status import entry_of
from cafegan.config.schema import Config
from cafegan.errors import UserError
from cafegan.reports.entries import Entry
from cafegan.reports.rows import Row
from cafegan.reports.sheets import Sheet
from cafegan.runs.folder import RunFolder
from cafegan.runs.scores import Score, final_scores
from cafegan.storage import read_manifest, write_manifest

MANIFEST = "sweep.json"
RESULTS = ("report.html", "table.md", "table.csv", "table.tex")
SCORING_SEED = 0


class Goal(BaseModel, frozen=True):
    """What each run of one row must reach."""

    label: str
    folder: str
    steps: int
    samples: int
    scored_on: str
    """The fingerprint of the test split."""

    def is_met_by(self, score: Score) -> bool:
        protocol = score.protocol
        content = (protocol.get("real") or {}).get("content")
        made = protocol["samples"], protocol["seed"], content, protocol.get("truncation", "auto")
        wanted = self.samples, SCORING_SEED, self.scored_on, "auto"
        return made == wanted and "crop_size" not in protocol


class Manifest(BaseModel, frozen=True):
    name: str
    metrics: list[str]
    weights: dict[str, str | None] = {}
    """The source of each replaceable network that scores it. None is the published one."""
    seeds: list[int]
    rows: list[Goal]
    settings: dict[str, dict[str, Any]]
    """What each row's folder was asked to train, including rows that have since left the grid."""

    @property
    def own_weights(self) -> dict[str, str]:
        return {name: source for name, source in self.weights.items() if source}


@dataclass(frozen=True)
class Sweep:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: Path) -> Self:
        try:
            return cls(path, Manifest.model_validate(read_manifest(path / MANIFEST, "sweep")))
        except ValidationError:
            raise UserError(f"{path / MANIFEST} is damaged. Restore it from a copy.") from None

    def save(self) -> None:
        write_manifest(self.path / MANIFEST, "sweep", self.manifest.model_dump())

    def runs(self, goal: Goal) -> list[RunFolder]:
        return [run_in(self.path, goal.folder, seed) for seed in self.manifest.seeds]

    def all_runs(self) -> list[RunFolder]:
        return [run for goal in self.manifest.rows for run in self.runs(goal)]

    def is_done(self, goal: Goal, run: RunFolder) -> bool:
        saved = run.checkpoints()
        trained = saved and saved[-1].step == goal.steps and run.state()["state"] == "finished"
        return bool(trained) and not self._unscored(goal, run)

    def scoring(self, config: Config) -> list[str]:
        """The command that gives a trained run the scores that it lacks, if it lacks any."""
        run = RunFolder(config.run)
        goal = next((g for g in self.manifest.rows if g.folder == run.path.parent.name), None)
        if goal is None or not (metrics := self._unscored(goal, run)):
            return []
        data = config.eval_data or config.data or run.shapes_folder
        flags = {"data": data, "samples": goal.samples, "seed": SCORING_SEED}
        words = [f"--{name}={value}" for name, value in (flags | {"device": config.device}).items()]
        words += [f"--weights={name}={at}" for name, at in self.manifest.own_weights.items()]
        return ["evaluate", str(run.path), *words, "--metrics", *metrics]

    def write_results(self) -> tuple[Sheet, list[Entry]]:
        """Two jobs may end at once, so each writes until what it wrote is still true."""
        from cafegan.reports.page import write_report

        rows = self._rows()
        while True:
            table = write_report(rows, self.manifest.name, [self.path / name for name in RESULTS])
            written, rows = rows, self._rows()
            if _finished(written) == _finished(rows):
                return table, [entry for row in written for entry in row.entries]

    def _unscored(self, goal: Goal, run: RunFolder) -> list[str]:
        held = {score.metric for score in final_scores(run) if goal.is_met_by(score)}
        return [name for name in self.manifest.metrics if name not in held]

    def _rows(self) -> list[Row]:
        return [
            Row(goal.label, [self._entry(goal, run) for run in self.runs(goal)])
            for goal in self.manifest.rows
        ]

    def _entry(self, goal: Goal, run: RunFolder) -> Entry:
        name = f"{goal.folder}/{run.path.name}"
        entry = entry_of(run.path, name) if run.exists() else Entry.read(run, name)
        if entry.state != "unreadable" and self.is_done(goal, run):
            entry = replace(entry, state="finished", cause=None)
        elif entry.state == "finished" and entry.step != goal.steps:
            entry = replace(entry, state="stopped")  # The sweep has been made longer.
        return replace(entry, total_steps=goal.steps)


def run_in(sweep: Path, row_folder: str, seed: int | str) -> RunFolder:
    return RunFolder(sweep / "runs" / row_folder / f"seed-{seed}")


def _finished(rows: list[Row]) -> list[str]:
    return [
        e.name + e.state for row in rows for e in row.entries if e.state in ("finished", "failed")
    ]
