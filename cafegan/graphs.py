"""CUDA graphs: record a function's thousands of kernel launches once, and replay them as one."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from cafegan.console import say
from cafegan.devices import best_seconds

T = TypeVar("T")

# A fast path must save this share of the time, or the difference may be the clock's noise.
LEAST_SAVING = 0.03
CALLS_BEFORE_RECORDING = 2
MOST_SHAPES = 3  # Each graph keeps its memory.


class Recorder:
    """Its graphs share their memory, so they must be replayed in the order of their recording."""

    def __init__(self) -> None:
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def warm_up(self, work: Callable[[], object]) -> None:
        """Libraries choose kernels and make workspaces for a stream when they first meet it."""
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # One stream cannot use the blocks that another has cached.
        with torch.cuda.stream(self._stream):
            work()
        torch.cuda.synchronize()

    def record(self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """A function that replays the work, and the tensors that each replay fills."""
        graph = torch.cuda.CUDAGraph()
        # The loader's thread pins batches meanwhile.
        recording = torch.cuda.graph(
            graph, self._pool, self._stream, capture_error_mode="thread_local"
        )
        # A failed recording would otherwise leave its stream as the current one.
        with torch.cuda.stream(self._stream), recording:
            result = work()
        return graph.replay, result


def can_record(device: torch.device) -> bool:
    return device.type == "cuda"


def is_quicker(seconds: float, than: float) -> bool:
    return seconds < (1 - LEAST_SAVING) * than


def milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.1f} ms"


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}"


class Replayed:
    """A function of tensors, with no gradients. It is replayed for shapes that keep coming, once
    a trial has shown that the graph gives the same result sooner."""

    def __init__(
        self, name: str, function: Callable[..., Tensor], device: torch.device, allowed: bool = True
    ) -> None:
        self.name, self._function, self._device = name, function, device
        self.records = allowed and can_record(device)
        self._calls: Counter[tuple[torch.Size, ...]] = Counter()
        self._tried: dict[tuple[torch.Size, ...], Callable[..., Tensor]] = {}
        self._lock = threading.Lock()  # A graph has one set of inputs.

    @torch.no_grad()
    def __call__(self, *given: Tensor) -> Tensor:
        inputs, shapes = [x.to(self._device) for x in given], tuple(x.shape for x in given)
        if not self.records:
            return self._function(*inputs)
        with self._lock:
            self._calls[shapes] += 1
            if self._calls[shapes] == CALLS_BEFORE_RECORDING + 1 and len(self._tried) < MOST_SHAPES:
                self._tried[shapes] = self._proven(inputs)
            return self._tried.get(shapes, self._function)(*inputs)

    def _proven(self, inputs: list[Tensor]) -> Callable[..., Tensor]:
        true = self._function(*inputs)
        plain_time = best_seconds(lambda: self._function(*inputs), self._device)
        try:
            replayed = self._recorded(inputs)
            right = torch.allclose(replayed(*inputs), true, rtol=1e-4, atol=1e-4)
            time = best_seconds(lambda: replayed(*inputs), self._device)
        except Exception as error:  # Recording can fail in any library that the function calls.
            say(f"{self.name} runs without a CUDA graph, which failed. {describe(error)}")
            return self._function
        times = f"{milliseconds(time)} against {milliseconds(plain_time)}"
        if right and is_quicker(time, plain_time):
            say(f"{self.name} uses a CUDA graph: {times}.")
            return replayed
        reason = f"was no quicker: {times}" if right else "gave another result"
        say(f"{self.name} runs without a CUDA graph, which {reason}.")
        return self._function

    def _recorded(self, like: list[Tensor]) -> Callable[..., Tensor]:
        # On other values, so that a graph that ignores its inputs fails the trial.
        recorder, held = Recorder(), [torch.zeros_like(x) for x in like]
        recorder.warm_up(lambda: self._function(*held))
        replay, result = recorder.record(lambda: self._function(*held))

        def replayed(*inputs: Tensor) -> Tensor:
            for recorded, x in zip(held, inputs, strict=True):
                recorded.copy_(x)
            replay()
            return result.clone()

        return replayed
