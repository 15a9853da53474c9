"""Run under a launcher: one step with each backend, and its gradients written to a folder.

With beta1 above 0, Adam's first moment after one step is the gradient times a constant.
"""

import sys
from datetime import timedelta
from pathlib import Path

from cafegan.training.acceleration import compile_step
from safetensors.torch import save_file

from benchmarks.pair import Pair, configure
from cafegan.data.loader import Batch
from cafegan.data.order import rank_slots
from cafegan.ranks import Ranks
from cafegan.training.step import Step

SETTINGS = {
    "optim.beta1": 0.5,
    "optim.lr_d": 1e-12,
    "loss.penalty_weight": 1e4,
    "loss.regulariser_weight": 0.5,
    "model.generator.channels": [16, 8],
    "model.generator.resolutions": [16, 32],
}
RECIPES = "cafegan", "cafegan-plus"
BATCH = 8  # The least that four ranks can split into two micro-batches.
BACKENDS = {
    "ddp": {},
    "compiled": {"compile": True},
    "zero1": {"backend": "deepspeed", "zero_stage": 1},
    "zero2": {"backend": "deepspeed", "zero_stage": 2},
}


def gradients(ranks, recipe, backend, micro_batches):
    settings = SETTINGS | BACKENDS[backend] | {"micro_batches": micro_batches}
    pair = Pair(configure(recipe, "tiny", BATCH, **settings))
    slots = rank_slots(BATCH, micro_batches, ranks.index, ranks.count)
    step = Step(pair.networks(), pair.config, ranks)
    if pair.config.compile:
        compile_step(step, backend="aot_eager")
    step(Batch(*(part[slots] for part in pair.batch)))
    return {
        f"{prefix}/{name}": value.contiguous()
        for prefix, learner in (("g", step.g), ("d", step.d))
        for name, value in learner.state().items()
        if name.startswith("exp_avg/")
    }


if __name__ == "__main__":
    ranks = Ranks.join("cpu", timedelta(minutes=5))
    for backend in BACKENDS:
        for parts in (1, 2):
            found = gradients(ranks, sys.argv[2], backend, parts)
            if ranks.is_main:
                save_file(found, Path(sys.argv[1]) / f"{backend}-{parts}")
    ranks.leave()
