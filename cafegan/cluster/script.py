"""The batch script, written and queued through submitit."""

import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from submitit.core.utils import FailedJobError
from submitit.slurm.slurm import SlurmExecutor

from cafegan.cluster import environment, slurm
from cafegan.cluster.request import Request
from cafegan.errors import ERROR_PREFIX, UserError


class _Executor(SlurmExecutor):
    """Queues a command, where submitit's own `submit` would have every rank load a pickle."""

    @classmethod
    def affinity(cls) -> int:
        return 1  # A dry run needs no Slurm.

    def script(self, command: str) -> str:
        return self._make_submission_file_text(command, "")

    def queue(self, command: str) -> str:
        return str(self._submit_command(command).job_id)


def shell_lines(request: Request, arguments: Sequence[str], code: Path) -> list[str]:
    """Run Python with `arguments`. Only `setup` is shell: all else is quoted, and so stays text."""
    exports = [environment.export_line(name, value) for name, value in request.env.items()]
    snapshot = f'export PYTHONPATH={shlex.quote(str(code))}"${{PYTHONPATH:+:$PYTHONPATH}}"'
    python = [f"python={shlex.quote(sys.executable)}", *(_activated() if request.setup else [])]
    # With `exec`, the warning before the time limit reaches the supervisor and not a shell.
    start = f'exec "$python" {shlex.join(arguments)}'
    return [*_checked(request.setup), *python, *exports, snapshot, start]


def _checked(setup: Sequence[str]) -> Iterator[str]:
    """Each command, and after it a test. `set -e` would also end conda's and Lmod's own scripts."""
    command: list[str] = []
    for line in setup:
        yield line
        command.append(line)
        parsed = subprocess.run(["bash", "-n", "-c", "\n".join(command)], capture_output=True)
        if not (parsed.returncode or parsed.stderr or line.endswith("\\")):
            failure = f"{ERROR_PREFIX}The setup line `{command[0].strip()}` failed. Mend it."
            yield f"[ $? = 0 ] || {{ echo {shlex.quote(failure)} >&2; exit 2; }}"
            command = []
    if command:
        raise UserError(f"The setup line `{command[0]}` is not whole, valid shell. Mend it.")


def _activated() -> list[str]:
    """The Python that the setup lines put first, if it has our libraries."""
    usual = shlex.quote(shutil.which("python") or "")
    probe = (
        "import importlib.util as u; assert u.find_spec('open_clip') and u.find_spec('submitit')"
    )
    return [
        "activated=$(command -v python)",
        f'if [ "$activated" != {usual} ] && "$activated" -c "{probe}" 2>/dev/null; then',
        "    python=$activated",
        "fi",
    ]


def batch_script(request: Request, lines: list[str], log: Path) -> str:
    return _executor(request, lines, log, log.parent).script(lines[-1])


def queue(request: Request, lines: list[str], log: Path) -> str:
    # submitit would read a `%` in its own folder as a pattern, so it gets a plain one.
    variables = environment.for_sbatch(slurm.options_in(batch_script(request, lines, log)))
    with tempfile.TemporaryDirectory() as scratch, environment.replaced(variables):
        try:
            return _executor(request, lines, log, Path(scratch)).queue(lines[-1])
        except FailedJobError as error:
            reason = " ".join(str(error).replace("sbatch: error:", "").split())
            raise UserError(f"Slurm refused the job: {reason}. Change the request.") from None


def _executor(request: Request, lines: list[str], log: Path, folder: Path) -> _Executor:
    options: dict[str, Any] = {
        "output": str(log).replace("%", "%%"),
        "signal": f"B:USR2@{request.warning_seconds}",
        "requeue": True,
    }
    options |= {name: True if value is None else value for name, value in request.sbatch.items()}
    if request.gpus_per_node and not (
        "gpus-per-task" in options or "gpu" in options.get("gres", "")
    ):
        kind = f"{request.gpu_type}:" if request.gpu_type else ""
        options["gpus-per-node"] = f"{kind}{request.gpus_per_node}"
    named = {"nodes", "cpus_per_task", "partition", "account", "qos", "constraint", "time", "mem"}
    executor = _Executor(folder)
    executor.update_parameters(
        **request.model_dump(include=named),
        job_name=request.job_name,
        ntasks_per_node=request.tasks_per_node,
        wckey=None,
        setup=lines[:-1],
        use_srun=False,
        stderr_to_stdout=True,
        additional_parameters=options,
    )
    return executor
