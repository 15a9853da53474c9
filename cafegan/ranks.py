"""The processes that share one job, and the few ways in which they talk."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar, cast

import torch
import torch.distributed as dist
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.utils import check_cuda_p2p_ib_support
from torch import Tensor

from cafegan.devices import check_kernels, cores_per_rank, gpu_identity, pick_device
from cafegan.errors import CafeganError, UserError
from cafegan.launchers import (
    choose_gloo_interface,
    ignore_other_engines,
    ranks_on_this_node,
    threads_are_ours_to_choose,
    world_size,
)

T = TypeVar("T")

PATIENCE = timedelta(days=7)


@dataclass(frozen=True)
class Ranks:
    """This process's place in its job. `Ranks(device)` is a job of one."""

    device: torch.device
    index: int = 0
    count: int = 1
    # Control messages travel between CPUs, so that they never wait for a GPU's queue.
    control: Any = None

    @classmethod
    def join(cls, device_name: str, timeout: timedelta) -> Self:
        """Meet the other processes that the launcher started, if there are any."""
        device = pick_device(device_name)
        launched, here, seen = world_size(), ranks_on_this_node(), torch.cuda.device_count()
        if device.type == "mps" and launched > 1:
            device = torch.device("cpu")
        if device.type == "cuda" and 1 < seen < here:
            raise _too_few_gpus(f"This node has {here} ranks and sees {seen} GPUs")
        ignore_other_engines()
        choose_gloo_interface()
        if not check_cuda_p2p_ib_support():  # Accelerate refuses several RTX 4090s without these.
            os.environ.setdefault("NCCL_P2P_DISABLE", "1")
            os.environ.setdefault("NCCL_IB_DISABLE", "1")
        on_cpu = device.type == "cpu"
        if on_cpu and threads_are_ours_to_choose():
            os.environ["OMP_NUM_THREADS"] = str(cores_per_rank())  # Or Accelerate sets them again.
            torch.set_num_threads(cores_per_rank())
        group = InitProcessGroupKwargs(backend="nccl", timeout=timeout)
        if device.type != "cuda":
            group.backend = "gloo" if launched > 1 else None
        accelerator = Accelerator(
            cpu=on_cpu,
            mixed_precision="no",  # Autocast and the two loss scalers are the step's.
            dynamo_backend="no",
            kwargs_handlers=[group] if launched > 1 else [],
        )
        count = accelerator.num_processes
        if count != launched:
            raise UserError(
                f"The launcher started {launched} processes, but this one joined a group of "
                f"{count}. Start them with torchrun, `accelerate launch` or `cafegan submit`."
            )
        control = dist.new_group(backend="gloo", timeout=timeout) if count > 1 else None
        ranks = cls(accelerator.device, accelerator.process_index, count, control)
        if device.type == "cuda":
            check_kernels(ranks.device)
            ranks._check_gpus_are_distinct()
        return ranks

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

    def vote(self, flags: Callable[[], list[bool]]) -> Callable[[], list[bool]]:
        """`any` without its wait: the flags travel while the caller works, and are read later."""
        if self.count == 1:
            return flags
        totals = torch.tensor(flags(), dtype=torch.int32)
        sending = dist.all_reduce(totals, group=self.control, async_op=True)

        def outcome() -> list[bool]:
            sending.wait()
            return [total > 0 for total in totals.tolist()]

        return outcome

    def gather(self, value: T) -> list[T]:
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=self.control)
        return values

    def first(self, value: T | None) -> T:
        """The value of the lowest rank that has one."""
        return next(value for value in self.gather(value) if value is not None)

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

    def _check_gpus_are_distinct(self) -> None:
        """Slurm may show each rank one GPU. That it is the rank's own can only be seen together."""
        cards = self.gather(gpu_identity(self.device))
        if len(set(cards)) < self.count:
            raise _too_few_gpus(f"{self.count} ranks have {len(set(cards))} GPU(s) between them")


def _too_few_gpus(finding: str) -> UserError:
    return UserError(f"{finding}. Start one rank for each GPU, or give --device cpu.")
