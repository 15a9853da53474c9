"""Write one page about runs: curves, pictures through time, and mean and spread over seeds."""

from argparse import Namespace
from pathlib import Path

from cafegan.cli.arguments import Parser
from cafegan.cluster.status import entry_of
from cafegan.console import say


def add_arguments(parser: Parser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="run")
    parser.add_argument(
        "--out",
        type=Path,
        action="append",
        required=True,
        metavar="FILE",
        help="the page, as .html, or its table, as .md, .csv or .tex; may be repeated",
    )
    parser.add_argument("--title", help="the page's heading")


def run(arguments: Namespace) -> None:
    from cafegan.reports.names import short_names
    from cafegan.reports.page import write_report
    from cafegan.reports.rows import group

    paths = list({path.resolve(): path for path in arguments.runs}.values())
    entries = list(map(entry_of, paths, short_names(paths)))
    title = arguments.title or (entries[0].name if len(entries) == 1 else f"{len(entries)} runs")
    write_report(group(entries), title, arguments.out).show()
    say(f"Wrote {', '.join(map(str, arguments.out))}")
