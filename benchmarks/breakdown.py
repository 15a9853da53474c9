"""Where a step's time goes, beside the arithmetic that each part does and the machine's peak."""

from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from benchmarks.figures import Figure, Figures, seconds
from benchmarks.pair import Pair, configure
from cafegan.allocator import keep_freed_memory

aten = torch.ops.aten


class Breakdown(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seconds: Counter[str] = Counter()
        self.flop: Counter[str] = Counter()

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = []
        taken = seconds(lambda: results.append(operator(*args, **(kwargs or {}))))
        part, flop = _classify(operator.overloadpacket, args, results[0])
        self.seconds[part] += taken
        self.flop[part] += flop
        return results[0]


def _classify(operator: Any, args: Any, result: Any) -> tuple[str, int]:
    if operator == torch.ops.mkldnn._linear_pointwise:
        return "CLIP's linear layers", 2 * result.numel() * args[0].shape[-1]
    if operator == torch.ops.mkldnn._convolution_pointwise:
        return "Winograd's products", 2 * result.numel() * args[0].shape[1] // args[6]
    if operator == aten.baddbmm_:
        return "Winograd's products", 2 * result.numel() * args[1].shape[-1]
    if "embedding_bag" in str(operator):
        return "mixing pixels and terms", 2 * len(args[1]) * args[0].shape[1]
    if operator in (aten.convolution, aten.convolution_backward):
        weight = args[1 if operator == aten.convolution else 2]
        part = "1x1 convolutions" if weight.shape[-1] == 1 else "direct convolutions"
        return part, flop_registry[operator](*args, out_val=result)
    if operator in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm):
        return "other products", flop_registry[operator](*args, out_val=result)
    return "elementwise, attention and Adam", 0


def break_down(recipe: str, size: str, batch_size: int) -> Figures:
    keep_freed_memory()
    pair = Pair(configure(recipe, size, batch_size))
    x = torch.randn(8, 256, 64, 64).contiguous(memory_format=torch.channels_last)
    weight, peaks, steps = torch.randn(256, 256, 3, 3), [], []
    for _ in range(5):
        with Breakdown() as parts:
            pair.product(pair.batch)
        steps.append(parts)
        peaks.append(18 * 256 * x.numel() / 1e9 / seconds(lambda: F.conv2d(x, weight, padding=1)))
    figures = {"breakdown, peak GFLOP/s": Figure.of(*peaks[2:])}
    for part, _ in parts.seconds.most_common():
        figures[f"breakdown, {part}, seconds"] = Figure.of(*(s.seconds[part] for s in steps[2:]))
        figures[f"breakdown, {part}, GFLOP"] = Figure.of(parts.flop[part] / 1e9)
    return figures
