"""The pretrained weights that a run reads."""

from collections.abc import Iterable, Mapping

import torch

from cafegan.config.schema import Config
from cafegan.evaluation.judges import Judges
from cafegan.metrics.inception import inception_weights
from cafegan.models.clip import RANDOM, Clip
from cafegan.models.resnet import resnet_weights


def load_weights(
    config: Config, metrics: Iterable[str] = (), own: Mapping[str, str] | None = None
) -> None:
    """Download those that are missing, and read them all. `own` replaces metrics' networks."""
    _ = Clip(config.model.clip).weights
    if config.model.discriminator.reads == "resnet":
        resnet_weights(pretrained=config.model.clip.pretrained != RANDOM)
    if config.eval_every:
        load_judges(config)
    judges = Judges(torch.device("cpu"), own)
    for metric in metrics:
        judges.of(metric)


def load_judges(config: Config) -> None:
    """The networks that score the run while it trains."""
    inception_weights()
    if config.select_metric != "fid-galip":
        Judges(torch.device("cpu")).of(config.select_metric)
