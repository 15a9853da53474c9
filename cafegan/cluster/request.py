"""What a job asks of the cluster, from a lab's file and from flags."""

import os
import re
import shlex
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

from cafegan.cluster import environment, slurm
from cafegan.cluster.ranks import RankLaunch
from cafegan.config.schema import Section
from cafegan.config.settings import flag, read_settings
from cafegan.errors import UserError

MAPPINGS = ("sbatch", "srun", "env")


def one_line(text: str) -> str:
    if re.search(r"[\x00-\x1f\x7f\\]", text):
        raise ValueError(
            "a batch script cannot hold line breaks, control characters or backslashes"
        )
    return text


Text = Annotated[str, AfterValidator(one_line)]
Minutes = Annotated[int, BeforeValidator(lambda value: slurm.minutes(str(value)))]
Lines = Annotated[list[str], BeforeValidator(lambda v: v.splitlines() if isinstance(v, str) else v)]
Words = Annotated[
    list[Text], BeforeValidator(lambda v: shlex.split(v) if isinstance(v, str) else v)
]
OptionName = Annotated[str, StringConstraints(pattern=r"^[a-z][a-z-]*$")]
VariableName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class Request(Section):
    nodes: PositiveInt = 1
    """Nodes to train on."""
    gpus_per_node: NonNegativeInt | None = None
    """GPUs on each node, as 4 or a100:4, with a rank for each. The default is all of them."""
    gpu_type: Text | None = None
    """Their kind, as Slurm names it."""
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
    """Memory on each node, such as 64G. The default is the site's, and at least 12G a rank."""
    job_name: Text | None = None
    """The job's name. The default is the run's."""
    warning_seconds: PositiveInt = 120
    """How long before the time limit the job saves and requeues."""
    max_restarts: NonNegativeInt = 3
    """Restarts in a row, with no new checkpoint between them, before the job gives up."""
    sbatch: dict[OptionName, Text | None] = {}  # noqa: RUF012
    """Any other sbatch option, as NAME=VALUE or NAME."""
    env: dict[VariableName, str] = {}  # noqa: RUF012
    """Variables for every rank, as NAME=VALUE. In a file, `$OTHER` is filled in."""
    setup: Lines = []  # noqa: RUF012
    """Shell lines that the job runs first, such as `module load cuda`."""
    srun: dict[OptionName, Text | None] = {}  # noqa: RUF012
    """Options for the srun that starts the ranks, as NAME=VALUE or NAME."""
    wrap: Words = []  # noqa: RUF012
    """A command that each rank runs under, such as `apptainer exec --nv image.sif`."""
    python: Text | None = None
    """The ranks' Python, where a container has its own."""

    @classmethod
    def gather(cls, file: Path | None, flags: Mapping[str, Any]) -> Self:
        """Flags replace the file's values, and add to its options, variables and lines."""
        values = read_settings(file, list(cls.model_fields), MAPPINGS) if file else {}
        values = {name: value for name, value in values.items() if value is not None}
        defaults = _typed(environment.sbatch_defaults())
        if (gres := os.environ.get("SBATCH_GRES")) and not any(map(_names_gpus, (values, flags))):
            values["sbatch"] = {"gres": gres} | values.get("sbatch", {})
        lab = cls._checked(defaults | _typed(values))
        merged: dict[str, Any] = lab.model_dump() | {
            "env": {name: environment.with_home(value) for name, value in lab.env.items()},
            "srun": {name: value and _expanded(value) for name, value in lab.srun.items()},
            "wrap": list(map(_expanded, lab.wrap)),
            "python": lab.python and _expanded(lab.python),
        }
        given: dict[str, Any] = dict(flags, setup=[*lab.setup, *flags.get("setup", [])])
        given["env"] = {n: v and environment.literal(v) for n, v in flags.get("env", {}).items()}
        given |= {name: merged[name] | given.get(name, {}) for name in MAPPINGS}
        request = cls._checked(merged | given)
        if not request.setup:  # Those lines may set any variable.
            environment.check_defined(request.env)
        return request

    @classmethod
    def _checked(cls, values: dict[str, Any]) -> Self:
        for program in ("sbatch", "srun"):
            if isinstance(options := values.get(program, {}), dict):
                values[program] = {n.lstrip("-").replace("_", "-"): v for n, v in options.items()}
        try:
            request = cls.model_validate(_typed(values))
        except ValidationError as errors:
            error = errors.errors()[0]
            reason = error["msg"].removeprefix("Value error, ")
            name = flag(str(error["loc"][0]))
            raise UserError(f"{name} cannot be {error['input']!r}: {reason}.") from None
        for name in slurm.OUR_OPTIONS & request.sbatch.keys():
            raise UserError(f"The sbatch option '{name}' is set by `submit`. Use its own flags.")
        if (request.sbatch.get("gpus-per-task", "1") or "").rpartition(":")[2] != "1":
            raise UserError("Each rank uses one GPU, so the sbatch option gpus-per-task must be 1.")
        in_gres = slurm.count_gpus(request.sbatch.get("gres") or "")
        if in_gres and request.gpus_per_node not in (None, in_gres):
            raise UserError(
                f"--gpus-per-node {request.gpus_per_node} differs from the sbatch option gres, "
                f"which asks for {in_gres}. Keep one of the two."
            )
        return request

    @property
    def ranks(self) -> int:
        return self.nodes * (self.tasks_per_node or self.gpus_per_node or 1)

    @property
    def gpus_named(self) -> int | None:
        """The GPUs on each node that the user asked for, in any of Slurm's ways."""
        if self.gpus_per_node is None and "gpus-per-task" in self.sbatch:
            return self.tasks_per_node
        named = slurm.count_gpus(self.sbatch.get("gres") or "") or None
        return named if self.gpus_per_node is None else self.gpus_per_node

    def launch(self, local: bool) -> RankLaunch:
        srun = [f"--{name}" + ("" if v is None else f"={v}") for name, v in self.srun.items()]
        return RankLaunch(self.ranks if local else None, srun, self.wrap, self.python)


def _typed(values: Mapping[str, Any]) -> dict[str, Any]:
    """With `a100:4` as a type and a count."""
    kind, colon, count = str(values.get("gpus_per_node")).rpartition(":")
    return dict(values) | ({"gpu_type": kind, "gpus_per_node": count} if colon else {})


def _names_gpus(values: Mapping[str, Any]) -> bool:
    options = [name.lstrip("-") for name in values.get("sbatch", ())]
    return "gpus_per_node" in values or any(name.startswith(("gres", "gpus")) for name in options)


def _expanded(word: str) -> str:
    return os.path.expandvars(re.sub(r"^~(?=/)", "$HOME", word))
