"""Submit training, with any of `train`'s flags, as a job that restarts and requeues itself."""

import json
import os
import sys
from argparse import SUPPRESS, Namespace, _SubParsersAction
from pathlib import Path
from typing import Any

from cafegan.cli import evaluate
from cafegan.cli.arguments import Parser, add_settings, chosen_settings
from cafegan.cluster.request import Request
from cafegan.config.settings import flag
from cafegan.console import say
from cafegan.errors import ERROR_PREFIX, CafeganError, UserError
from cafegan.runs.settings import settings_for_run

PAIRS = ("sbatch", "env")


class _InPlaceOfTraining(_SubParsersAction):  # type: ignore[type-arg]
    def __call__(self, parser: Any, namespace: Namespace, *others: Any, **named: Any) -> None:
        for name in chosen_settings(namespace):  # `evaluate`'s defaults would silently replace it.
            raise UserError(
                f"{flag(name)} stands before `evaluate`. Put it after, or leave it out."
            )
        super().__call__(parser, namespace, *others, **named)


def add_arguments(parser: Parser) -> None:
    add_job(parser)
    add_settings(parser)
    others = parser.add_subparsers(
        metavar="[evaluate ...]", title="in place of training", action=_InPlaceOfTraining
    )
    scoring = others.add_parser("evaluate", help="submit `evaluate`, with any of its flags")
    evaluate.add_request(scoring)
    add_job(scoring, argument_default=SUPPRESS)  # Its flags may stand on either side of the word.
    scoring.set_defaults(command=_submit_scoring)


def add_job(parser: Parser, **options: Any) -> None:
    group = parser.add_argument_group("job", **options)
    group.add_argument("--local", action="store_true", help="Run the job here, without Slurm.")
    group.add_argument("--dry-run", action="store_true", help="Print the script, and do no more.")
    group.add_argument("--wait", action="store_true", help="Return when the job has ended.")
    group.add_argument(
        "--cluster",
        type=Path,
        default=group.argument_default or os.environ.get("CAFEGAN_CLUSTER"),
        metavar="FILE",
        help="A YAML file of the settings in this group. The default is $CAFEGAN_CLUSTER.",
    )
    for name, field in Request.model_fields.items():
        action = "append" if name in (*PAIRS, "setup") else "store"
        group.add_argument(
            flag(name), action=action, default=SUPPRESS, metavar="X", help=field.description
        )


def job_flags(arguments: Namespace) -> dict[str, Any]:
    flags: dict[str, Any] = {k: v for k, v in vars(arguments).items() if k in Request.model_fields}
    for name in flags.keys() & PAIRS:
        pairs = [word.partition("=") for word in flags[name]]
        flags[name] = {key: value if equals else None for key, equals, value in pairs}
    return flags


def run(arguments: Namespace) -> None:
    from cafegan.cluster.status import status_of
    from cafegan.cluster.submit import Submission

    config = settings_for_run(chosen_settings(arguments))
    request = Request.gather(arguments.cluster, job_flags(arguments))
    submission = Submission.plan(config, request, arguments.local, arguments.dry_run)
    if arguments.dry_run:
        sys.stdout.write(submission.script)
        return
    submission.start()
    print(status_of(config.run), flush=True)
    if arguments.wait:
        submission.record.wait()
        status = status_of(config.run)
        print(status)
        if status.state != "finished":
            raise CafeganError(status.cause or f"The job was {status.state}. Submit it to resume.")


def _submit_scoring(arguments: Namespace) -> None:
    from cafegan.cluster.scoring import ScoringJob

    request = Request.gather(arguments.cluster, job_flags(arguments))
    wanted = evaluate.request_of(arguments), arguments.device
    job = ScoringJob.plan(*wanted, request, arguments.local, arguments.dry_run)
    if arguments.dry_run:
        sys.stdout.write(job.script)
        return
    job = job.start()
    say(f"The job's log is {job.log}, and its result will be {job.result_file}")
    if arguments.wait:
        job.record.wait()
        if not job.result_file.exists():
            said = job.log.read_text(errors="replace") if job.log.exists() else ""
            cause = said.rpartition(ERROR_PREFIX)[2] if ERROR_PREFIX in said else "See its log."
            raise CafeganError(f"The job ended without a result. {cause.splitlines()[0]}")
        evaluate.show(json.loads(job.result_file.read_bytes()), arguments.json)
