"""One rank of a job: `python -m cafegan.cluster.task {slurm,local} {train CONFIG,COMMAND ...}`."""

import os
import socket
import sys
from pathlib import Path

from cafegan.allocator import collect_garbage_seldom, keep_freed_memory
from cafegan.errors import UserError, exit_status_of
from cafegan.launchers import separate_compile_caches
from cafegan.signals import StopRequest, stop_on_signals


def export_slurm_rank() -> None:
    """Say in torch's variables what Slurm said in its own.

    All of a node's GPUs stay visible, which NCCL needs, and the local rank picks one.
    """
    env = os.environ
    if "SLURM_PROCID" not in env:
        raise UserError(
            "The rank has none of Slurm's variables. Let --wrap's command pass them on."
        )
    count, nodes = int(env["SLURM_NTASKS"]), int(env["SLURM_JOB_NUM_NODES"])
    env.update(
        RANK=env["SLURM_PROCID"],
        WORLD_SIZE=str(count),
        LOCAL_RANK=env["SLURM_LOCALID"],
        LOCAL_WORLD_SIZE=str(-(-count // nodes)),
    )
    # srun starts on rank 0's node. Its address always works, where a node's name may not resolve.
    env.setdefault("MASTER_ADDR", env["SLURM_LAUNCH_NODE_IPADDR"])
    visible = env.get("CUDA_VISIBLE_DEVICES", "").split(",")
    local_rank = int(env["LOCAL_RANK"])
    gpu = f", GPU {visible[local_rank % len(visible)]}" if visible[0] else ""
    node = env.get("SLURMD_NODENAME", socket.gethostname())
    print(f"Rank {env['RANK']} of {count}: process {os.getpid()} on {node}{gpu}\n", end="")


def keep_own_compile_cache(run: Path) -> None:
    """A requeued job finds it again on other nodes."""
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(run / "jobs" / "compile-cache"))
    separate_compile_caches()


def run_rank(words: list[str], stop: StopRequest) -> None:
    local, work = words[0] == "local", words[1:]
    if not local:
        export_slurm_rank()
    if os.environ["WORLD_SIZE"] == "1":  # Accelerate would start a process group of one.
        del os.environ["LOCAL_RANK"]
    if work[0] == "train":
        _train(Path(work[1]), local, stop)
    elif stop.signal:
        sys.exit(128 + stop.signal)
    else:
        # Other work has nothing to save, so the new process leaves signals free to end it.
        os.execv(sys.executable, [sys.executable, "-u", "-P", "-m", "cafegan", *work])


def _train(config_file: Path, local: bool, stop: StopRequest) -> None:
    keep_freed_memory()
    collect_garbage_seldom()

    from cafegan.config.settings import read_settings
    from cafegan.runs.settings import settings_for_run

    config = settings_for_run(read_settings(config_file))
    keep_own_compile_cache(config.run)

    from cafegan.training.trainer import train

    # Under Slurm, job.json holds the run: on a shared disk, a lock can outlive a dead node.
    outcome = train(config, stop, in_job=True, lock=local)
    if os.environ["RANK"] == "0":
        print(f"{'Finished' if outcome.finished else 'Stopped and saved'} at step {outcome.step}.")


if __name__ == "__main__":
    # Before the slow imports: a signal that came first would kill the rank.
    with stop_on_signals(restore=False) as request:
        sys.exit(exit_status_of(lambda: run_rank(sys.argv[1:], request)))
