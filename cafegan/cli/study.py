"""Build a blinded forced-choice study for people to take, and tally their answers."""

import json
from argparse import Namespace
from pathlib import Path

from cafegan.cli.arguments import Parser, add_device, at_least
from cafegan.console import say

QUESTION = "Which picture matches the description better?"


def add_arguments(parser: Parser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    build = actions.add_parser("build", help="write the participants' page and your key")
    build.add_argument(
        "contenders",
        nargs="+",
        type=Path,
        metavar="contender",
        help="a model, or a folder of captioned pictures; two or more",
    )
    build.add_argument("--out", type=Path, required=True, help="a new or empty folder")
    source = build.add_mutually_exclusive_group()
    source.add_argument("--prompts", type=Path, metavar="FILE", help="one prompt a line")
    source.add_argument("--data", help="draw the prompts from this dataset's test split")
    build.add_argument("--count", type=at_least(1), help="prompts [100, or all of --prompts]")
    build.add_argument("--trials", type=at_least(1), help="pairs for each participant [--count]")
    build.add_argument("--names", nargs="+", metavar="NAME", help="one for each contender")
    build.add_argument("--question", default=QUESTION, help=f"[{QUESTION}]")
    build.add_argument("--seed", type=at_least(0), default=0, help="of the prompts and the noise")
    add_device(build)

    tally = actions.add_parser("tally", help="give preferences with confidence intervals")
    tally.add_argument("study", type=Path, help="the folder that `build` wrote, or its key")
    tally.add_argument(
        "answers", nargs="*", type=Path, help="answer files or folders [the study's folder]"
    )
    tally.add_argument("--complete-only", action="store_true", help="leave out unfinished files")
    tally.add_argument("--json", action="store_true", help="print one JSON object")
    tally.add_argument(
        "--out",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="the table, as .md, .csv or .tex; may be repeated",
    )


def run(arguments: Namespace) -> None:
    (_build if arguments.action == "build" else _tally)(arguments)


def _build(arguments: Namespace) -> None:
    from cafegan.reports.study.build import PAGE_FILE, build, name_contenders
    from cafegan.reports.study.contenders import open_contender
    from cafegan.reports.study.key import KEY_FILE
    from cafegan.reports.study.prompts import choose_prompts

    out, seed = arguments.out, arguments.seed
    names = name_contenders(arguments.contenders, arguments.names)
    contenders = [open_contender(path, seed, arguments.device) for path in arguments.contenders]
    prompts = choose_prompts(contenders, arguments.prompts, arguments.data, arguments.count, seed)
    options = {"question": arguments.question, "seed": seed, "trials": arguments.trials}
    key = build(contenders, names, prompts, out, **options)
    megabytes = (out / PAGE_FILE).stat().st_size / 1e6
    print(f"Send {out / PAGE_FILE} ({megabytes:.1f} MB, {key.trials} pairs) to each participant.")
    print(f"Keep {out / KEY_FILE} to yourself, and safe: no answer can be read without it.")


def _tally(arguments: Namespace) -> None:
    from cafegan.reports.names import plain
    from cafegan.reports.sheets import write_files
    from cafegan.reports.study.answers import read_returns
    from cafegan.reports.study.key import Key
    from cafegan.reports.study.tally import tally

    key = Key.read(arguments.study)
    returns = read_returns(key, arguments.answers or [arguments.study], arguments.complete_only)
    for file, reason in returns.left_out.items():
        say(plain(f"Left out {file}: {reason}."))
    table = tally(key, returns)
    write_files(arguments.out, table.formats())
    if arguments.json:
        counts = {"participants": len(returns.responses), "left_out": returns.left_out}
        print(json.dumps({"preferences": table.records, **counts, "notes": table.notes}, indent=2))
    else:
        table.show()
