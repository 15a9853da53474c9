"""`evaluate` as a job. `python -m cafegan.cluster.scoring RANKS WORDS...` is its batch step."""

import os
import signal
import sys
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Self

from cafegan.cluster import script, slurm
from cafegan.cluster.attempt import Attempt
from cafegan.cluster.launcher import Launcher, fitted, next_job_folder
from cafegan.cluster.record import JobRecord
from cafegan.cluster.request import Request
from cafegan.config.evaluation import EvaluationRequest
from cafegan.config.schema import Config
from cafegan.config.settings import flag
from cafegan.errors import CafeganError, exit_status_of
from cafegan.runs.folder import RunFolder
from cafegan.signals import stop_on_signals

JOBS = Path("evaluations")


@dataclass(frozen=True)
class ScoringJob(Launcher):
    """Its folder holds its code, script, log and result. An interrupted job starts over."""

    evaluation: EvaluationRequest
    device: str

    @classmethod
    def plan(
        cls,
        evaluation: EvaluationRequest,
        device: str,
        request: Request,
        local: bool,
        dry_run: bool,
    ) -> Self:
        if not local:
            request = fitted(request, "evaluate", device != "cpu", dry_run)
        device = "cuda" if request.gpus_per_node and device == "auto" else device
        return cls(request, local, next_job_folder(JOBS.resolve()), evaluation, device)

    @property
    def record(self) -> JobRecord:
        return JobRecord(RunFolder(self.folder))

    @property
    def result_file(self) -> Path:
        return self.folder / "result.json"

    @property
    def lines(self) -> list[str]:
        ranks = self.request.ranks if self.local else 0
        command = [sys.executable, "-P", "-m", "cafegan.cluster.scoring", str(ranks), "evaluate"]
        command += [
            f"--device={self.device}",
            f"--out={self.result_file}",
            *_words(self.evaluation),
        ]
        return script.shell_lines(self.request, command, self.folder / "code")

    def start(self) -> Self:
        self.require_slurm()

        import torch

        from cafegan.evaluation.job import Job
        from cafegan.ranks import Ranks

        Job(self.evaluation, Ranks(torch.device("cpu")))
        job = replace(self, folder=next_job_folder(JOBS.resolve()))  # Checking takes a while.
        job.write_folder()
        job.launch()
        return job


def _words(request: EvaluationRequest) -> list[str]:
    """The job starts in this working folder, so relative paths keep their meaning."""
    words = ["--metrics", *request.metrics]
    words += [f"--weights={name}={source}" for name, source in request.weights.items()]
    for field in fields(request):
        value = getattr(request, field.name)
        if field.name not in ("model", "metrics", "weights") and value != field.default:
            words.append(f"{flag(field.name)}={value}")
    return [*words, "--", request.model]


def _score(local_ranks: int, work: list[str]) -> None:
    with stop_on_signals() as stop:
        attempt = Attempt(work, local_ranks or None)
        statuses = attempt.watch(stop, Config.model_fields["hang_seconds"].default)
    job_id = None if local_ranks else os.environ["SLURM_JOB_ID"]
    # A preemption with a grace time terminates only the ranks, and a job that then ends is lost.
    preempted = not stop and not attempt.hung and 128 + signal.SIGTERM in statuses
    if preempted and job_id and slurm.job_state(job_id) == "RUNNING":
        slurm.requeue(job_id)
    elif stop:
        raise CafeganError("Scoring was stopped before its end. If time ran out, raise --time.")
    elif attempt.hung or any(statuses):
        raise CafeganError(attempt.cause(statuses))


if __name__ == "__main__":
    sys.exit(exit_status_of(lambda: _score(int(sys.argv[1]), sys.argv[2:])))
