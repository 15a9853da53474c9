"""Which checkpoint a run stands for, and which ones it keeps."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cafegan.config.metrics import METRICS
from cafegan.config.resolve import validate
from cafegan.errors import UserError
from cafegan.runs.checkpoints import Checkpoint, checkpoint_name
from cafegan.runs.folder import RunFolder
from cafegan.runs.protocols import identity, real_side


@dataclass(frozen=True)
class Selection:
    checkpoint: Checkpoint
    split: str | None = None
    """The split on which it scored best. None if it is simply the last."""
    metric: str | None = None
    value: float | None = None


def select(run: RunFolder) -> Selection | None:
    """The best on the split that the run's `--select-on` names, or else the last."""
    if not (saved := run.checkpoints()):
        return None
    config = validate(stored) if (stored := run.settings()) else saved[-1].config
    last, scored = saved[-1], [checkpoint for checkpoint in saved if checkpoint.scores]
    # A winner holds only while the run's later steps are being scored against it.
    if scored and last.step - scored[-1].step <= config.eval_every:
        latest = winners(saved)[: len(winners(scored[-1:]))]
        wanted = config.select_on, config.select_metric
        return next((w for w in latest if (w.split, w.metric) == wanted), Selection(last))
    return Selection(last)


def winners(checkpoints: Sequence[Checkpoint]) -> list[Selection]:
    """The best under each metric and protocol, with the latest protocol's first."""
    rivals = defaultdict(list)
    for checkpoint in reversed(checkpoints):
        result = checkpoint.scores or {"metrics": {}}
        for metric, value in result["metrics"].items():
            protocol = result["protocols"][metric]
            if math.isfinite(value):
                found = Selection(checkpoint, real_side(protocol).get("split"), metric, value)
                cost = value if METRICS[metric].better == "lower" else -value
                rivals[metric, identity(protocol)].append((cost, checkpoint.step, found))
    return [min(scored, key=lambda each: each[:2])[2] for scored in rivals.values()]


def expendable(run: RunFolder, newest: int, train_samples: int) -> list[Checkpoint]:
    """All but the newest, the best, the evaluated, the marked, the milestones and the ends."""
    saved = run.checkpoints()
    kept = {*saved[-newest:], *_landmarks(saved, train_samples)}
    kept.update(winner.checkpoint for winner in winners(saved))
    kept.update(c for c in saved if c.is_kept or _was_evaluated(run, c))
    return [checkpoint for checkpoint in saved if checkpoint not in kept]


def _landmarks(saved: Sequence[Checkpoint], train_samples: int) -> Iterator[Checkpoint]:
    """Each is judged by the length that the run had when it was written, so it stays one.

    A GAN can collapse with finite losses, and then the newest few are all useless.
    """
    for before, checkpoint in zip([0, *(c.step for c in saved)], saved, strict=False):
        try:
            config = checkpoint.config
        except UserError:
            yield checkpoint  # What cannot be judged is not deleted.
            continue
        total, count = config.total_steps(train_samples), config.milestones
        if checkpoint.step >= total or checkpoint.step * count // total > before * count // total:
            yield checkpoint


def _was_evaluated(run: RunFolder, checkpoint: Checkpoint) -> bool:
    return any(run.evaluation_folder.glob(f"{checkpoint_name(checkpoint.step)}-*.json"))
