"""Show each run's state, step, speed, time left, restarts and best score."""

import json
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from cafegan.cli.arguments import Parser
from cafegan.cluster.status import status_of
from cafegan.cluster.sweep.folder import MANIFEST, Sweep


def add_arguments(parser: Parser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="run", help="or a sweep")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: Namespace) -> None:
    statuses = [status_of(path) for given in arguments.runs for path in _runs_in(given)]
    if arguments.json:
        print(json.dumps({"runs": [asdict(status) for status in statuses]}, indent=2))
    else:
        print(*statuses, sep="\n")


def _runs_in(path: Path) -> list[Path]:
    if not (path / MANIFEST).is_file():
        return [path]
    return [run.path for run in Sweep.open(path).all_runs() if run.exists()]
