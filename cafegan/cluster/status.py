"""How a run is doing, from its folder and from Slurm."""

import socket
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from cafegan.cluster import slurm
from cafegan.cluster.attempt import MORE_MEMORY
from cafegan.cluster.record import JobRecord
from cafegan.config.metrics import METRICS
from cafegan.console import duration
from cafegan.errors import UserError
from cafegan.reports.entries import Entry
from cafegan.runs.folder import RunFolder
from cafegan.runs.selection import winners

# A run on another host that has not written for this long is taken to be dead.
SECONDS_OF_SILENCE = 1800


@dataclass(frozen=True)
class Status:
    run: str
    state: str
    step: int
    total_steps: int | None
    samples_per_second: float | None
    seconds_left: float | None
    restarts: int
    best_score: float | None
    best_step: int | None
    best_metric: str | None
    best_split: str | None
    slurm_id: str | None
    cause: str | None
    log: str | None

    def __str__(self) -> str:
        facts = [self.state + (f" (job {self.slurm_id})" if self.slurm_id else "")]
        facts.append(f"step {self.step}" + (f"/{self.total_steps}" if self.total_steps else ""))
        if self.samples_per_second:
            facts.append(f"{self.samples_per_second:.1f} samples/s")
        if self.seconds_left is not None:
            facts.append(f"{duration(self.seconds_left)} left")
        facts.append(f"{self.restarts} restart(s)")
        if self.best_score is not None:
            figure = f"{self.best_score:.{METRICS[str(self.best_metric)].decimals}f}"
            where = f"at step {self.best_step} on {self.best_split}"
            facts.append(f"best {self.best_metric} {figure} {where}")
        details = [f"\n  {k}: {v}" for k, v in (("cause", self.cause), ("log", self.log)) if v]
        return f"{self.run}: {', '.join(facts)}{''.join(details)}"


def status_of(path: Path) -> Status:
    run = RunFolder(path)
    if not run.exists():
        raise UserError(f"{path} is not a run. Give the folder that --run named.")
    own, record = run.state(), JobRecord(run)
    live, job = record.live_state(), record.read()
    if job and not live and not own.get("in_job") and own.get("updated", 0) > job["submitted"]:
        job = {}  # The run was trained by hand after its last job.
    state, cause = _job_state(own, record, live) if job else _own_state(own)
    checkpoints = run.checkpoints()
    saved = checkpoints[-1].step if checkpoints else 0
    if state == "finished" and saved < (own.get("total_steps") or 0):
        state, cause = "stopped", "Its last checkpoint is gone. The same command trains it again."
    winner = next(iter(winners(checkpoints)), None)
    return Status(
        run=str(path),
        state=state,
        step=own.get("step", saved) if state == "running" else saved,
        total_steps=own.get("total_steps"),
        samples_per_second=own.get("samples_per_second"),
        seconds_left=own.get("seconds_left") if state == "running" else None,
        restarts=job.get("restarts", 0),
        best_score=winner.value if winner else None,
        best_step=winner.checkpoint.step if winner else None,
        best_metric=winner.metric if winner else None,
        best_split=winner.split if winner else None,
        slurm_id=job.get("slurm_id"),
        cause=cause,
        log=job.get("log"),
    )


def entry_of(path: Path, name: str) -> Entry:
    """For a report. A run that was killed, or that waits in a queue, cannot say so itself."""
    entry = Entry.read(RunFolder(path), name)
    if entry.state == "unreadable":
        return entry
    status = status_of(path)
    return replace(entry, state=status.state, cause=status.cause)


def _job_state(own: dict[str, Any], record: JobRecord, live: str | None) -> tuple[str, str | None]:
    job = record.read()
    if job.get("ended"):
        return job["ended"], job["cause"] if job["ended"] == "failed" else None
    if live:
        if live == "RUNNING" and job.get("scoring"):
            return "scoring", None
        if live == "RUNNING":
            return "running" if own["state"] == "running" else "starting", None
        return "queued" if live == "PENDING" else live.lower(), None
    if "slurm_id" in job and not slurm.installed():
        return _own_state(own)
    verdict = slurm.job_state(job["slurm_id"]) if "slurm_id" in job else None
    if verdict == "CANCELLED":
        return "cancelled", None
    if verdict == "OUT_OF_MEMORY":
        return "failed", f"Slurm ended the job for the memory that it used. {MORE_MEMORY}"
    if "restarts" not in job and (error := record.last_error()):  # No supervisor started.
        return "failed", error
    if verdict is None and own["state"] == "stopped":
        return "stopped", None
    ending = f"Slurm ended the job as {verdict}" if verdict else "The job ended before the run did"
    return "failed", f"{ending}. Submit it again to resume."


def _own_state(own: dict[str, Any]) -> tuple[str, str | None]:
    if own["state"] in ("starting", "running"):
        here = own["host"] == socket.gethostname()
        recent = time.time() - own["updated"] < SECONDS_OF_SILENCE
        if not (psutil.pid_exists(own["pid"]) if here else recent):
            return "failed", "Its process was killed. The same command resumes it."
    return own["state"], own.get("cause")
