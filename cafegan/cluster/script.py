"""The batch script, written and queued through submitit."""

import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from submitit.core.utils import FailedJobError
from submitit.slurm.slurm import SlurmExecutor

from cafegan.cluster.request import Request
from cafegan.errors import UserError


class _Executor(SlurmExecutor):
    """Queues a command, where submitit's own `submit` would have every rank load a pickle."""

    @classmethod
    def affinity(cls) -> int:
        return 1  # A dry run needs no Slurm.

    def script(self, command: str) -> str:
        return self._make_submission_file_text(command, "")

    def queue(self, command: str) -> str:
        return str(self._submit_command(command).job_id)


def shell_lines(request: Request, command: Sequence[str], code: Path) -> list[str]:
    """Only the `setup` lines are shell. Everything else is quoted, and so stays text."""
    exports = [f"export {name}={shlex.quote(value)}" for name, value in request.env.items()]
    snapshot = f'export PYTHONPATH={shlex.quote(str(code))}"${{PYTHONPATH:+:$PYTHONPATH}}"'
    # With `exec`, the warning before the time limit reaches the supervisor and not a shell.
    return [*request.setup, *exports, snapshot, f"exec {shlex.join(command)}"]


def batch_script(request: Request, lines: list[str], log: Path) -> str:
    return _executor(request, lines, log, log.parent).script(lines[-1])


def queue(request: Request, lines: list[str], log: Path) -> str:
    # submitit would read a `%` in its own folder as a pattern, so it gets a plain one.
    with tempfile.TemporaryDirectory() as scratch:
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
    named = {"nodes", "cpus_per_task", "partition", "account", "qos", "constraint", "time", "mem"}
    executor = _Executor(folder)
    executor.update_parameters(
        **request.model_dump(include=named),
        job_name=request.job_name,
        ntasks_per_node=request.tasks_per_node,
        gpus_per_node=None if "gpu" in options.get("gres", "") else request.gpus_per_node or None,
        wckey=None,
        setup=lines[:-1],
        use_srun=False,
        stderr_to_stdout=True,
        additional_parameters=options,
    )
    return executor
