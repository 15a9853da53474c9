"""The job's own process. It starts the ranks, restarts them after a fault, and requeues."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from cafegan.cluster import slurm
from cafegan.cluster.attempt import Attempt
from cafegan.cluster.ranks import RankLaunch
from cafegan.cluster.record import JobRecord, process_fields
from cafegan.config.schema import Config
from cafegan.config.settings import to_yaml
from cafegan.console import say
from cafegan.errors import CafeganError, UserError
from cafegan.runs.folder import RunFolder
from cafegan.signals import StopRequest
from cafegan.storage import write_text

SECONDS_FOR_SUBMIT_TO_LET_GO = 30


class Supervisor:
    def __init__(
        self, config: Config, max_restarts: int, launch: RankLaunch, log: Path | None
    ) -> None:
        self.config, self.max_restarts, self.launch = config, max_restarts, launch
        self.run = RunFolder(config.run)
        self.record = JobRecord(self.run)
        self.slurm_id = None if launch.local_ranks else slurm.own_job_id()
        if not launch.local_ranks and self.slurm_id is None:
            raise UserError("`supervise` runs inside a Slurm job. Use sbatch, or --local-ranks.")
        if self.slurm_id and os.environ.get("SLURM_JOB_GPUS"):
            self.config = config.on_gpus()
        self.script = log and log.with_name("job.sh")
        self._claim(log)

    def __call__(
        self, stop: StopRequest, scoring: Callable[[Config], list[str]] | None = None
    ) -> None:
        """`scoring` gives the command, if any, that the ranks run once the run is trained."""
        config_file = self.run.path / "jobs" / "current.yaml"
        write_text(config_file, to_yaml(self.config))
        while not stop:
            fruitless = self._count_start()
            started, saved = self.run.state().get("updated"), self._saved_step()
            attempt = Attempt(["train", str(config_file)], self.launch)
            statuses = attempt.watch(stop, self.config.hang_seconds)
            state = self.run.state()
            state = state if state.get("updated") != started else {}
            finished = state.get("state") == "finished"
            if finished and scoring and (command := scoring(self.config)):
                self._note(scoring=True)
                attempt = Attempt(command, self.launch)
                statuses = attempt.watch(stop, self.config.hang_seconds)
                finished = not (stop or attempt.hung or any(statuses))
            if finished:
                self._note(ended="finished")
                return
            left = stop or state.get("state") == "stopped" or not self._still_running()
            if left and not attempt.ran_out_of_memory:
                if stop.signal != signal.SIGUSR2:  # Being preempted is no fault of the run's.
                    self._note(fruitless_starts=fruitless - 1)
                break
            cause = state.get("cause") if state.get("final") else attempt.cause(statuses)
            self._note(cause=cause)
            starved = attempt.ran_out_of_memory and self._saved_step() == saved
            if state.get("final") or starved or UserError.exit_status in statuses:
                self._give_up(str(cause))
            say(f"The ranks failed: {cause}")
            if fruitless and self.slurm_id:  # A node may be dead, and Slurm not yet know.
                break
        self._leave()

    def _claim(self, log: Path | None) -> None:
        """Become the run's job, unless `submit` or an earlier life of this job saw to that."""
        identity = {"slurm_id": self.slurm_id} if self.slurm_id else process_fields(os.getpid())
        key = "slurm_id" if self.slurm_id else "pid"
        deadline = time.monotonic() + SECONDS_FOR_SUBMIT_TO_LET_GO
        while log and self.record.read().get(key) != identity[key] and time.monotonic() < deadline:
            time.sleep(0.1)
        if self.record.read().get(key) != identity[key]:
            self.record.refuse_if_live()
            with self.run.hold():
                log_path = log or (slurm.job_log(self.slurm_id) if self.slurm_id else None)
                self.record.begin(**identity, log=log_path and str(log_path))

    def _count_start(self) -> int:
        """How many starts before this one saved nothing. The count must outlive a requeue."""
        job = self.record.read()
        saved = self._saved_step()
        fruitless = job["fruitless_starts"] + 1 if job.get("saved_step") == saved else 0
        if fruitless > self.max_restarts:
            cause = job.get("cause") or "Each start was stopped before it saved. Raise --time."
            self._give_up(f"Gave up after {self.max_restarts} restart(s) without progress. {cause}")
        restarts = job.get("restarts", -1) + 1
        counts = {"saved_step": saved, "fruitless_starts": fruitless, "restarts": restarts}
        counts["scoring"] = False
        self.record.update(**counts, ended=None, cause=job.get("cause") if fruitless else None)
        if restarts:
            say(f"Restart {restarts}, from step {saved}.")
        return int(fruitless)

    def _saved_step(self) -> int:
        return max((checkpoint.step for checkpoint in self.run.checkpoints()), default=0)

    def _still_running(self) -> bool:
        """False once Slurm has cancelled or preempted the job, and so has its own plans for it."""
        if self.slurm_id is None:
            return True
        try:
            return slurm.job_state(self.slurm_id) == "RUNNING"
        except CafeganError:  # A controller that is down has cancelled nothing.
            return True

    def _leave(self) -> None:
        if not self.slurm_id:
            self._note(ended="stopped")
            return
        if self._still_running():
            say("Requeueing the job.")
            successor = slurm.run_again(self.slurm_id, self.script)
        else:
            job = slurm.job_details(self.slurm_id)
            lost = job.get("Requeue") == "0" and job.get("PreemptTime", "None") != "None"
            successor = slurm.queue_successor(self.slurm_id, self.script) if lost else self.slurm_id
        if successor != self.slurm_id:
            say(f"This cluster does not requeue jobs, so job {successor} follows this one.")
            self._note(slurm_id=successor)

    def _give_up(self, cause: str) -> None:
        self._note(ended="failed", cause=cause)
        raise CafeganError(cause)

    def _note(self, **fields: Any) -> None:
        with suppress(OSError):  # The fault may be a full disk.
            self.record.update(**fields)
