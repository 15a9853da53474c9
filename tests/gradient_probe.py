"""Run under a launcher: one step in each of several ways, and its gradients written to a folder.

With beta1 above 0, Adam's first moment after one step is the gradient times a constant.
"""

import sys
from datetime import timedelta
from pathlib import Path

from safetensors.torch import save_file

from benchmarks.pair import Pair, configure
from cafegan.data.loader import Batch
from cafegan.data.order import rank_slots
from cafegan.models import recomputing
from cafegan.ranks import Ranks
from cafegan.training import fast_paths
from cafegan.training.step import Step

SETTINGS = {
    "optim.beta1": 0.5,
    "optim.lr_d": 1e-12,
    "loss.penalty_weight": 1e4,
    "loss.regulariser_weight": 0.5,
    "model.clip.name": "toy",
    "model.clip.pretrained": "random",
    "model.generator.channels": [16, 8],
    "model.generator.resolutions": [16, 32],
}
RECIPES = "cafegan", "cafegan-plus", "dfgan-plus"
BATCH = 8  # The least that four ranks can split into two micro-batches.
BACKENDS = {
    "ddp": {},
    "compiled": {"compile": True},
    "zero1": {"backend": "deepspeed", "zero_stage": 1},
    "zero2": {"backend": "deepspeed", "zero_stage": 2},
}


def ways(ranks, backends):
    """Each (recipe, group, backend, micro-batches). Some groups fit on a rank, and some do not."""
    return [
        (recipe, group, backend, parts)
        for recipe in RECIPES
        for backend in backends
        for group in ((2, 4, 8) if backend == "ddp" else (4,))
        for parts in configure(recipe, "tiny", BATCH, batch_norm_group=group).micro_batch_counts(
            ranks
        )
    ]


def gradients(ranks, recipe, group, backend="ddp", parts=1):
    settings = SETTINGS | BACKENDS[backend] | {"micro_batches": parts, "batch_norm_group": group}
    pair = Pair(configure(recipe, "tiny", BATCH, **settings))
    slots = rank_slots(BATCH, parts, ranks.index, ranks.count)
    step = Step(pair.networks(), pair.config, ranks)
    if pair.config.compile:
        step.path = fast_paths.Compiled(step)
    step(Batch(*(part[slots] for part in pair.batch)))
    return {
        f"{prefix}/{name}": value.contiguous()
        for prefix, learner in (("g", step.g), ("d", step.d))
        for name, value in learner.state().items()
        if name.startswith("exp_avg/")
    }


if __name__ == "__main__":
    fast_paths.COMPILER, recomputing.LARGEST_PLAIN_SAMPLE = "aot_eager", 16**3
    ranks = Ranks.join("cpu", timedelta(minutes=5))
    for way in ways(ranks.count, sys.argv[2:]):
        found = gradients(ranks, *way)
        if ranks.is_main:
            save_file(found, Path(sys.argv[1]) / str(way))
    ranks.leave()
