"""Running what a sweep still lacks: on this machine, or as one Slurm array."""

import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from filelock import Timeout

from cafegan.cluster import script
from cafegan.cluster.launcher import next_job_folder, require_slurm
from cafegan.cluster.record import JobRecord
from cafegan.cluster.request import Request
from cafegan.cluster.submit import Submission
from cafegan.cluster.sweep.folder import Goal
from cafegan.cluster.sweep.plan import Plan, in_row, manifest_in
from cafegan.cluster.sweep.turns import take_turns
from cafegan.console import say, track
from cafegan.errors import UserError
from cafegan.locks import locked
from cafegan.runs.folder import RunFolder
from cafegan.storage import write_text
from cafegan.training.inputs import Inputs


class Launch:
    """Each run is a job as `submit` makes it, which also scores the run and renews the table."""

    def __init__(self, plan: Plan, request: Request, local: bool, dry_run: bool) -> None:
        self.plan, self.sweep = plan, plan.sweep
        self.folder = next_job_folder(self.sweep.path)
        self.jobs: list[tuple[Goal, Submission]] = []
        self.live: list[JobRecord] = []
        """An earlier command's jobs, which are left to do their work."""
        request = request.model_copy(update={"job_name": request.job_name or self.sweep.path.name})
        for goal, config in plan.unfinished():
            if (record := JobRecord(RunFolder(config.run))).live_state():
                self.live.append(record)
                continue
            with in_row(goal.label):
                job = Submission.plan(config, request, local, dry_run)
            self.jobs.append((goal, replace(job, sweep=self.sweep.path)))
        if any(job.request != self.jobs[0][1].request for _, job in self.jobs):
            raise UserError("The rows need different GPUs from one array. Give --gpus-per-node.")

    def array_script(self, at_once: int | None) -> str:
        return script.batch_script(*self._array(at_once))

    def queue(self, at_once: int | None) -> None:
        require_slurm()
        with self._checked() as inputs, ExitStack() as held:
            if not self.jobs:
                return
            for goal, job in self.jobs:
                held.enter_context(job.prepared(inputs[goal]))
            write_text(self.folder / "job.sh", self.array_script(at_once))
            array = script.queue(*self._array(at_once))
            for index, (_, job) in enumerate(self.jobs):
                job.record.begin(slurm_id=f"{array}_{index}", log=str(job.log))
        say(f"Queued the array {array}. `scancel {array}` saves its runs and stops them.")

    def wait(self) -> None:
        for record in track([*self.live, *(job.record for _, job in self.jobs)], "Runs ended"):
            record.wait()

    def run_here(self, at_once: int) -> None:
        with self._checked() as inputs:
            for goal, job in self.jobs:
                with job.prepared(inputs[goal]):
                    pass  # Every job has its copy of the code before the first one starts.
            for record in self.live:
                say(f"Waiting for the live job of {record.run.path}.")
                record.wait()
            take_turns(self.jobs, at_once)

    @contextmanager
    def _checked(self) -> Iterator[dict[Goal, Inputs]]:
        """Check every row, and only then become the folder's one writer."""
        inputs, folder, manifest = {}, self.sweep.path, self.sweep.manifest
        for goal, job in track(list(dict(self.jobs).items()), "Checking the rows"):
            with in_row(goal.label):
                inputs[goal] = job.check(manifest.metrics, manifest.own_weights)
        busy = UserError(f"Another `sweep` is at work in {folder}. Wait for it, or stop it.")
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as held:
            try:
                held.enter_context(locked(folder / ".lock"))
            except Timeout:
                raise busy from None
            if manifest_in(folder) != self.plan.earlier:
                raise busy
            self.sweep.save()
            yield inputs

    def _array(self, at_once: int | None) -> tuple[Request, list[str], Path]:
        jobs = [job for _, job in self.jobs]
        places = [[shlex.quote(str(path)) for path in (job.script_file, job.log)] for job in jobs]
        lines = [
            'case "$SLURM_ARRAY_TASK_ID" in',
            *(f"{index}) job={file} log={log} ;;" for index, (file, log) in enumerate(places)),
            "esac",
            # Sourced, so that the job's `exec` replaces the shell that Slurm signals.
            'source "$job" >>"$log" 2>&1',
        ]
        request, tasks = jobs[0].request, f"0-{len(jobs) - 1}" + (f"%{at_once}" if at_once else "")
        as_array = request.model_copy(update={"sbatch": request.sbatch | {"array": tasks}})
        return as_array, lines, self.folder / "array.log"
