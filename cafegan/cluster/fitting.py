"""Fitting a request to a partition: its GPUs, CPUs, memory and time, where the user left them."""

from typing import Literal

from cafegan.cluster import slurm
from cafegan.cluster.request import Request
from cafegan.console import say
from cafegan.errors import CafeganError, UserError, unknown

DEFAULT_MINUTES = 24 * 60
CPUS_PER_GPU = 8
# The trainer, its loader's workers, and a checkpoint's copy while it is written.
MEGABYTES_PER_RANK = 12 * 1024
# Slurm looks at its clocks once a minute, so a warning can come this much early.
SIGNAL_SLACK_SECONDS = 60

Gpus = Literal["unused", "welcome", "needed"]


def fitted(request: Request, name: str, gpus: Gpus, dry_run: bool) -> Request:
    try:
        partition, answers = _partition(request), slurm.installed()
    except UserError:
        raise
    except CafeganError:
        if not dry_run:
            raise
        partition, answers = None, False
    count = request.gpus_named
    if count is None and gpus == "unused":
        count = 0
    elif count is None and not answers:
        count = request.tasks_per_node or 1
        if dry_run:
            say(f"No Slurm answers here, so this script guesses {count} GPU(s) on each node.")
    elif count is None:
        count = _gpus_of(partition, gpus == "needed")
        count = min(count, request.tasks_per_node or count)
    tasks = request.tasks_per_node or count or 1
    if count and tasks != count:
        raise UserError(
            f"--tasks-per-node {tasks} differs from --gpus-per-node {count}, and each rank "
            "needs one GPU. Leave --tasks-per-node out."
        )
    filled = {"gpus_per_node": count, "tasks_per_node": tasks, "time": _minutes(request, partition)}
    request = request.model_copy(update=filled | {"job_name": request.job_name or name})
    return _with_share_of_a_node(request, partition, tasks) if partition else request


def _partition(request: Request) -> slurm.Partition | None:
    if not slurm.installed():
        return None
    partition = slurm.partition(request.partition)
    if request.partition and not partition:
        raise unknown("partition", request.partition, slurm.partition_names())
    return partition


def _gpus_of(partition: slurm.Partition | None, needed: bool) -> int:
    if partition and (partition.gpus_per_node or not needed):
        return partition.gpus_per_node
    others = slurm.partition_names(with_gpus=True)
    if others and not partition:  # The site picks a partition by what a job asks for.
        return 1
    if not needed:
        return 0
    where = f"The partition {partition.name}" if partition else "This cluster"
    cure = f"Give --partition {' or '.join(others[:4])}."
    if not others:
        cure = "If its nodes have some that Slurm does not list: --device cuda --gpus-per-node 0."
    raise UserError(
        f"{where} has no GPUs, and on CPUs this run would take months. {cure}\n"
        "To train on CPUs all the same, give --device cpu."
    )


def _minutes(request: Request, partition: slurm.Partition | None) -> int:
    limit = min(DEFAULT_MINUTES, (partition and partition.most_minutes) or DEFAULT_MINUTES)
    time = limit if request.time is None else request.time
    if time * 60 <= request.warning_seconds + SIGNAL_SLACK_SECONDS:
        raise UserError(
            f"A time limit of {time} min leaves no time to train: the job is told to save "
            f"{request.warning_seconds} s before it, and up to {SIGNAL_SLACK_SECONDS} s early. "
            "Raise --time or lower --warning-seconds."
        )
    return time


def _with_share_of_a_node(request: Request, partition: slurm.Partition, tasks: int) -> Request:
    shares = max(tasks, partition.gpus_per_node)
    cpus = request.cpus_per_task or max(1, min(CPUS_PER_GPU, partition.cpus_per_node // shares))
    memory = request.mem
    if not memory and not any(option.startswith("mem") for option in request.sbatch):
        given = slurm.default_megabytes(partition.name, cpus * tasks, request.gpus_per_node or 0)
        # A node keeps some of its memory for itself.
        wanted = min(MEGABYTES_PER_RANK * tasks, int(0.9 * partition.megabytes_per_node))
        memory = f"{wanted}M" if given and given < wanted else None
    return request.model_copy(update={"cpus_per_task": cpus, "mem": memory})
