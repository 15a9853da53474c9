"""`doctor`: checks of each node, and then a short real run in a scratch folder."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from cafegan.config.schema import Config
from cafegan.scratch import scratch_in
from cafegan.signals import stop_on_signals
from cafegan.training.checkup.nodes import Finding, check_nodes, finding, merged
from cafegan.training.checkup.rehearsal import Rehearsal
from cafegan.training.machine import join


def check_up(
    config: Config, seconds: float, show: Callable[[dict[str, Any]], None]
) -> dict[str, Any] | None:
    """Every rank calls this. Rank 0 shows each finding as it comes, and gets the whole result."""
    ranks = join(config)
    with ExitStack() as held:
        # On the run's own filesystem.
        scratch = ranks.on_main(lambda: held.enter_context(scratch_in(config.run.parent)))
        rehearsal, findings = Rehearsal(config, scratch, ranks, seconds), []
        for found in _findings(rehearsal):
            findings.append(asdict(found))
            if ranks.is_main:
                show(findings[-1])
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
