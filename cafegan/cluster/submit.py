"""From a config and a request to a queued job. All that can fail early fails here."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import cafegan
from cafegan.cluster import script, slurm
from cafegan.cluster.record import JobRecord, process_fields
from cafegan.cluster.request import Request, one_line
from cafegan.config.schema import Config
from cafegan.config.settings import to_yaml
from cafegan.console import say
from cafegan.errors import CafeganError, UserError, unknown
from cafegan.runs.checkpoints import Checkpoint
from cafegan.runs.folder import RunFolder
from cafegan.storage import write_text
from cafegan.training.inputs import (
    Inputs,
    check_batch,
    open_inputs,
    starting_checkpoint,
    starting_model,
)


@dataclass(frozen=True)
class Submission:
    config: Config
    request: Request
    local: bool
    folder: Path
    """Holds the job's own copies of the code and the config, its script and its log."""
    sweep: Path | None = None
    """The sweep for which the job also scores the run."""

    @classmethod
    def plan(cls, config: Config, request: Request, local: bool, dry_run: bool) -> "Submission":
        try:
            one_line(str(config.run))
            if os.pathsep in str(config.run):
                raise ValueError(f"Python's path cannot hold '{os.pathsep}'")
        except ValueError as error:
            raise UserError(f"A job cannot use this --run: {error}. Choose another.") from None
        if not local:
            request = request.filled_in(_partition(request, dry_run), config.device != "cpu")
            request = request.model_copy(update={"job_name": request.job_name or config.run.name})
        if request.gpus_per_node:
            config = config.on_gpus()
        check_batch(config, request.ranks)
        return cls(config, request, local, next_job_folder(config.run))

    @property
    def record(self) -> JobRecord:
        return JobRecord(RunFolder(self.config.run))

    @property
    def script_file(self) -> Path:
        return self.folder / "job.sh"

    @property
    def log(self) -> Path:
        return self.folder / "job.log"

    @property
    def script(self) -> str:
        if self.local:
            return "\n".join(["#!/bin/bash", *self._lines, ""])
        return script.batch_script(self.request, self._lines, self.log)

    @property
    def _lines(self) -> list[str]:
        # -P keeps a checkout in the working folder from hiding the snapshot.
        command = [sys.executable, "-P", "-m", "cafegan", "supervise"]
        command += ["--config", str(self.folder / "config.yaml"), "--log", str(self.log)]
        command += ["--max-restarts", str(self.request.max_restarts)]
        command += ["--local-ranks", str(self.request.ranks)] if self.local else []
        command += ["--sweep", str(self.sweep)] if self.sweep else []
        lines = script.shell_lines(self.request, command, self.folder / "code")
        # A job that is submitted from inside an array inherits that array's variables.
        return lines if self.sweep else ["unset SLURM_ARRAY_TASK_ID", *lines]

    def start(self) -> None:
        if not self.local:
            require_slurm()
        self.record.refuse_if_live()
        with self.prepared(self.check()):
            if self.local:
                self.start_here()
            else:
                job_id = script.queue(self.request, self._lines, self.log)
                self.record.begin(slurm_id=job_id, log=str(self.log))

    @contextmanager
    def prepared(self, inputs: Inputs) -> Iterator[None]:
        """Hold the run, with the job's folder written."""
        run = self.record.run
        with run.hold():
            self.record.refuse_if_live()
            begun = starting_checkpoint(self.config, inputs)
            self._snapshot()
            if not (begun and run.config_file.exists()):
                run.write_config(self.config)
            yield

    def start_here(self) -> "subprocess.Popen[bytes]":
        with self.log.open("a") as log:
            process = subprocess.Popen(
                ["bash", str(self.script_file)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.record.begin(**process_fields(process.pid), log=str(self.log))
        return process

    def check(self, metrics: Sequence[str] = ()) -> Inputs:
        """Compute nodes often have no network, and their time is dear."""
        inputs = open_inputs(self.config, self.request.ranks)

        import torch

        from cafegan.evaluation.judges import Judges
        from cafegan.training.origin import Origin
        from cafegan.training.setup import Setup

        config, cpu = self.config, torch.device("cpu")
        parent = Checkpoint(config.start_from) if config.start_from else None
        begun = self.record.run.newest_intact_checkpoint() or parent
        Setup.load(config, inputs, Origin.read(begun, starting_model(config, begun)), cpu)
        judges = Judges(cpu)
        for metric in metrics:
            judges.of(metric)
        return inputs

    def _snapshot(self) -> None:
        """Later edits to the code or the config must not reach a job that waits or requeues."""
        shutil.copytree(Path(cafegan.__file__).parent, self.folder / "code" / "cafegan")
        write_text(self.folder / "config.yaml", to_yaml(self.config))
        write_text(self.script_file, self.script)


def next_job_folder(owner: Path) -> Path:
    jobs = owner / "jobs"
    number = max((int(p.name) for p in jobs.glob("*") if p.name.isdigit()), default=0) + 1
    return jobs / f"{number:03d}"


def require_slurm() -> None:
    if not slurm.installed():
        raise UserError(
            "There is no sbatch on the path. Submit from a Slurm login node, or add --local "
            "to run the same job on this machine."
        )


def _partition(request: Request, dry_run: bool) -> slurm.Partition | None:
    if not slurm.installed():
        return None
    try:
        partition = slurm.partition(request.partition)
    except CafeganError:
        if not dry_run:
            raise
        say("Slurm does not answer, so this script lacks the partition's GPUs and limits.")
        return None
    if request.partition and not partition:
        raise unknown("partition", request.partition, slurm.partition_names())
    return partition
