"""How a network's gradients are shared between ranks and applied."""

from torch import nn

from cafegan.config.schema import Config
from cafegan.ranks import Ranks
from cafegan.training.backends.ddp import DdpLearner
from cafegan.training.backends.learner import Learner
from cafegan.training.backends.zero import ZeroLearner


def make_learner(network: nn.Module, rate: float, config: Config, ranks: Ranks) -> Learner:
    kind = {"ddp": DdpLearner, "deepspeed": ZeroLearner}[config.backend]
    learner: Learner = kind(network, rate, config, ranks)
    return learner
