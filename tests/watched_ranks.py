"""Run under a launcher: several short runs, each watched or harmed. Rank 0 prints what happened."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import recorded_graphs
import torch.distributed as dist
from helpers import QUICK, words

from benchmarks.pair import as_on_a_gpu
from cafegan.cli.arguments import chosen_settings
from cafegan.cli.main import build_parser
from cafegan.errors import CafeganError
from cafegan.runs.settings import settings_for_run
from cafegan.signals import StopRequest
from cafegan.training import losses
from cafegan.training.machine import join
from cafegan.training.step import Step
from cafegan.training.trainer import train_on

EXCHANGES = "all_reduce", "all_gather_object", "broadcast", "broadcast_object_list", "barrier"


def config_of(name, *flags):
    place = "--run", Path(sys.argv[1]) / name, "--data", sys.argv[2], "--steps", 5
    arguments = words("train", *QUICK, *place, "--batch-norm-group", 2, *flags)
    return settings_for_run(chosen_settings(build_parser().parse_args(arguments)))


def failure(name, *flags):
    try:
        train_on(ranks, config_of(name, *flags), StopRequest())
    except CafeganError as error:
        return str(error)
    return None


def exchanges(name, *flags):
    """Those that the loop waits for, from the start of its third step to that of its fourth."""
    steps, step = [[]], Step.__call__

    def noted(kind, real):
        def exchange(*arguments, **options):
            steps[-1] += [] if options.get("async_op") else [kind]
            return real(*arguments, **options)

        return exchange

    with ExitStack() as held:
        held.enter_context(patch.object(Step, "__call__", lambda *a: steps.append([]) or step(*a)))
        for kind in EXCHANGES:
            held.enter_context(patch.object(dist, kind, noted(kind, getattr(dist, kind))))
        assert failure(name, "--log-every", 100, *flags) is None
    return steps[3]


def without_averaging():
    reduce = dist.all_reduce

    def only_control(values, group=None, **options):
        return group and reduce(values, group=group, **options)

    with patch.object(dist, "all_reduce", only_control):
        return failure("apart")


def with_a_weight_changed_on_one_rank():
    calls, step = [], Step.__call__

    def harmful(self, batch):
        calls.append(None)
        if len(calls) == 3 and ranks.index == 1:
            self.networks.generator.stem.weight.data += 0.01
        return step(self, batch)

    with patch.object(Step, "__call__", harmful):
        return failure("drifted", "--checkpoint-every", 2)


def in_graphs(name, failing_rank=None):
    penalty, seconds = losses.gradient_penalty, iter([2, 1, 1])

    def unrecordable(*arguments):
        return (found := penalty(*arguments)) * (ranks.index != failing_rank or found.item() >= 0)

    with (
        patch("cafegan.graphs.Recorder", recorded_graphs.Recorder),
        patch("cafegan.graphs.can_record", lambda device: True),
        patch("cafegan.training.trials.best_seconds", lambda *_: next(seconds)),
        patch.object(losses, "gradient_penalty", unrecordable),
    ):
        return exchanges(name)


if __name__ == "__main__":
    ranks = join(config_of("any"))
    with as_on_a_gpu():
        found = {
            "plain": exchanges("plain"),
            "spanning": exchanges("spanning", "--batch-norm-group", 4),
            "graphed": in_graphs("graphed"),
            "refused": in_graphs("refused", failing_rank=1),
            "apart": without_averaging(),
            "drifted": with_a_weight_changed_on_one_rank(),
        }
    if ranks.is_main:
        print(json.dumps(found))
    ranks.leave()
