"""The training step on a CPU, against the textbook baseline."""

from functools import partial

from torch import Tensor

from benchmarks.figures import PRODUCT, Figure, Figures, Work, against_the_textbook
from benchmarks.pair import Pair, configure, relative_errors

# Rounding flips a few of the ResNet's ReLUs, and orthogonalising magnifies what that changes.
LARGEST_GRADIENT_ERROR, LARGEST_WITH_A_RESNET = 1e-2, 0.2


def time_step(name: str, recipe: str, size: str, batch_size: int, rounds: int) -> Figures:
    resnet = configure(recipe, size, batch_size).model.discriminator.reads == "resnet"
    compare = partial(_compare, LARGEST_WITH_A_RESNET if resnet else LARGEST_GRADIENT_ERROR)
    return against_the_textbook(name, partial(_prepare, recipe, size, batch_size), compare, rounds)


def _prepare(recipe: str, size: str, batch_size: int, contender: str) -> tuple[Work, Work]:
    # Adam turns rounding noise into whole steps. D stays put, so that G's gradients compare.
    pair = Pair(configure(recipe, size, batch_size, **{"optim.lr_d": 1e-12}))
    if contender == PRODUCT:
        return pair.product_gradients, lambda: pair.product(pair.batch)
    return pair.textbook_gradients, lambda: pair.textbook.step(pair.inputs)


def _compare(limit: float, ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> Figures:
    errors = relative_errors(ours, theirs)
    if not all(error < limit for error in errors.values()):
        raise SystemExit(f"The two steps' gradients differ, so a ratio means nothing: {errors}")
    return {f"gradient error of {net.upper()}": Figure.of(error) for net, error in errors.items()}
