"""Choosing a device, and setting it up for speed or for exactness."""

import gc
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from cafegan.errors import UserError
from cafegan.launchers import ranks_on_this_node
from cafegan.threads import SHARING, usable_cores

SLURM_GPU_VARIABLES = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE")
OTHER_BUILD = "Install a build that suits it, from https://pytorch.org/get-started/locally/"


def pick_device(name: str = "auto") -> torch.device:
    available = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    usable = [kind for kind, present in available.items() if present]
    if name == "auto":
        return torch.device(usable[0])
    if name.partition(":")[0] not in usable:
        cure = why_no_gpu() if name.startswith("cuda") else "Choose another --device."
        raise UserError(
            f"The device '{name}' was asked for, and torch finds only {', '.join(usable)}. {cure}"
        )
    return torch.device(name)


def why_no_gpu() -> str:
    """The cause and its cure, on a machine where torch finds no CUDA GPU."""
    env = os.environ
    if "SLURM_JOB_ID" in env and not any(env.get(name) for name in SLURM_GPU_VARIABLES):
        return (
            f"Slurm gave this job no GPU, in the partition {env.get('SLURM_JOB_PARTITION')}. "
            "Ask for one with --gpus-per-node, in a --partition that has them."
        )
    if env.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU. Unset it."
    if not torch.backends.cuda.is_built():
        return f"This torch ({torch.__version__}) was built without CUDA. {OTHER_BUILD}"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        if "too old" in str(error) or "insufficient" in str(error):
            return (
                f"The NVIDIA driver is too old for this torch, which needs CUDA "
                f"{torch.version.cuda}; `nvidia-smi` shows the driver's. {OTHER_BUILD}"
            )
    return (
        "No NVIDIA driver or GPU answers here. On a cluster, use `cafegan submit`; in a "
        "container, pass the GPUs in (--nv or --gpus all)."
    )


def check_kernels(device: torch.device) -> None:
    """CUDA 13 builds of torch see a V100 or a P100, and have no kernel that runs on it."""
    try:
        (torch.ones(1, device=device) + 1).item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        raise UserError(
            f"This torch ({torch.__version__}) has no kernels for the "
            f"{torch.cuda.get_device_name(device)}. {OTHER_BUILD}"
        ) from None


def gpu_identity(device: torch.device) -> str:
    # The slices of a partitioned GPU have one UUID, and differ in the names that select them.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    part = visible if visible.startswith("MIG") else ""
    return f"{socket.gethostname()} {torch.cuda.get_device_properties(device).uuid} {part}"


def cores_per_rank() -> int:
    cores = max(1, (psutil.cpu_count(logical=False) or 1) // ranks_on_this_node())
    return min(cores, usable_cores())


def memory_bytes(device: torch.device) -> int:
    """The memory that is this rank's to use."""
    jobs = int(os.environ.get(SHARING, "1"))
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory) // jobs
    return _allowed_memory() // (jobs * ranks_on_this_node())


def _allowed_memory() -> int:
    """The node's, or less where Slurm or a container sets a limit."""
    limits, env = [int(psutil.virtual_memory().total)], os.environ
    per_cpu = int(env.get("SLURM_MEM_PER_CPU", 0)) * int(env.get("SLURM_CPUS_ON_NODE", 0))
    limits.append(2**20 * (int(env.get("SLURM_MEM_PER_NODE", 0)) or per_cpu))
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(filter(None, limits))


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize()


def best_seconds(work: Callable[[], object], device: torch.device, repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        synchronize(device)
        started = time.perf_counter()
        work()
        synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times)


@contextmanager
def tensor_float32(allowed: bool) -> Iterator[None]:
    """TF32 speeds up training. Scores and pictures refuse it, so that they match a CPU's."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before


def release_memory() -> None:
    """Give the GPU back what dead tensors and graphs hold."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
