"""Submit training, with any of `train`'s flags, as a job that restarts and requeues itself."""

import os
import sys
from argparse import SUPPRESS, Namespace, _ActionsContainer, _SubParsersAction
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cafegan.cli import doctor, evaluate
from cafegan.cli.arguments import Parser, add_settings, chosen_settings
from cafegan.cluster.environment import places_of_the_job
from cafegan.cluster.errand import Errand
from cafegan.cluster.launcher import next_job_folder
from cafegan.cluster.request import MAPPINGS, Request
from cafegan.config.settings import flag
from cafegan.console import say
from cafegan.errors import CafeganError, UserError
from cafegan.runs.settings import settings_for_run

CHECKUPS = Path("checkups")
MINUTES_FOR_A_CHECKUP = 30  # A short job starts sooner.


class _InPlaceOfTraining(_SubParsersAction):  # type: ignore[type-arg]
    def __call__(self, parser: Any, namespace: Namespace, words: Any, *others: Any) -> None:
        # `evaluate`'s defaults would silently replace it.
        for name in chosen_settings(namespace) if words[0] == "evaluate" else ():
            raise UserError(
                f"{flag(name)} stands before `evaluate`. Put it after, or leave it out."
            )
        super().__call__(parser, namespace, words, *others)


def add_arguments(parser: Parser) -> None:
    add_job(parser)
    add_settings(parser)
    others = parser.add_subparsers(
        metavar="[evaluate ... | doctor ...]",
        title="in place of training",
        action=_InPlaceOfTraining,
    )
    scoring = others.add_parser("evaluate", help="submit `evaluate`, with any of its flags")
    evaluate.add_request(scoring)
    checkup = others.add_parser("doctor", help="submit `doctor`, to try this job for a few minutes")
    add_settings(checkup, argument_default=SUPPRESS)
    doctor.add_seconds(checkup)
    for other, command in ((scoring, _submit_scoring), (checkup, _submit_checkup)):
        add_job(other, argument_default=SUPPRESS)  # They may stand on either side of the word.
        other.set_defaults(command=command)


def add_job(parser: Parser, **options: Any) -> None:
    group = parser.add_argument_group("job", **options)
    group.add_argument("--local", action="store_true", help="Run the job here, without Slurm.")
    group.add_argument("--dry-run", action="store_true", help="Print the script, and do no more.")
    group.add_argument("--wait", action="store_true", help="Return when the job has ended.")
    add_cluster_file(group)
    for name, field in Request.model_fields.items():
        action = "append" if name in (*MAPPINGS, "setup") else "store"
        group.add_argument(
            flag(name), action=action, default=SUPPRESS, metavar="X", help=field.description
        )


def add_cluster_file(group: _ActionsContainer) -> None:
    group.add_argument(
        "--cluster",
        type=Path,
        default=group.argument_default or os.environ.get("CAFEGAN_CLUSTER"),
        metavar="FILE",
        help="A YAML file of the job's settings. The default is $CAFEGAN_CLUSTER.",
    )


def job_flags(arguments: Namespace) -> dict[str, Any]:
    flags: dict[str, Any] = {k: v for k, v in vars(arguments).items() if k in Request.model_fields}
    for name in flags.keys() & MAPPINGS:
        pairs = [word.partition("=") for word in flags[name]]
        flags[name] = {key: value if equals else None for key, equals, value in pairs}
    return flags


@contextmanager
def requested(arguments: Namespace) -> Iterator[Request]:
    """The job's request. Meanwhile, weights and caches are where the job will look for them."""
    request = Request.gather(arguments.cluster, job_flags(arguments))
    with places_of_the_job(request.env):
        yield request


def run(arguments: Namespace) -> None:
    from cafegan.cluster.status import status_of
    from cafegan.cluster.submit import Submission

    with requested(arguments) as request:
        config = settings_for_run(chosen_settings(arguments))
        submission = Submission.plan(config, request, arguments.local, arguments.dry_run)
        say(submission.sharing)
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
    from cafegan.cluster.scoring import check_scoring, scoring_job

    with requested(arguments) as request:
        wanted = evaluate.request_of(arguments)
        job = scoring_job(wanted, arguments.device, request, arguments.local, arguments.dry_run)
        if result := _outcome(job, lambda: check_scoring(wanted), arguments):
            evaluate.show(result, arguments.json)


def _submit_checkup(arguments: Namespace) -> None:
    from cafegan.cluster.submit import Submission

    with requested(arguments) as request:
        config = settings_for_run(chosen_settings(arguments))
        real = Submission.plan(config, request, arguments.local, arguments.dry_run)
        minutes = min(MINUTES_FOR_A_CHECKUP, real.request.time or MINUTES_FOR_A_CHECKUP)
        short = real.request.model_copy(update={"time": minutes})
        command = ["doctor", f"--seconds={arguments.seconds}"]
        job = Errand(short, real.local, next_job_folder(CHECKUPS.resolve()), command, real.config)
        if result := _outcome(job, real.check, arguments):
            for found in result["findings"]:
                doctor.show(found)
            doctor.conclude(result)


def _outcome(job: Errand, check: Callable[[], object], arguments: Namespace) -> dict[str, Any]:
    """Empty unless the user waits for it."""
    if arguments.dry_run:
        sys.stdout.write(job.script)
        return {}
    job.require_slurm()
    check()
    job = job.start()
    say(f"The job's log is {job.log}, and its result will be {job.result_file}")
    return job.result() if arguments.wait else {}
