"""What a job asks of the cluster, from a lab's file and from flags."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    NonNegativeInt,
    PositiveInt,
    StringConstraints,
    ValidationError,
)

from cafegan.cluster import slurm
from cafegan.config.schema import Section
from cafegan.config.settings import flag, read_settings
from cafegan.errors import UserError

DEFAULT_MINUTES = 24 * 60
CPUS_PER_GPU = 8
# Slurm looks at its clocks once a minute, so a warning can come this much early.
SIGNAL_SLACK_SECONDS = 60
# These carry the job's logging, signals and layout, which have settings of their own.
OUR_OPTIONS = {"nodes", "ntasks", "ntasks-per-node", "gpus", "gpus-per-node", "gpus-per-task"}
OUR_OPTIONS |= {"time", "signal", "output", "error", "open-mode", "array", "no-requeue", "wrap"}


def one_line(text: str) -> str:
    if re.search(r"[\x00-\x1f\x7f\\]", text):
        raise ValueError(
            "a batch script cannot hold line breaks, control characters or backslashes"
        )
    return text


Text = Annotated[str, AfterValidator(one_line)]
Minutes = Annotated[int, BeforeValidator(lambda value: slurm.minutes(str(value)))]
Lines = Annotated[list[str], BeforeValidator(lambda v: v.splitlines() if isinstance(v, str) else v)]
OptionName = Annotated[str, StringConstraints(pattern=r"^[a-z][a-z-]*$")]
VariableName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class Request(Section):
    nodes: PositiveInt = 1
    """Nodes to train on."""
    gpus_per_node: NonNegativeInt | None = None
    """GPUs on each node, with one rank for each. The default is all that the partition's have."""
    tasks_per_node: PositiveInt | None = None
    """Ranks on each node. The default is one for each GPU, or one."""
    cpus_per_task: PositiveInt | None = None
    """CPUs for each rank. The default is its share of a node, up to 8."""
    partition: Text | None = None
    """Slurm partition."""
    account: Text | None = None
    """Slurm account."""
    qos: Text | None = None
    """Slurm quality of service."""
    constraint: Text | None = None
    """Node features, as sbatch takes them."""
    time: Minutes | None = None
    """Time limit, after which the job requeues. The default is a day, or the partition's limit."""
    mem: Text | None = None
    """Memory on each node, such as 64G. The default is the partition's."""
    job_name: Text | None = None
    """The job's name. The default is the run's."""
    warning_seconds: PositiveInt = 120
    """How long before the time limit the job saves and requeues."""
    max_restarts: NonNegativeInt = 3
    """Restarts in a row, with no new checkpoint between them, before the job gives up."""
    sbatch: dict[OptionName, Text | None] = {}  # noqa: RUF012
    """Any other sbatch option, as NAME=VALUE or NAME."""
    env: dict[VariableName, str] = {}  # noqa: RUF012
    """Environment variables for every rank, as NAME=VALUE."""
    setup: Lines = []  # noqa: RUF012
    """Shell lines that the job runs first, such as `module load cuda`."""

    @classmethod
    def gather(cls, file: Path | None, flags: Mapping[str, Any]) -> Self:
        """Flags replace the file's values, and add to its options, variables and lines."""
        mappings = ("sbatch", "env")
        values = read_settings(file, list(cls.model_fields), mappings) if file else {}
        lab = cls._checked({name: value for name, value in values.items() if value is not None})
        merged = lab.model_dump() | dict(flags)
        merged |= {name: getattr(lab, name) | flags.get(name, {}) for name in mappings}
        return cls._checked(merged | {"setup": [*lab.setup, *flags.get("setup", [])]})

    @classmethod
    def _checked(cls, values: dict[str, Any]) -> Self:
        options = values.get("sbatch", {})
        if isinstance(options, dict):
            values["sbatch"] = {n.lstrip("-").replace("_", "-"): v for n, v in options.items()}
        try:
            request = cls.model_validate(values)
        except ValidationError as errors:
            error = errors.errors()[0]
            reason = error["msg"].removeprefix("Value error, ")
            name = flag(str(error["loc"][0]))
            raise UserError(f"{name} cannot be {error['input']!r}: {reason}.") from None
        for name in OUR_OPTIONS & request.sbatch.keys():
            raise UserError(f"The sbatch option '{name}' is set by `submit`. Use its own flags.")
        return request

    @property
    def ranks(self) -> int:
        return self.nodes * (self.tasks_per_node or self.gpus_per_node or 1)

    def filled_in(self, partition: slurm.Partition | None, wants_gpus: bool) -> Self:
        """With the partition's GPUs, CPUs and time limit wherever the user left them open."""
        gpus = self.gpus_per_node
        if gpus is None and (named := slurm.count_gpus(self.sbatch.get("gres") or "")):
            gpus = named
        if gpus is None:
            gpus = partition.gpus_per_node if partition and wants_gpus else 0
            gpus = min(gpus, self.tasks_per_node or gpus)
        tasks = self.tasks_per_node or gpus or 1
        if gpus and tasks != gpus:
            raise UserError(
                f"--tasks-per-node {tasks} differs from --gpus-per-node {gpus}, and each rank "
                "needs one GPU. Leave --tasks-per-node out."
            )
        shares = max(tasks, partition.gpus_per_node) if partition else tasks
        cpus = max(1, min(CPUS_PER_GPU, partition.cpus_per_node // shares)) if partition else None
        limit = min(DEFAULT_MINUTES, (partition and partition.most_minutes) or DEFAULT_MINUTES)
        time = limit if self.time is None else self.time
        if time * 60 <= self.warning_seconds + SIGNAL_SLACK_SECONDS:
            raise UserError(
                f"A time limit of {time} min leaves no time to train: the job is told to save "
                f"{self.warning_seconds} s before it, and up to {SIGNAL_SLACK_SECONDS} s early. "
                "Raise --time or lower --warning-seconds."
            )
        filled = {"gpus_per_node": gpus, "tasks_per_node": tasks, "time": time}
        return self.model_copy(update=filled | {"cpus_per_task": self.cpus_per_task or cpus})
