"""Train and score a grid of settings over seeds, here or as one Slurm array, and give its table."""

import sys
from argparse import Namespace
from pathlib import Path

from cafegan.cli.arguments import (
    Parser,
    add_metrics,
    add_settings,
    add_weights,
    at_least,
    chosen_settings,
)
from cafegan.cli.submit import add_job, job_flags, requested
from cafegan.cluster.request import Request
from cafegan.config.resolve import preset_names
from cafegan.console import say
from cafegan.errors import CafeganError


def add_arguments(parser: Parser) -> None:
    parser.epilog = "With no job flag and no cluster file, the runs take turns on this machine."
    parser.add_argument("grid", help=f"a YAML file, or {', '.join(preset_names('sweep'))}")
    parser.add_argument("--out", type=Path, required=True, help="the sweep's folder")
    parser.add_argument(
        "--seeds", type=at_least(1), default=1, help="runs of each row, from --seed upwards [1]"
    )
    add_metrics(parser, help="[the grid's]")
    add_weights(parser)
    parser.add_argument(
        "--at-once",
        type=at_least(1),
        metavar="N",
        help="the most runs that go at one time [on Slurm all, and here 1]",
    )
    add_job(parser)
    add_settings(parser)


def run(arguments: Namespace) -> None:
    with requested(arguments) as request:
        _sweep(arguments, request)


def _sweep(arguments: Namespace, request: Request) -> None:
    from cafegan.cluster.sweep.folder import RESULTS
    from cafegan.cluster.sweep.grid import Grid
    from cafegan.cluster.sweep.launch import Launch
    from cafegan.cluster.sweep.plan import Plan

    grid, out = Grid.read(arguments.grid), arguments.out.expanduser().resolve()
    flags, metrics = job_flags(arguments), arguments.metrics or grid.metrics
    local = arguments.local or not (flags or arguments.cluster)
    chosen, weights = chosen_settings(arguments), dict(arguments.weights)
    plan = Plan.of(grid, chosen, arguments.seeds, metrics, out, weights)
    launch = Launch(plan, request, local, arguments.dry_run)
    total, waiting, live = len(plan.sweep.all_runs()), len(launch.jobs), len(launch.live)
    say(
        f"{len(grid.rows)} row(s) x {arguments.seeds} seed(s): {total - waiting - live} finished, "
        f"{live} live, {waiting} to run {'here' if local else 'on Slurm'}."
    )
    if arguments.dry_run:
        if local:
            sys.stdout.writelines(f"{job.config.run}\n" for _, job in launch.jobs)
        elif launch.jobs:
            sys.stdout.write(launch.array_script(arguments.at_once))
        return

    if local:
        launch.run_here(arguments.at_once or 1)
    else:
        launch.queue(arguments.at_once)
        if arguments.wait:
            launch.wait()
    table, entries = plan.sweep.write_results()
    table.show()
    say(f"{', '.join(RESULTS)} are in {out}, and are renewed as each run ends.")
    unfinished = [entry for entry in entries if entry.state != "finished"]
    if unfinished and (local or arguments.wait):
        failed = [entry for entry in unfinished if entry.cause]
        cause = f" {failed[0].name}: {' '.join(str(failed[0].cause).split())}" if failed else ""
        raise CafeganError(
            f"{len(unfinished)} of {total} runs did not finish.{cause}\n"
            "The same command runs those, and no others."
        )
