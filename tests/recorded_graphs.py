"""A CUDA graph's rules, on a CPU: a replay runs the same operators on the same memory, and none of
the Python that chose them."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        given = tree_map_only(torch.Tensor, torch.Tensor.detach, (arguments, options or {}))
        result = operator(*arguments, **(options or {}))
        if not (operator.is_view or torch.Tag.inplace_view in operator.tags):
            self.calls.append((operator, *given, _tensors(result)))
        return result

    @torch.no_grad()
    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for operator, arguments, options, results in self.calls:
                found = _tensors(operator(*arguments, **options))
                for recorded, new in zip(results, found, strict=True):
                    if recorded.data_ptr() != new.data_ptr():
                        recorded.data.copy_(new)


def _tensors(result):
    return [leaf.detach() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


class Recorder:
    def warm_up(self, work):
        work()

    def record(self, work):
        with _Tape() as tape:
            result = work()
        return tape.replay, result
