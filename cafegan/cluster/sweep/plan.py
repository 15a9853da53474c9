"""From a grid and the command's settings to every run's config, checked against what exists."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Self

from cafegan.cluster.record import JobRecord
from cafegan.cluster.sweep.folder import MANIFEST, Goal, Manifest, Sweep, run_in
from cafegan.cluster.sweep.grid import Grid
from cafegan.config.metrics import METRICS
from cafegan.config.resolve import merge
from cafegan.config.schema import Config
from cafegan.config.settings import FIELDS, Settings, flag, flatten
from cafegan.errors import UserError
from cafegan.reports.rows import INCIDENTAL, spelt
from cafegan.runs.checkpoints import Checkpoint
from cafegan.runs.folder import RunFolder
from cafegan.runs.settings import WHOLE, settings_for_run
from cafegan.storage import fingerprint
from cafegan.training.inputs import held_out_split, open_inputs

# Length and data are checked against the checkpoints. How often FID is scored decides which
# checkpoint a run stands for.
MAY_CHANGE = (INCIDENTAL | {"steps", "epochs", "data"}) - {"eval_every"}
LONGEST_FOLDER_NAME = 100


@dataclass(frozen=True)
class Plan:
    sweep: Sweep
    configs: dict[str, Config]
    """Each row's, by its folder."""
    earlier: Manifest | None
    """What the sweep's folder held when the plan was checked against it."""

    @classmethod
    def of(
        cls,
        grid: Grid,
        chosen: Settings,
        seeds: int,
        metrics: Sequence[str],
        out: Path,
        weights: dict[str, str] | None = None,
    ) -> Self:
        """Reads the data's manifests and the sweep's folder, and writes nothing."""
        earlier = manifest_in(out)
        before = earlier.settings if earlier else {}
        goals: list[Goal] = []
        configs: dict[str, Config] = {}
        for label, config in _configs(grid, chosen, out).items():
            with in_row(label):
                goals.append(goal := _goal(label, config, out, before))
            configs[goal.folder] = config
        first = next(iter(configs.values())).seed
        manifest = Manifest(
            name=grid.name,
            metrics=list(dict.fromkeys(metrics)),
            weights=_weights(metrics, weights or {}, earlier, out),
            seeds=list(range(first, first + seeds)),
            rows=goals,
            settings=before | {folder: _lasting(config) for folder, config in configs.items()},
        )
        return cls(Sweep(out, manifest), configs, earlier)

    def unfinished(self) -> list[tuple[Goal, Config]]:
        """Every row's first seed comes first, so that a whole table exists early."""
        sweep = self.sweep
        return [
            (goal, self.configs[goal.folder].model_copy(update={"seed": seed, "run": run.path}))
            for seed in sweep.manifest.seeds
            for goal in sweep.manifest.rows
            if not sweep.is_done(goal, run := run_in(sweep.path, goal.folder, seed))
        ]


@contextmanager
def in_row(label: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"In the row '{label}': {error}") from None


def folder_name(label: str) -> str:
    """It follows from the label alone, so a row keeps its runs when the grid grows."""
    name = re.sub(r"[^a-z0-9.=+-]+", "_", label.lower()).strip("._-")[:LONGEST_FOLDER_NAME]
    if name and name.replace("_", ", ") == label:
        return name
    return f"{name or 'row'}@{fingerprint(label)[:8]}"


def manifest_in(out: Path) -> Manifest | None:
    if (out / MANIFEST).is_file():
        return Sweep.open(out).manifest
    if out.exists() and (out.is_file() or any(not p.name.startswith(".") for p in out.iterdir())):
        raise UserError(f"{out} holds other files, and is no sweep. Choose a new or empty --out.")
    return None


def _weights(
    metrics: Sequence[str], given: dict[str, str], earlier: Manifest | None, out: Path
) -> dict[str, str | None]:
    """A network that has scored a run stays, or the table would compare unlike figures."""
    used = {name: given.get(name) for name in _replaceable(metrics)}
    kept: dict[str, str | None] = {}
    if earlier and any(out.glob("runs/*/*/evaluations/*.json")):
        kept = dict.fromkeys(_replaceable(earlier.metrics)) | earlier.weights
    for name in given.keys() & kept.keys():
        if given[name] != kept[name]:
            raise UserError(
                f"The sweep is scored with {kept[name] or 'the published weights'} for {name}. "
                "Leave --weights out, or choose another --out."
            )
    return used | kept


def _replaceable(metrics: Sequence[str]) -> list[str]:
    return [name for metric in metrics if (name := METRICS[metric].replaceable)]


def _configs(grid: Grid, chosen: Settings, out: Path) -> dict[str, Config]:
    if "run" in chosen:
        raise UserError("A sweep names its own runs, under --out. Leave the setting `run` out.")
    presets_vary = any(own.keys() & {"recipe", "size"} for own in [chosen, *grid.rows.values()])
    if presets_vary and grid.shared.keys() >= WHOLE - {"recipe", "size"}:
        raise UserError(
            "The grid spells out a whole model, so no --recipe or --size could change it. Keep "
            "only the settings that you changed."
        )
    configs: dict[str, Config] = {}
    labels: dict[Config, str] = {}
    for label, own in grid.rows.items():
        for name in merge(own).keys() & chosen.keys():
            raise UserError(f"The grid's rows set {flag(name)}. Leave it out of the command.")
        with in_row(label):
            # `out` is no run, so these are the settings as asked, and not as a run has kept them.
            asked = merge(grid.shared, chosen, own, {"run": out})
            configs[label] = config = settings_for_run(_begun_group(out, label) | asked)
            if not config.data:
                raise UserError("A sweep needs --data. Make a dataset with `cafegan prepare`.")
        if labels.setdefault(config, label) != label:
            raise UserError(f"The rows '{labels[config]}' and '{label}' are the same. Keep one.")
    return configs


def _runs(out: Path, label: str) -> list[RunFolder]:
    return [RunFolder(path) for path in sorted((out / "runs" / folder_name(label)).glob("seed-*"))]


def _begun_group(out: Path, label: str) -> Settings:
    """A row's seeds share one batch-norm group. Version 1 named none, so all of its rows do."""

    def begun(runs: Iterable[RunFolder]) -> Iterator[Checkpoint]:
        saved = (checkpoints[0] for run in runs if (checkpoints := run.checkpoints()))
        return (checkpoint for checkpoint in saved if not checkpoint.damage(files=()))

    others = begun(map(RunFolder, sorted(out.glob("runs/*/seed-*"))))
    older = (c for c in others if "batch_norm_group" not in c.manifest["config"])
    found = next(chain(begun(_runs(out, label)), older), None)
    return {"batch_norm_group": found.config.batch_norm_group} if found else {}


def _goal(label: str, config: Config, out: Path, before: dict[str, Settings]) -> Goal:
    inputs, folder = open_inputs(config, 1), folder_name(label)
    if not (test := held_out_split(config, None, ["test"])):
        raise UserError(f"{config.data} has no test split to score on. Give --eval-data.")
    runs = _runs(out, label)
    saved = [checkpoints[-1] for run in runs if (checkpoints := run.checkpoints())]
    if saved or any(JobRecord(run).live_state() for run in runs):
        new = _lasting(config)
        # A setting that came later than the sweep had its default then.
        old = {name: FIELDS[name].default for name in new} | _begun_group(out, label)
        old |= before.get(folder, new)
        changes = [
            f"with {flag(name)} {spelt(old[name])}, not {spelt(new[name])}"
            for name in new
            if old[name] != new[name]
        ]
        if any(checkpoint.manifest["data"] != inputs.train.fingerprint for checkpoint in saved):
            changes.append(f"on other data than {config.data}")
        if changes:
            raise UserError(
                f"Its runs began {changes[0]}.\nKeep the sweep's settings, or choose another --out."
            )
    if (furthest := max((checkpoint.step for checkpoint in saved), default=0)) > inputs.total_steps:
        raise UserError(f"A run is at step {furthest}. Give --steps {furthest} or more.")
    return Goal(
        label=label,
        folder=folder,
        steps=inputs.total_steps,
        samples=config.eval_samples,
        scored_on=test.fingerprint,
    )


def _lasting(config: Config) -> Settings:
    return flatten(config.model_dump(mode="json", exclude=MAY_CHANGE))
