"""Questions and orders to Slurm. submitit's own state needs slurmdbd, so these ask directly."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from cafegan.cluster import environment
from cafegan.errors import CafeganError

# COMPLETING counts: such a job may be saving, or on its way back into the queue.
ENDED = {"COMPLETED", "CANCELLED", "PREEMPTED", "TIMEOUT", "DEADLINE"}
ENDED |= {"FAILED", "BOOT_FAIL", "NODE_FAIL", "OUT_OF_MEMORY"}
TRIES = 3
# These carry the job's logging, signals and layout, which have settings of their own.
OUR_OPTIONS = {"nodes", "ntasks", "ntasks-per-node", "gpus", "gpus-per-node", "time", "signal"}
OUR_OPTIONS |= {"output", "error", "open-mode", "array", "no-requeue", "wrap"}


@dataclass(frozen=True)
class Partition:
    name: str
    gpus_per_node: int
    cpus_per_node: int
    megabytes_per_node: int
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


def job_details(job_id: str) -> dict[str, str]:
    return _fields(_ask("scontrol", "show", "job", job_id))


def job_log(job_id: str) -> str | None:
    match = re.search(r"^\s*StdOut=(.+)$", _ask("scontrol", "show", "job", job_id), re.MULTILINE)
    return match[1] if match else None


def run_again(job_id: str, script: Path | None) -> str:
    """Requeue a job or, where that is forbidden, queue its script to follow it. Gives the id."""
    try:
        _ask("scontrol", "requeue", job_id)
        return job_id
    except CafeganError as error:
        if not re.search("disabled|denied|not supported", str(error)):
            raise
    return queue_successor(job_id, script)


def queue_successor(job_id: str, script: Path | None) -> str:
    if script is None:
        raise CafeganError(
            "This cluster does not requeue jobs. Submit the script again to resume, or use "
            "`cafegan submit`, whose jobs queue their own successors."
        )
    with environment.replaced(environment.for_sbatch(options_in(script.read_text()))):
        answer = _ask("sbatch", "--parsable", f"--dependency=afterany:{job_id}", str(script))
    return answer.split()[-1].partition(";")[0]


def options_in(script: str) -> set[str]:
    """The sbatch options that a script of ours decides, by setting them or by leaving them out."""
    options = OUR_OPTIONS | set(re.findall(r"^#SBATCH --([a-z-]+)", script, re.MULTILINE))
    return options | {"gpus-per-task"} | ({"gres"} if "#SBATCH --gpus-per" in script else set())


def partition_names(with_gpus: bool = False) -> list[str]:
    rows = [line.split("|") for line in _ask("sinfo", "--noheader", "--format=%R|%G").splitlines()]
    return list(dict.fromkeys(name for name, gres in rows if count_gpus(gres) or not with_gpus))


def count_gpus(resources: str) -> int:
    """The GPUs in a list of generic resources, such as `gpu:a100:4(S:0-1),nvme:1` or `gpu:a100`."""
    entries = [entry.split(":") for entry in re.sub(r"\(.*?\)", "", resources).split(",")]
    return sum(int(e[-1]) if e[-1].isdigit() else 1 for e in entries if e[0] == "gpu")


def default_megabytes(name: str, cpus: int, gpus: int) -> int | None:
    """What a job that asks for no memory gets on each node. None is all of it."""
    for question in (("partition", name), ("config",)):
        found = _fields(_ask("scontrol", "show", *question).replace("JobDefaults=", ""))
        for unit, count in (("GPU", gpus), ("CPU", cpus), ("Node", 1)):
            if count and (each := found.get(f"DefMemPer{unit}", "")).isdigit():
                return count * int(each) or None
    return None


def partition(name: str | None) -> Partition | None:
    """The named partitions, or the default one. Where nodes differ, the smallest sets the size."""
    choice = [f"--partition={name}"] if name else []
    lines = _ask("sinfo", "--noheader", "--exact", "--format=%P|%G|%c|%l|%m", *choice).splitlines()
    rows = [line.split("|") for line in lines]
    rows = [row for row in rows if name or row[0].endswith("*")]
    if not rows:
        return None
    gpus = [count_gpus(row[1]) for row in rows]
    rows = [row for row, count in zip(rows, gpus, strict=True) if count or not any(gpus)]
    limits = [minutes(row[3]) for row in rows if row[3][0].isdigit()]
    return Partition(
        name=rows[0][0].rstrip("*"),
        gpus_per_node=min(filter(None, gpus), default=0),
        cpus_per_node=min(int(row[2].rstrip("+")) for row in rows),
        megabytes_per_node=min(int(row[4].rstrip("+")) for row in rows),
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


def _fields(answer: str) -> dict[str, str]:
    return dict(re.findall(r"(\w+)(?:=| += )([^\s,]*)", answer))


def _ask(*command: str) -> str:
    for _ in range(TRIES):
        env = environment.for_questions()
        result = subprocess.run(command, capture_output=True, text=True, env=env)
        if result.returncode == 0 or "Invalid job id" in result.stderr:
            return result.stdout
        if "timed out" not in result.stderr:  # A busy controller drops requests.
            break
    reason = result.stderr.strip().rpartition("\n")[2]
    raise CafeganError(f"Slurm does not answer ({reason}). Try later, or submit with --local.")
