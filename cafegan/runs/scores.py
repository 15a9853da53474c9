"""The scores that a run holds. Each belongs to the hash of its weights, and to its protocol."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from cafegan.runs.checkpoints import Checkpoint, checkpoint_name
from cafegan.runs.folder import RunFolder
from cafegan.runs.protocols import identity
from cafegan.runs.selection import Selection, select
from cafegan.storage import fingerprint, read_manifest, write_manifest


@dataclass(frozen=True)
class Score:
    metric: str
    value: float
    step: int
    protocol: dict[str, Any]
    """How it was made. Only scores whose protocols have one identity can be compared."""
    notes: tuple[str, ...]
    weights: str
    """The SHA-256 of the generator's file."""


def record_evaluation(run: RunFolder, result: Mapping[str, Any]) -> None:
    name, key = checkpoint_name(result["step"]), [result["content"], result["protocols"]]
    own = {"model": f"{run.checkpoint_folder.name}/{name}", "written": time.time()}
    path = run.evaluation_folder / f"{name}-{fingerprint(key)[:8]}.json"
    write_manifest(path, "evaluation", {**result, **own})


def all_scores(run: RunFolder) -> list[Score]:
    """From training and from `evaluate`, by step. Weights that were trained anew are left out."""
    saved = [checkpoint for checkpoint in run.checkpoints() if not checkpoint.damage(files=())]
    hashes = {checkpoint.step: checkpoint.weights_hash for checkpoint in saved}
    found = [score for checkpoint in saved for score in _of_training(checkpoint)]
    found += [s for s in _evaluated(run) if hashes.get(s.step, s.weights) == s.weights]
    return sorted(_latest(found), key=lambda score: score.step)


def final_scores(run: RunFolder, selection: Selection | None = None) -> list[Score]:
    """Those of the checkpoint that the run stands for."""
    if not (selection := selection or select(run)):
        return []
    chosen = selection.checkpoint
    # What chose the checkpoint flatters it, so a validation score is not reported.
    own = [] if selection.split == "val" else _of_training(chosen)
    later = (
        s for s in _evaluated(run) if (s.step, s.weights) == (chosen.step, chosen.weights_hash)
    )
    return _latest([*own, *later])


def _of_training(checkpoint: Checkpoint) -> list[Score]:
    result = checkpoint.scores
    return list(_scores_in(result, checkpoint.step, checkpoint.weights_hash)) if result else []


def _evaluated(run: RunFolder) -> Iterator[Score]:
    results = [read_manifest(f, "evaluation") for f in run.evaluation_folder.glob("step-*.json")]
    for result in sorted(results, key=lambda result: result["written"]):
        yield from _scores_in(result, result["step"], result["content"])


def _scores_in(result: Mapping[str, Any], step: int, weights: str) -> Iterator[Score]:
    for name, value in result["metrics"].items():
        yield Score(name, value, step, result["protocols"][name], tuple(result["notes"]), weights)


def _latest(scores: list[Score]) -> list[Score]:
    return list({(s.metric, s.step, s.weights, identity(s.protocol)): s for s in scores}.values())
