"""What all jobs share: a folder with their own copy of the code, and the two ways to start."""

import os
import shlex
import shutil
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cafegan
from cafegan.cluster import script, slurm
from cafegan.cluster.record import JobRecord, process_fields
from cafegan.cluster.request import Request, one_line
from cafegan.errors import UserError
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

    def lines_for(self, arguments: Sequence[str]) -> list[str]:
        """The script's body, for a batch step that runs Python with `arguments`."""
        ranks = self.request.launch(self.local).command(["WORK"], self.request.cpus_per_task)
        # -P keeps a checkout in the working folder from hiding the snapshot.
        *lines, start = script.shell_lines(self.request, ["-P", *arguments], self.folder / "code")
        return [*lines, f"# This starts the ranks with: {shlex.join(ranks[:-1])} ...", start]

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
        self.script_file.touch(mode=0o600)  # A setup line may hold a secret.
        self.script_file.write_text(self.script, "utf-8")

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
