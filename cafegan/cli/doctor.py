"""Try a run for a few minutes, on each node: does it work, how fast, and for how many hours?"""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from cafegan.cli.arguments import Parser, add_settings, at_least, chosen_settings
from cafegan.errors import CafeganError
from cafegan.runs.settings import settings_for_run
from cafegan.scratch import write_output
from cafegan.storage import check_new


def add_arguments(parser: Parser) -> None:
    parser.epilog = "It takes `train`'s flags and launchers, and leaves the run itself untouched."
    add_seconds(parser)
    parser.add_argument("--out", type=Path, metavar="FILE", help="write the findings as JSON too")
    add_settings(parser)


def add_seconds(parser: Parser) -> None:
    parser.add_argument("--seconds", type=at_least(0), default=30, help="of timed steps [30]")


def run(arguments: Namespace) -> None:
    config = settings_for_run(chosen_settings(arguments))
    if arguments.out:
        check_new(arguments.out)

    from cafegan.training.checkup import check_up

    if result := check_up(config, arguments.seconds, show):
        if arguments.out:
            write_output(arguments.out, json.dumps(result, indent=2) + "\n")
        conclude(result)


def show(found: dict[str, Any]) -> None:
    mark = "ok" if found["passed"] else "FIX"
    print(f"{mark:4}{found['check']} ({found['where']}): {found['text']}", flush=True)


def conclude(result: dict[str, Any]) -> None:
    if faults := [found for found in result["findings"] if not found["passed"]]:
        first = faults[0]
        raise CafeganError(f"Fix the {first['check']} ({first['where']}): {first['text']}")
    print(
        f"{result['samples_per_second']:,.1f} samples/s, {result['peak_gigabytes']:.1f} GB of "
        f"{result['memory']} memory for each rank. The run's {result['steps_left']:,} steps "
        f"should take {result['hours']:,.1f} hours, without scoring."
    )
