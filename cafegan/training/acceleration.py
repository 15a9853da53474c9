"""Running the same step faster on a GPU: compiled blocks, and a CUDA graph around all of it."""

from collections.abc import Callable

import torch

from cafegan.console import say
from cafegan.data.loader import Batch
from cafegan.ranks import Ranks
from cafegan.training.losses import Terms
from cafegan.training.step import Step

STEPS_BEFORE_RECORDING = 3


def accelerated(step: Step, ranks: Ranks) -> Callable[[Batch], Terms]:
    if step.config.compile and _can_compile(ranks.device):
        say("Compiling the step. The first time takes a minute or two.")
        compile_step(step)
    if ranks.device.type != "cuda":
        return step
    torch.backends.cudnn.benchmark = True
    records = ranks.count == 1 and step.config.backend == "ddp"
    return Replay(step) if records else step


def compile_step(step: Step, backend: str = "inductor") -> None:
    """Compile block by block: the ViT's blocks are alike, so one compilation serves them all."""
    torch._dynamo.config.optimize_ddp = False
    torch._dynamo.config.recompile_limit = 64
    generator = step.networks.generator
    for block in (*generator.fusion, *generator.up, *step.networks.vit.blocks):
        block.compile(dynamic=False, backend=backend)
    step.discriminator_loss = torch.compile(step.discriminator_loss, dynamic=False, backend=backend)
    step.generator_loss = torch.compile(step.generator_loss, dynamic=False, backend=backend)


def _can_compile(device: torch.device) -> bool:
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.zeros(8, device=device))
    except Exception as error:  # No compiler, no Triton, or a GPU too old for it.
        say(f"torch.compile does not work here ({type(error).__name__}), so the step runs without.")
        return False
    return True


class Replay:
    """The step is thousands of small kernels. Record their launches once, then replay them."""

    def __init__(self, step: Callable[[Batch], Terms]) -> None:
        self._step = step
        self._calls = 0
        self._stream = torch.cuda.Stream()
        self._graph = torch.cuda.CUDAGraph()

    def __call__(self, batch: Batch) -> Terms:
        self._calls += 1
        if self._calls <= STEPS_BEFORE_RECORDING:
            return self._warm_up(batch)
        if self._calls == STEPS_BEFORE_RECORDING + 1:
            self._batch = Batch(*(part.clone() for part in batch))
            # Other threads may use the GPU meanwhile, to pin batches or to save.
            with torch.cuda.graph(
                self._graph, stream=self._stream, capture_error_mode="thread_local"
            ):
                self._terms = self._step(self._batch)
        for recorded, part in zip(self._batch, batch, strict=True):
            recorded.copy_(part)
        self._graph.replay()
        return self._terms

    def _warm_up(self, batch: Batch) -> Terms:
        """A real step, in which kernels are compiled and chosen and Adam makes its state."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            terms = self._step(batch)
        torch.cuda.current_stream().wait_stream(self._stream)
        return terms
