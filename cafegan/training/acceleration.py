"""Running the same step faster on a GPU: compiled blocks, and a CUDA graph around all of it."""

from collections.abc import Callable

import torch

from cafegan.console import say
from cafegan.data.loader import Batch
from cafegan.ranks import Ranks
from cafegan.training.losses import Terms
from cafegan.training.step import Step

STEPS_BEFORE_RECORDING = 3
FEWEST_STEPS_TO_COMPILE = 10_000


def accelerated(step: Step, ranks: Ranks, steps_left: int) -> Callable[[Batch], Terms]:
    if should_compile(step.config.compile, ranks.device, steps_left) and _can_compile(ranks.device):
        say("Compiling the step. The first time takes some minutes; --compile false skips it.")
        forgive_compilers()
        compile_step(step)
    if ranks.device.type != "cuda":
        return step
    torch.backends.cudnn.benchmark = True
    # Ranks exchange messages within a step, and fp16's loss scalers keep state on the CPU.
    records = ranks.count == 1 and step.config.backend == "ddp" and step.config.precision != "fp16"
    return Replay(step) if records else step


def should_compile(asked: bool | None, device: torch.device, steps_left: int) -> bool:
    pays = device.type == "cuda" and steps_left >= FEWEST_STEPS_TO_COMPILE
    return pays if asked is None else asked


def forgive_compilers() -> None:
    """A block that will not compile, in either direction, runs as it is."""
    torch._dynamo.config.suppress_errors = True
    torch._functorch.config.force_non_lazy_backward_lowering = True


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

    def __init__(self, step: Step) -> None:
        self._step = step
        self._calls = 0
        self._stream = torch.cuda.Stream()
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, batch: Batch) -> Terms:
        self._calls += 1
        if self._calls <= STEPS_BEFORE_RECORDING:
            return self._warm_up(batch)
        if self._calls == STEPS_BEFORE_RECORDING + 1:
            self._record(batch)
        if self._graph is None:
            return self._step(batch)
        for recorded, part in zip(self._batch, batch, strict=True):
            recorded.copy_(part)
        self._graph.replay()
        return self._terms

    def _record(self, batch: Batch) -> None:
        """Recording computes nothing, so a failure leaves the weights as they were."""
        graph, self._batch = torch.cuda.CUDAGraph(), Batch(*(part.clone() for part in batch))
        try:
            # The loader's thread pins batches meanwhile.
            recording = torch.cuda.graph(
                graph, None, self._stream, capture_error_mode="thread_local"
            )
            with torch.cuda.stream(self._stream), recording:
                self._terms = self._step(self._batch)
            self._graph = graph
        except RuntimeError as error:
            say(f"The step runs without a CUDA graph: {str(error).splitlines()[0]}")
            for learner in (self._step.g, self._step.d):
                learner.network.zero_grad()

    def _warm_up(self, batch: Batch) -> Terms:
        """A real step, in which kernels are compiled and chosen and Adam makes its state."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            terms = self._step(batch)
        torch.cuda.current_stream().wait_stream(self._stream)
        return terms
