"""Show each run's state, step, speed, time left, restarts and best score."""

import json
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from cafegan.cli.arguments import Parser
from cafegan.cluster.status import status_of


def add_arguments(parser: Parser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="run")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: Namespace) -> None:
    statuses = [status_of(path) for path in arguments.runs]
    if arguments.json:
        print(json.dumps({"runs": [asdict(status) for status in statuses]}, indent=2))
    else:
        print(*statuses, sep="\n")
