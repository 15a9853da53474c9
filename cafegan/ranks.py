"""The processes that share one job, and the few ways in which they talk."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar, cast

import psutil
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.utils import check_cuda_p2p_ib_support
from torch import Tensor

from cafegan.devices import cores_per_rank, pick_device, ranks_on_this_node
from cafegan.errors import CafeganError, UserError

T = TypeVar("T")

PATIENCE = timedelta(days=7)


@dataclass(frozen=True)
class Ranks:
    """This process's place in its job. `Ranks(device)` is a job of one."""

    device: torch.device
    index: int = 0
    count: int = 1
    accelerator: Accelerator | None = None
    # Control messages travel between CPUs, so that they never wait for a GPU's queue.
    control: Any = None

    @classmethod
    def join(cls, device_name: str, timeout: timedelta) -> Self:
        """Meet the other processes that the launcher started, if there are any."""
        device = pick_device(device_name)
        launched = int(os.environ.get("WORLD_SIZE", "1"))
        if device.type == "mps" and launched > 1:
            device = torch.device("cpu")
        if device.type == "cuda" and ranks_on_this_node() > torch.cuda.device_count():
            raise UserError(
                f"This node has {ranks_on_this_node()} ranks and sees {torch.cuda.device_count()} "
                "GPU(s). Start one rank for each GPU, or give --device cpu."
            )
        if not check_cuda_p2p_ib_support():  # Accelerate refuses several RTX 4090s without these.
            os.environ.setdefault("NCCL_P2P_DISABLE", "1")
            os.environ.setdefault("NCCL_IB_DISABLE", "1")
        on_cpu = device.type == "cpu"
        if on_cpu and _threads_are_ours_to_choose(launched):
            os.environ["OMP_NUM_THREADS"] = str(cores_per_rank())  # Or Accelerate sets them again.
            torch.set_num_threads(cores_per_rank())
        group = InitProcessGroupKwargs(backend="nccl", timeout=timeout)
        if device.type != "cuda":
            group.backend = "gloo" if launched > 1 else None
        # DDP regroups gradients after its first step, which changes the order of their sums, so
        # a resumed run would round differently. Searching for unused parameters turns that off.
        ddp = DistributedDataParallelKwargs(
            broadcast_buffers=False, gradient_as_bucket_view=True, find_unused_parameters=on_cpu
        )
        accelerator = Accelerator(
            cpu=on_cpu,
            mixed_precision="no",  # Autocast and the two loss scalers are the step's.
            dynamo_backend="no",
            kwargs_handlers=[group, ddp] if launched > 1 else [],
        )
        count = accelerator.num_processes
        if count != launched:
            raise UserError(
                f"The launcher started {launched} processes, but this one joined a group of "
                f"{count}. Start them with torchrun, `accelerate launch` or `cafegan submit`."
            )
        control = dist.new_group(backend="gloo", timeout=timeout) if count > 1 else None
        return cls(accelerator.device, accelerator.process_index, count, accelerator, control)

    def leave(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()

    @property
    def is_main(self) -> bool:
        return self.index == 0

    def sum(self, values: Tensor) -> Tensor:
        """The sum over ranks, on the CPU."""
        total = values.to("cpu", copy=True)
        if self.count > 1:
            dist.all_reduce(total, group=self.control)
        return total

    def any(self, *flags: bool) -> list[bool]:
        """Which of the flags are raised on some rank. Also a barrier."""
        return [total > 0 for total in self.sum(torch.tensor(flags, dtype=torch.int32)).tolist()]

    def first(self, value: T | None) -> T:
        """The value of the lowest rank that has one."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=self.control)
        return next(value for value in values if value is not None)

    def on_main(self, work: Callable[[], T], slow: bool = False) -> T:
        """Run `work` on rank 0 alone, and give every rank its result or its error.

        `slow` work may take longer than a hang is allowed to.
        """
        if self.count == 1:
            return work()
        group: Any = dist.new_group(backend="gloo", timeout=PATIENCE) if slow else self.control
        outcome: list[Any] = [None, None]
        if self.is_main:
            try:
                outcome[0] = work()
            except (CafeganError, OSError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, group=group)
        if outcome[1] is not None:
            raise outcome[1]
        return cast(T, outcome[0])


def _threads_are_ours_to_choose(launched: int) -> bool:
    """`accelerate launch` allows one thread unless told otherwise, which idles the other cores."""
    if "OMP_NUM_THREADS" not in os.environ:
        return launched > 1
    if "ACCELERATE_MIXED_PRECISION" not in os.environ:
        return False
    with suppress(psutil.Error):
        launcher = psutil.Process(os.getppid())
        told = "threads_per_process" in " ".join(launcher.cmdline()).replace("-", "_")
        return not told and "OMP_NUM_THREADS" not in launcher.environ()
    return False


def pool_over_ranks(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Batch statistics of all ranks' equal shares, with gradients that flow back to each."""
    precise = mean.double()
    moments = torch.stack([precise, variance + precise.square()])
    first, second = _SumOverRanks.apply(moments) / dist.get_world_size()
    return first.to(mean.dtype), (second - first.square()).to(mean.dtype)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return _all_reduced(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _all_reduced(gradient)


def _all_reduced(values: Tensor) -> Tensor:
    total = values.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total
