"""A step's operators and peak memory, on fake tensors, which have shapes and no values.

Reading a value back from one is an error.
"""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.figures import Figure, Figures, Work
from benchmarks.pair import Pair, as_on_a_gpu


class Counter(TorchDispatchMode):
    """Counts the operators that are not views, and the bytes of the tensors that they touch."""

    def __init__(self) -> None:
        super().__init__()
        self.operators = self.peak = self._held = 0
        self._seen: set[int] = set()

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        if operator.namespace == "aten":
            self.operators += not (operator.is_view or "unsafe_view" in operator.name())
            self._hold(tree_leaves((args, result)))
        return result

    def _hold(self, values: Iterable[Any]) -> None:
        for storage in (v.untyped_storage() for v in values if isinstance(v, Tensor)):
            if id(storage) not in self._seen:
                self._seen.add(id(storage))
                self._held += storage.nbytes()
                weakref.finalize(storage, self._release, id(storage), storage.nbytes())
        self.peak = max(self.peak, self._held)

    def _release(self, key: int, size: int) -> None:
        self._seen.remove(key)
        self._held -= size


def count(step: Work) -> Counter:
    """Of the second step, by which Adam has its state. The weights count too."""
    with as_on_a_gpu(), FakeTensorMode(allow_non_fake_inputs=True), Counter() as counter:
        step()
        counter.operators = 0
        step()
    return counter


def count_both(name: str, pair: Pair) -> Figures:
    product, textbook = pair.product, pair.textbook
    ours, theirs = count(lambda: product(pair.batch)), count(lambda: textbook.step(pair.inputs))
    figures = {
        "share of the textbook's peak memory": ours.peak / theirs.peak,
        "GB of the product": ours.peak / 1e9,
        "GB of the textbook": theirs.peak / 1e9,
        "operators of the product": ours.operators,
        "operators of the textbook": theirs.operators,
    }
    return {f"{name}, {what}": Figure.of(value) for what, value in figures.items()}
