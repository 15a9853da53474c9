"""Train inside a Slurm job of your own, with `submit`'s restarts and requeues."""

from argparse import Namespace
from pathlib import Path

from cafegan.cli.arguments import Parser, add_settings, at_least, chosen_settings
from cafegan.cluster.ranks import RankLaunch
from cafegan.cluster.request import Request
from cafegan.cluster.supervisor import Supervisor
from cafegan.cluster.sweep.folder import Sweep
from cafegan.runs.settings import settings_for_run
from cafegan.signals import stop_on_signals


def add_arguments(parser: Parser) -> None:
    restarts = Request.model_fields["max_restarts"]
    parser.add_argument(
        "--max-restarts", type=at_least(0), default=restarts.default, help=restarts.description
    )
    RankLaunch.add_arguments(parser)
    parser.add_argument("--log", type=Path, help="Where `submit` sent this job's output.")
    parser.add_argument("--sweep", type=Path, help="Score the run for this sweep's table too.")
    add_settings(parser)


def run(arguments: Namespace) -> None:
    with stop_on_signals() as stop:
        stop.work_to_save = True
        config = settings_for_run(chosen_settings(arguments))
        launch = RankLaunch.parsed(arguments)
        supervise = Supervisor(config, arguments.max_restarts, launch, arguments.log)
        if not arguments.sweep:
            supervise(stop)
            return
        try:
            supervise(stop, lambda trained: Sweep.open(arguments.sweep).scoring(trained))
        finally:
            Sweep.open(arguments.sweep).write_results()
