"""Faster ways to compute the same gradients: compiled kernels, and CUDA graphs.

Both leave the updates to the step. So they hold no exchange between ranks and no state of a loss
scaler, and a trial of them changes no weight.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor

from cafegan import graphs
from cafegan.data.loader import Batch
from cafegan.models.recomputing import compiled_by
from cafegan.training.losses import Generated, Terms
from cafegan.training.step import StepPath

COMPILER = "inductor"
MOST_COMPILED_SHAPES = 128


class Compiled:
    """Compiles only the elementwise functions of G's large maps, which move the most bytes."""

    def __init__(self, inner: StepPath) -> None:
        self._inner = inner
        torch._dynamo.config.cache_size_limit = MOST_COMPILED_SHAPES
        self._compile = cache(
            partial(torch.compile, dynamic=False, fullgraph=True, backend=COMPILER)
        )

    def discriminator_gradients(self, batch: Batch) -> tuple[Terms, Generated | None]:
        with compiled_by(self._compile):
            return self._inner.discriminator_gradients(batch)

    def generator_gradients(self, batch: Batch, kept: Generated | None) -> Terms:
        with compiled_by(self._compile):
            return self._inner.generator_gradients(batch, kept)


class Graphed:
    """One graph for D's gradients and one for G's, which continues from the first one's fakes."""

    def __init__(self, inner: StepPath, like: Batch, weights: Sequence[Tensor]) -> None:
        # It is recorded on another batch and other weights, so that a trial shows up a graph
        # that has either built in.
        held = Batch(~like.pixels, -like.text, -like.mismatched_text, -like.noise, 1 - like.coins)
        recorder = graphs.Recorder()
        with _negated(weights):
            recorder.warm_up(lambda: both_gradients(inner, held))
            self._replay_d, (self._d_terms, kept) = recorder.record(
                lambda: inner.discriminator_gradients(held)
            )
            self._replay_g, self._g_terms = recorder.record(
                lambda: inner.generator_gradients(held, kept)
            )
        self._held = held

    def discriminator_gradients(self, batch: Batch) -> tuple[Terms, Generated | None]:
        for recorded, part in zip(self._held, batch, strict=True):
            recorded.copy_(part)
        self._replay_d()
        return self._d_terms, None

    def generator_gradients(self, batch: Batch, kept: Generated | None) -> Terms:
        self._replay_g()
        return self._g_terms


def both_gradients(path: StepPath, batch: Batch) -> None:
    """A step without its updates."""
    path.generator_gradients(batch, path.discriminator_gradients(batch)[1])


@contextmanager
def _negated(weights: Sequence[Tensor]) -> Iterator[None]:
    values = [weight.detach() for weight in weights]
    torch._foreach_neg_(values)
    try:
        yield
    finally:
        torch._foreach_neg_(values)
