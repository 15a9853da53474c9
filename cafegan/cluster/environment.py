"""Which variables reach a job, and which must stay behind."""

import os
import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from string import Template

from cafegan import secrets
from cafegan.errors import UserError

# sbatch reads these, and lets them win over a script. Here they are only defaults.
SBATCH_DEFAULTS = {
    "SBATCH_PARTITION": "partition",
    "SBATCH_ACCOUNT": "account",
    "SBATCH_QOS": "qos",
    "SBATCH_CONSTRAINT": "constraint",
    "SBATCH_TIMELIMIT": "time",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_GPUS_PER_NODE": "gpus_per_node",
    "SBATCH_JOB_NAME": "job_name",
}
OF_A_RANK = re.compile(r"MASTER_(ADDR|PORT)|(LOCAL_)?(RANK|WORLD_SIZE)")
OF_AN_ALLOCATION = re.compile(
    r"(SLURMD?|SRUN|PMIX?)_.*|(CUDA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
)
OF_THE_SITE = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT"}
# Where weights, caches and credentials are. `submit` must look where the job will.
PLACES = re.compile(
    r"HF_(HOME|HUB_CACHE|ENDPOINT|TOKEN)|CAFEGAN_CACHE|(TORCH|XDG_CACHE)_HOME|AWS_.*"
)
SECRET_NAME = re.compile(r"(?i)TOKEN(?!IZER)|SECRET|PASS|PWD|KEY|CRED|AUTH|COOKIE|JWT|PAT$")
# A URL with a password or a query, or a long word that is no absolute path.
SECRET_VALUE = re.compile(r"://[^/]*@|://.*\?|^hf_|^(?!/)\S{12,}\Z")


def sbatch_defaults() -> dict[str, str]:
    return {own: os.environ[name] for name, own in SBATCH_DEFAULTS.items() if os.environ.get(name)}


def for_sbatch(options: Collection[str]) -> dict[str, str]:
    """Without what would overrule the script's `options`, or describes a job that we are in."""
    overruling = {f"SBATCH_{option.upper().replace('-', '_')}" for option in options}
    overruling |= {*SBATCH_DEFAULTS, "SBATCH_ARRAY_INX", "SBATCH_WAIT"}
    if "mem" in options:
        overruling |= {"SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU"}
    job = os.environ.get("SLURM_JOB_ID")

    def stays_behind(name: str, value: str) -> bool:
        if job and name not in OF_THE_SITE and OF_AN_ALLOCATION.fullmatch(name):
            return True
        scratch_of_the_job = job is not None and name == "TMPDIR" and job in value
        return scratch_of_the_job or name in overruling or bool(OF_A_RANK.fullmatch(name))

    return {name: value for name, value in os.environ.items() if not stays_behind(name, value)}


def for_srun() -> dict[str, str]:
    """A script that was submitted from inside a job inherits that job's layout."""
    stale = [name for name in os.environ if name.startswith("SLURM_CPU_BIND")]
    memory = [name for name in os.environ if name.startswith("SLURM_MEM_PER_")]
    stale += memory if len(memory) > 1 else []
    return {name: value for name, value in os.environ.items() if name not in stale}


def for_questions() -> dict[str, str]:
    """Without the user's filters, which would hide a job or a partition."""
    filters = "SQUEUE_", "SINFO_", "SCONTROL_"
    return {name: value for name, value in os.environ.items() if not name.startswith(filters)}


def literal(text: str) -> str:
    """Text as a template: a value in which `$NAME` stands for a variable, and `$$` for `$`."""
    return text.replace("$", "$$")


def with_home(template: str) -> str:
    return re.sub(r"^~(?=/|$)", "${HOME}", template)


def export_line(name: str, template: str) -> str:
    """The job fills in the variables, since some exist only there. Nothing else is shell."""
    if _is_secret(name, template):
        file = shlex.quote(str(secrets.keep(Template(template).safe_substitute())))
        return f"{name}=$(<{file}) || exit 2; export {name}"
    words, position = [], 0
    for match in Template.pattern.finditer(template):
        used = match["named"] or match["braced"]
        words.append(_quoted(template[position : match.start()] + ("" if used else "$")))
        if used:  # A path may be added to itself while it is still unset.
            words.append(f'"${{{used}{"" if used == name else "?"}}}"')
        position = match.end()
    return f"export {name}={''.join(words)}{_quoted(template[position:])}"


def check_defined(templates: Mapping[str, str]) -> None:
    known = set(os.environ)
    for name, template in templates.items():
        known.add(name)
        for used in Template(template).get_identifiers():
            if used not in known and not used.startswith("SLURM"):
                raise UserError(
                    f"The cluster file's {name} uses ${used}, which is not set. Set it, or write "
                    "$$ for a plain dollar sign."
                )


@contextmanager
def places_of_the_job(templates: Mapping[str, str]) -> Iterator[None]:
    """Those that exist only on a node, such as one under $SLURM_TMPDIR, are left out."""
    known, places = dict(os.environ), {}
    for name, template in templates.items():
        if set(Template(template).get_identifiers()) <= known.keys():
            known[name] = value = Template(template).safe_substitute(known)
            if PLACES.fullmatch(name) and (not value.startswith("/") or _is_within_reach(value)):
                places[name] = value
    with replaced(os.environ | places):
        yield


@contextmanager
def replaced(variables: Mapping[str, str]) -> Iterator[None]:
    def become(wanted: Mapping[str, str]) -> None:
        for name in os.environ.keys() - wanted.keys():
            del os.environ[name]
        os.environ.update(wanted)

    before = dict(os.environ)
    become(variables)
    try:
        yield
    finally:
        become(before)


def _is_secret(name: str, template: str) -> bool:
    spelt_out = bool(template) and not Template(template).get_identifiers()
    return spelt_out and bool(SECRET_NAME.search(name) or SECRET_VALUE.search(template))


def _is_within_reach(path: str) -> bool:
    nearest = next(p for p in (Path(path), *Path(path).parents) if os.access(p, os.F_OK))
    return nearest == Path(path) or os.access(nearest, os.W_OK)


def _quoted(text: str) -> str:
    return shlex.quote(text) if text else ""
