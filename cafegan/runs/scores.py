"""The scores that a run holds, from its own training and from `evaluate`."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cafegan.runs.checkpoints import best, checkpoint_name
from cafegan.runs.folder import RunFolder
from cafegan.storage import fingerprint, read_manifest, write_manifest


@dataclass(frozen=True)
class Score:
    value: float
    step: int
    protocol: dict[str, Any]
    """How it was made. Only scores with equal protocols can be compared."""
    notes: tuple[str, ...]


def record_evaluation(run: RunFolder, result: Mapping[str, Any]) -> None:
    name = f"{checkpoint_name(result['step'])}-{fingerprint(result['protocols'])[:8]}.json"
    write_manifest(run.evaluation_folder / name, "evaluation", {**result, "written": time.time()})


def final_scores(run: RunFolder) -> dict[str, Score]:
    """Each metric's latest score for the checkpoint that the run stands for: its best or newest."""
    saved = run.checkpoints()
    if not saved:
        return {}
    chosen = winner[0] if (winner := best(saved)) else saved[-1]
    files = run.evaluation_folder.glob(f"{checkpoint_name(chosen.step)}-*.json")
    later = sorted((read_manifest(f, "evaluation") for f in files), key=lambda r: r["written"])
    return {
        name: Score(value, chosen.step, result["protocols"][name], tuple(result["notes"]))
        for result in filter(None, [chosen.scores, *later])
        for name, value in result["metrics"].items()
    }
