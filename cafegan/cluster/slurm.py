"""Questions and orders to Slurm. submitit's own state needs slurmdbd, so these ask directly."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass

from cafegan.errors import CafeganError

# COMPLETING counts: such a job may be saving, or on its way back into the queue.
ENDED = {"COMPLETED", "CANCELLED", "PREEMPTED", "TIMEOUT", "DEADLINE"}
ENDED |= {"FAILED", "BOOT_FAIL", "NODE_FAIL", "OUT_OF_MEMORY"}
TRIES = 3


@dataclass(frozen=True)
class Partition:
    gpus_per_node: int
    cpus_per_node: int
    most_minutes: int | None


def installed() -> bool:
    return shutil.which("sbatch") is not None


def own_job_id() -> str | None:
    """One task of an array has the whole array's plain id, so a task goes by ARRAY_INDEX."""
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def job_state(job_id: str) -> str | None:
    """None for a job that Slurm has forgotten."""
    answer = _ask("squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--format=%T")
    return answer.split()[0] if answer.strip() else None


def requeue(job_id: str) -> None:
    _ask("scontrol", "requeue", job_id)


def job_log(job_id: str) -> str | None:
    match = re.search(r"^\s*StdOut=(.+)$", _ask("scontrol", "show", "job", job_id), re.MULTILINE)
    return match[1] if match else None


def partition_names() -> list[str]:
    return _ask("sinfo", "--noheader", "--format=%R").split()


def count_gpus(resources: str) -> int:
    """The GPUs in a list of generic resources, such as `gpu:a100:4(S:0-1),nvme:1`."""
    return sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:,(]+)?:(\d+)", resources)))


def partition(name: str | None) -> Partition | None:
    """The named partitions, or the default one. Where nodes differ, the smallest sets the size."""
    choice = [f"--partition={name}"] if name else []
    lines = _ask("sinfo", "--noheader", "--exact", "--format=%P|%G|%c|%l", *choice).splitlines()
    rows = [line.split("|") for line in lines]
    rows = [row for row in rows if name or row[0].endswith("*")]
    if not rows:
        return None
    gpus = [count_gpus(row[1]) for row in rows]
    rows = [row for row, count in zip(rows, gpus, strict=True) if count or not any(gpus)]
    limits = [minutes(row[3]) for row in rows if row[3][0].isdigit()]
    return Partition(
        gpus_per_node=min(filter(None, gpus), default=0),
        cpus_per_node=min(int(row[2].rstrip("+")) for row in rows),
        most_minutes=min(limits, default=None),
    )


def minutes(text: str) -> int:
    """A time as sbatch spells it: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. Seconds round up."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text.strip())
    if not match:
        raise ValueError("give minutes, HOURS:MINUTES:SECONDS or DAYS-HOURS")
    parts = [int(part) for part in match[2].split(":")]
    if match[1] is None and len(parts) < 3:
        parts.insert(0, 0)
    hours, whole_minutes, seconds = [*parts, 0, 0][:3]
    return (int(match[1] or 0) * 24 + hours) * 60 + whole_minutes + -(-seconds // 60)


def _ask(*command: str) -> str:
    for _ in range(TRIES):
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode == 0 or "Invalid job id" in result.stderr:
            return result.stdout
        if "timed out" not in result.stderr:  # A busy controller drops requests.
            break
    reason = result.stderr.strip().rpartition("\n")[2]
    raise CafeganError(f"Slurm does not answer ({reason}). Try later, or submit with --local.")
