"""What all jobs share: a folder with their own copy of the code, and the two ways to start."""

import os
import shutil
import subprocess
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import cafegan
from cafegan.cluster import script, slurm
from cafegan.cluster.record import JobRecord, process_fields
from cafegan.cluster.request import Request, one_line
from cafegan.console import say
from cafegan.errors import CafeganError, UserError, unknown
from cafegan.storage import write_text
from cafegan.threads import SHARING, physical_cores


@dataclass(frozen=True)
class Launcher(ABC):
    request: Request
    local: bool
    folder: Path

    @property
    @abstractmethod
    def record(self) -> JobRecord: ...

    @property
    @abstractmethod
    def lines(self) -> list[str]: ...

    @property
    def script_file(self) -> Path:
        return self.folder / "job.sh"

    @property
    def log(self) -> Path:
        return self.folder / "job.log"

    @property
    def script(self) -> str:
        if self.local:
            return "\n".join(["#!/bin/bash", *self.lines, ""])
        return script.batch_script(self.request, self.lines, self.log)

    def require_slurm(self) -> None:
        if not self.local:
            require_slurm()

    def write_folder(self) -> None:
        """Later edits to the code must not reach a job that waits or requeues."""
        shutil.copytree(Path(cafegan.__file__).parent, self.folder / "code" / "cafegan")
        write_text(self.script_file, self.script)

    def launch(self) -> None:
        if self.local:
            self.start_here()
        else:
            job_id = script.queue(self.request, self.lines, self.log)
            self.record.begin(slurm_id=job_id, log=str(self.log))

    def start_here(self, sharing: int = 1) -> "subprocess.Popen[bytes]":
        """`sharing` counts the jobs, with this one, that divide the machine's cores and memory."""
        threads = max(1, physical_cores() // (sharing * self.request.ranks))
        share = {"OMP_NUM_THREADS": str(threads), SHARING: str(sharing)} if sharing > 1 else {}
        with self.log.open("a") as log:
            process = subprocess.Popen(
                ["bash", str(self.script_file)],
                env=share | dict(os.environ),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.record.begin(**process_fields(process.pid), log=str(self.log))
        return process


def next_job_folder(owner: Path) -> Path:
    try:
        one_line(str(owner))
        if os.pathsep in str(owner):
            raise ValueError(f"Python's path cannot hold '{os.pathsep}'")
    except ValueError as error:
        raise UserError(f"A job cannot use {str(owner)!r}: {error}. Choose another.") from None
    jobs = owner / "jobs"
    number = max((int(p.name) for p in jobs.glob("*") if p.name.isdigit()), default=0) + 1
    return jobs / f"{number:03d}"


def require_slurm() -> None:
    if not slurm.installed():
        raise UserError(
            "There is no sbatch on the path. Submit from a Slurm login node, or add --local "
            "to run the same job on this machine."
        )


def fitted(request: Request, name: str, wants_gpus: bool, dry_run: bool) -> Request:
    """With the partition's sizes, and a name, wherever the user left them open."""
    request = request.filled_in(_partition(request, dry_run), wants_gpus)
    return request.model_copy(update={"job_name": request.job_name or name})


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
