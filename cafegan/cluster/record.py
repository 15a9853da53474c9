"""job.json: which job has a run, and how that job is doing."""

import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from cafegan.cluster import slurm
from cafegan.errors import ERROR_PREFIX, UserError
from cafegan.runs.folder import RunFolder
from cafegan.storage import read_manifest, write_manifest

TAIL_BYTES = 2**16


@dataclass(frozen=True)
class JobRecord:
    run: RunFolder

    @property
    def path(self) -> Path:
        return self.run.path / "job.json"

    def read(self) -> dict[str, Any]:
        """Empty for a copied or moved run, since the job was the original's."""
        job = read_manifest(self.path, "job") if self.path.is_file() else {}
        log = Path(job.get("log") or "")
        # Version 1 did not name its run, but `submit` put the log in it.
        in_a_run = log.match("jobs/*/job.log") and log.parent != self.run.path
        home = Path(job.get("run") or (log.parents[2] if in_a_run else self.run.path))
        return job if job and home.exists() and home.samefile(self.run.path) else {}

    def begin(self, **fields: Any) -> None:
        own = {"run": str(self.run.path.resolve()), "submitted": time.time()}
        write_manifest(self.path, "job", fields | own)

    def update(self, **fields: Any) -> None:
        write_manifest(self.path, "job", self.read() | fields)

    def live_state(self) -> str | None:
        """PENDING, RUNNING and so on while the job lives, and otherwise None.

        File locks are unreliable on shared filesystems, and a waiting job holds none.
        """
        job = self.read()
        if job.get("ended"):  # Its id may since have gone to another job.
            return None
        if "slurm_id" in job and slurm.installed():
            state = slurm.job_state(job["slurm_id"])
            return None if state in slurm.ENDED else state
        if "slurm_id" in job or job.get("host") != socket.gethostname():
            return None
        try:
            process = psutil.Process(job["pid"])
            same = abs(process.create_time() - job["born"]) < 2  # Process ids are reused.
            return "RUNNING" if same and process.status() != psutil.STATUS_ZOMBIE else None
        except psutil.Error:
            return None

    def last_error(self) -> str | None:
        """The last message of ours in the job's log."""
        with suppress(KeyError, TypeError, OSError), Path(self.read()["log"]).open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - TAIL_BYTES))
            lines = log.read().decode(errors="replace").splitlines()
            ours = [line for line in lines if line.startswith(ERROR_PREFIX)]
            return ours[-1].removeprefix(ERROR_PREFIX) if ours else None
        return None

    def wait(self) -> None:
        pause = 0.5
        while self.live_state():
            time.sleep(pause)
            pause = min(pause * 1.05, 30)

    def refuse_if_live(self) -> None:
        if state := self.live_state():
            job = self.read()
            stop = f"scancel {job['slurm_id']}" if "slurm_id" in job else f"kill {job['pid']}"
            raise UserError(
                f"A live job ({state.lower()}) holds the run {self.run.path}. "
                f"Stop it with `{stop}`, or choose another --run."
            )


def process_fields(pid: int) -> dict[str, Any]:
    return {"host": socket.gethostname(), "pid": pid, "born": psutil.Process(pid).create_time()}
