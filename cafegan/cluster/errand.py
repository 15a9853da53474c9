"""A command other than training, as a job. It has nothing to save, so an interruption restarts it.

`python -m cafegan.cluster.errand FOLDER [FLAGS] -- COMMAND...` is its batch step.
"""

import json
import os
import signal
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from cafegan.cluster import slurm
from cafegan.cluster.attempt import Attempt
from cafegan.cluster.launcher import Launcher, next_job_folder
from cafegan.cluster.ranks import RankLaunch
from cafegan.cluster.record import JobRecord
from cafegan.config.schema import Config
from cafegan.config.settings import to_yaml
from cafegan.errors import CafeganError, exit_status_of
from cafegan.runs.folder import RunFolder
from cafegan.signals import stop_on_signals
from cafegan.storage import write_text


@dataclass(frozen=True)
class Errand(Launcher):
    """Its folder holds its code, script, log and result."""

    command: Sequence[str]
    config: Config | None = None

    @property
    def record(self) -> JobRecord:
        return JobRecord(RunFolder(self.folder))

    @property
    def result_file(self) -> Path:
        return self.folder / "result.json"

    @property
    def lines(self) -> list[str]:
        name, *flags = self.command
        files = [f"--out={self.result_file}"]
        files += [f"--config={self.folder / 'config.yaml'}"] if self.config else []
        step = ["-m", "cafegan.cluster.errand", *self.request.launch(self.local).flags]
        return self.lines_for([*step, str(self.folder), "--", name, *files, *flags])

    def start(self) -> Self:
        # Another job may have taken its number while it was being checked.
        job = replace(self, folder=next_job_folder(self.folder.parent.parent))
        job.write_folder()
        if job.config:
            write_text(job.folder / "config.yaml", to_yaml(job.config))
        job.launch()
        return job

    def result(self) -> dict[str, Any]:
        self.record.wait()
        if not self.result_file.exists():
            cause = self.record.last_error() or "See its log."
            raise CafeganError(f"The job ended without a result. {cause}")
        return dict(json.loads(self.result_file.read_bytes()))


def _run(words: list[str]) -> None:
    parser, split = ArgumentParser(), words.index("--")
    parser.add_argument("folder", type=Path)
    RankLaunch.add_arguments(parser)
    arguments = parser.parse_args(words[:split])
    with stop_on_signals() as stop:
        attempt = Attempt(words[split + 1 :], RankLaunch.parsed(arguments))
        statuses = attempt.watch(stop, Config.model_fields["hang_seconds"].default)
    job_id = None if arguments.local_ranks else os.environ["SLURM_JOB_ID"]
    # A preemption with a grace time terminates only the ranks, and a job that then ends is lost.
    preempted = not stop and not attempt.hung and 128 + signal.SIGTERM in statuses
    if preempted and job_id and slurm.job_state(job_id) == "RUNNING":
        successor = slurm.run_again(job_id, arguments.folder / "job.sh")
        JobRecord(RunFolder(arguments.folder)).update(slurm_id=successor)
    elif stop:
        raise CafeganError("The job was stopped before its end. If time ran out, raise --time.")
    elif attempt.hung or any(statuses):
        raise CafeganError(attempt.cause(statuses))


if __name__ == "__main__":
    sys.exit(exit_status_of(lambda: _run(sys.argv[1:])))
