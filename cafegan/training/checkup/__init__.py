"""`doctor`: checks of each node, and then a short real run in a scratch folder."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cafegan.config.schema import Config
from cafegan.signals import stop_on_signals
from cafegan.storage import partial_name
from cafegan.training.checkup.nodes import Finding, check_nodes, finding, merged
from cafegan.training.checkup.rehearsal import Rehearsal
from cafegan.training.machine import join


def check_up(
    config: Config, seconds: float, show: Callable[[dict[str, Any]], None]
) -> dict[str, Any] | None:
    """Every rank calls this. Rank 0 shows each finding as it comes, and gets the whole result."""
    ranks = join(config)
    scratch = ranks.on_main(lambda: _scratch_beside(config.run))
    rehearsal, findings = Rehearsal(config, scratch, ranks, seconds), []
    try:
        for found in _findings(rehearsal):
            findings.append(asdict(found))
            if ranks.is_main:
                show(findings[-1])
    finally:
        if ranks.is_main:
            shutil.rmtree(scratch, ignore_errors=True)
    ranks.leave()
    return {"findings": findings, **rehearsal.figures} if ranks.is_main else None


def _findings(rehearsal: Rehearsal) -> Iterator[Finding]:
    ranks = rehearsal.ranks
    yield from (of_nodes := check_nodes(rehearsal.config, ranks))
    if not all(found.passed for found in of_nodes):
        return
    yield from merged(ranks, [finding("network", rehearsal.reduce)])
    with stop_on_signals() as stop:
        # A rank that fails here must exit, since the others would wait for its gradients.
        trained = rehearsal.train(stop)
    yield from merged(
        ranks, [finding("steps", lambda: trained), finding("checkpoints", rehearsal.check_room)]
    )


def _scratch_beside(run: Path) -> Path:
    """On the run's own filesystem."""
    scratch = partial_name(run)
    scratch.mkdir(parents=True)
    return scratch
