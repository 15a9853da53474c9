"""A fast path is used only once it has given the plain step's gradients sooner, on this machine."""

import copy
from collections.abc import Sequence
from math import gcd, isfinite
from typing import NamedTuple, cast

import torch
from torch import Tensor

from cafegan import graphs
from cafegan.console import say
from cafegan.data.loader import Batch
from cafegan.devices import best_seconds, release_memory
from cafegan.errors import UserError
from cafegan.graphs import describe, is_quicker, milliseconds
from cafegan.ranks import Ranks
from cafegan.training.backends.ddp import DdpLearner
from cafegan.training.fast_paths import Compiled, Graphed, both_gradients
from cafegan.training.step import HALF_PRECISIONS, Step, StepPath

COMPILED, GRAPHED = "compiled kernels", "CUDA graphs"
FLAGS = {COMPILED: "--compile false", GRAPHED: "--cuda-graph false"}
FEWEST_STEPS_TO_COMPILE = 2_000
# A path may differ by some multiple of what rounding does to the plain step, within these bounds.
ROUNDINGS, LEAST_TOLERANCE, MOST_TOLERANCE = 3, 0.02, 0.5

Paths = tuple[str, ...]
Gradients = list[list[Tensor]]
"""D's and G's, for each parameter."""


class Result(NamedTuple):
    seconds: float = 0
    fault: str | None = None


class Trials:
    """Call it before each step, on every rank. It chooses the step's path once."""

    def __init__(self, step: Step, steps_left: int) -> None:
        self.step, self.ranks = step, step.ranks
        self.untried = wanted_paths(step, steps_left)
        self.in_use: Paths = ()
        if step.device.type == "cuda":
            torch.backends.cudnn.benchmark = True

    def __call__(self, batch: Batch) -> None:
        if not self.untried:
            return
        trial = _Trial(self.step, batch)
        if self.ranks.any(not trial.is_finite)[0]:  # fp16's loss scale starts too high.
            return
        wanted, self.untried = self.untried, ()
        flags = " and ".join(FLAGS[name] for name in wanted)
        say(f"Trying {' and '.join(wanted)} against the plain step. To skip this: {flags}")
        seconds: dict[Paths, float] = {(): self._shared(trial.of(())[1]).seconds}
        for paths in dict.fromkeys([*((name,) for name in wanted), wanted]):
            if len(paths) == 1 or all((name,) in seconds for name in paths):
                result = self._reported(paths, trial.of(paths)[1])
                if not result.fault:
                    seconds[paths] = result.seconds
        best: Paths = ()
        for paths, time in seconds.items():
            best = paths if is_quicker(time, than=seconds[best]) else best
        # Two graphs at once would not fit in memory, so the winner is made and proven again.
        if best:
            path, result = trial.of(best)
            if not self._reported(best, result).fault:
                self.in_use = best
                self.step.path = cast(StepPath, path) if GRAPHED in best else Compiled(self.step)
            del path
        times = "; ".join(f"{_named(p)} {milliseconds(time)}" for p, time in seconds.items())
        say(f"Using {_named(self.in_use)}. Gradients took: {times}.")
        release_memory()

    def _reported(self, paths: Paths, own: Result) -> Result:
        result = self._shared(own)
        if result.fault:
            say(f"Not using {_named(paths)}, which {result.fault}")
        return result

    def _shared(self, own: Result) -> Result:
        """A step is as slow as its slowest rank, and one rank's fault rules a path out for all."""
        results = self.ranks.gather(own)
        faults = (result.fault for result in results if result.fault)
        return Result(max(result.seconds for result in results), next(faults, None))


def wanted_paths(step: Step, steps_left: int) -> Paths:
    config = step.config
    pays = step.device.type == "cuda" and steps_left >= FEWEST_STEPS_TO_COMPILE
    compiles = pays if config.compile is None else config.compile
    records = config.cuda_graph and graphs.can_record(step.device)
    if records and _exchanges_within_gradients(step):
        cause = "DeepSpeed has" if config.backend == "deepspeed" else "the batch norms' groups have"
        say(f"There is no CUDA graph, since {cause} ranks wait for one another within a pass.")
        records = False
    return (COMPILED,) * compiles + (GRAPHED,) * records


class _Trial:
    """One batch's plain gradients, to hold others against. It talks to no other rank."""

    def __init__(self, step: Step, batch: Batch) -> None:
        self.step, self.batch = _alone(step), batch
        self.learners = [cast(DdpLearner, learner) for learner in (self.step.d, self.step.g)]
        self.true = self._gradients(self.step, batch)
        self.is_finite = all(isfinite(g.sum()) for network in self.true for g in network)
        self._tolerances: dict[bool, float] = {}

    def of(self, paths: Paths) -> tuple[StepPath | None, Result]:
        release_memory()
        tolerance = self._tolerance(rounds_otherwise=COMPILED in paths)
        try:
            path: StepPath = Compiled(self.step) if COMPILED in paths else self.step
            if GRAPHED in paths:
                weights = [weight for learner in self.learners for weight in learner.parameters]
                path = Graphed(path, self.batch, weights)
            if paths and not (error := self._error(path, self.batch)) <= tolerance:
                return None, Result(
                    fault=f"gave gradients {error:.0%} off, where {tolerance:.0%} is allowed."
                )
            seconds = best_seconds(lambda: both_gradients(path, self.batch), self.step.device)
        except Exception as error:  # A compiler or a recording can fail in any way.
            if not paths:
                raise
            _check_recovery(paths, error)
            return None, Result(fault=f"failed. {describe(error)}")
        return path, Result(seconds)

    def _tolerance(self, rounds_otherwise: bool) -> float:
        """A graph runs the same kernels, and so differs only as two plain steps do. Compiled
        kernels differ as the plain step does when its inputs move by one rounding."""
        if rounds_otherwise not in self._tolerances:
            dtype = HALF_PRECISIONS.get(self.step.config.precision, torch.float32)
            if dtype == torch.float32 and self.step.device.type == "cuda":
                dtype = torch.float16  # TF32 has as many digits.
            gain, batch = 1 + rounds_otherwise * torch.finfo(dtype).eps, self.batch
            nudged = batch._replace(noise=gain * batch.noise, text=gain * batch.text)
            allowed = ROUNDINGS * self._error(self.step, nudged)
            self._tolerances[rounds_otherwise] = min(max(LEAST_TOLERANCE, allowed), MOST_TOLERANCE)
        return self._tolerances[rounds_otherwise]

    def _error(self, path: StepPath, batch: Batch) -> float:
        pairs = zip(self._gradients(path, batch), self.true, strict=True)
        return float(torch.stack([relative_error(*pair) for pair in pairs]).max())

    def _gradients(self, path: StepPath, batch: Batch) -> Gradients:
        """On the CPU, since a GPU's memory is sized for the step alone."""
        for learner in self.learners:
            torch._foreach_zero_(learner.gradients)
        both_gradients(path, batch)
        return [[g.to("cpu", copy=True) for g in learner.gradients] for learner in self.learners]


def relative_error(found: Sequence[Tensor], true: Sequence[Tensor]) -> Tensor:
    """Of the whole gradient or of the typical parameter's, whichever is worse. Adam gives a small
    gradient as large a step as any other."""
    errors = torch.stack([(f - t).norm() for f, t in zip(found, true, strict=True)])
    sizes = torch.stack([gradient.norm() for gradient in true])
    whole = sizes.norm().clamp(min=torch.finfo(sizes.dtype).tiny)
    each = errors / sizes.clamp(min=1e-5 * whole)
    return torch.maximum(errors.norm() / whole, each.square().mean().sqrt())


def _exchanges_within_gradients(step: Step) -> bool:
    return step.config.backend != "ddp" or step.config.groups_span_ranks(step.ranks.count)


def _alone(step: Step) -> Step:
    """The same work on this rank's samples. If it fails halfway, no other rank is left waiting."""
    if not _exchanges_within_gradients(step):
        return step
    config, count = step.config, step.ranks.count
    group = gcd(config.samples_at_once(count), config.norm_group)
    own = {"backend": "ddp", "batch_size": config.batch_size // count, "batch_norm_group": group}
    if config.backend != "ddp":
        return Step(step.networks, config.model_copy(update=own), Ranks(step.device))
    alone = copy.copy(step)  # It keeps the learners, whose loss scales have settled.
    alone.config = config.model_copy(update=own)
    return alone


def _check_recovery(paths: Paths, error: Exception) -> None:
    """A recording that breaks off can leave CUDA unusable for the rest of the process."""
    try:
        release_memory()
    except RuntimeError:
        flags = " and ".join(FLAGS[name] for name in paths)
        raise UserError(
            f"Trying {_named(paths)} broke CUDA. {describe(error)}\nRun again with {flags}."
        ) from None


def _named(paths: Paths) -> str:
    return " in ".join(paths) or "the plain step"
