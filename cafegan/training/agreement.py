"""Checks that the ranks train one model, and not one each."""

import torch
import torch.distributed as dist
from torch import nn

from cafegan.config.schema import Config
from cafegan.errors import CafeganError
from cafegan.ranks import Ranks
from cafegan.training.backends import make_learner
from cafegan.training.step import Step

# Adam moves each weight by about its rate, so ranks that are apart by half of that took
# different steps. Different cards' rounding stays far below it.
RATES_APART = 0.5


def check_averaging(config: Config, ranks: Ranks) -> None:
    """Give the backend a gradient that differs on each rank, and see what reaches Adam."""
    if ranks.count == 1:
        return
    probe = nn.Linear(16 * ranks.count, 1, bias=False, device=ranks.device)
    learner = make_learner(probe, 1e-3, config.model_copy(update={"micro_batches": 1}), ranks)
    learner.backward((ranks.index + 1) * probe.weight.sum(), 0)
    learner.update()
    squares = learner.state()["exp_avg_sq/weight"] / (1 - config.optim.beta2)
    mean = (ranks.count + 1) / 2
    if ranks.any(not torch.allclose(squares.sqrt().cpu(), torch.tensor(mean), rtol=1e-3))[0]:
        raise CafeganError(
            f"The {ranks.count} ranks do not average their gradients, so nothing was trained. "
            "Check the launcher and the network with `cafegan doctor`."
        )


@torch.no_grad()
def check_agreement(step: Step, done: int) -> None:
    """Compare each rank's weights with rank 0's, and remove any difference in rounding."""
    ranks, apart = step.ranks, None
    if ranks.count == 1:
        return
    for letter, learner in (("G", step.g), ("D", step.d)):
        distances = []
        for weight in learner.parameters:
            mains = weight.clone(memory_format=torch.contiguous_format)
            dist.broadcast(mains, src=0)
            distances.append((weight - mains).square().mean().sqrt())
            weight.copy_(mains)
        if torch.stack(distances).max() > RATES_APART * learner.rate:
            apart = f"Rank {ranks.index}'s {letter}"
    if ranks.any(apart is not None)[0]:
        raise CafeganError(
            f"{ranks.first(apart)} differs from rank 0's at step {done}, so that step was not "
            "saved.\nThe same command resumes from the last checkpoint. If this recurs, check that "
            "rank's node with `cafegan doctor`."
        )
