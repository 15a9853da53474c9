"""Choosing a device, and setting it up for speed or for exactness."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from cafegan.errors import UserError
from cafegan.threads import SHARING, usable_cores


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
        raise UserError(
            f"The device '{name}' was asked for, and torch finds only {', '.join(usable)}. "
            "Check the GPU's driver and torch's build, or choose another --device."
        )
    return torch.device(name)


def ranks_on_this_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def cores_per_rank() -> int:
    cores = max(1, (psutil.cpu_count(logical=False) or 1) // ranks_on_this_node())
    return min(cores, usable_cores())


def memory_bytes(device: torch.device) -> int:
    """The memory that is this rank's to use."""
    jobs = int(os.environ.get(SHARING, "1"))
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory) // jobs
    return int(psutil.virtual_memory().total) // (jobs * ranks_on_this_node())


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
