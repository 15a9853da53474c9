"""Measuring the data that a new run's networks are centred on."""

from math import ceil

import torch
from torch import Tensor

from cafegan.config.schema import Config
from cafegan.data.captions import CaptionCache
from cafegan.data.loader import Batches
from cafegan.models.centring import centrings
from cafegan.models.networks import Networks
from cafegan.models.pixels import from_bytes
from cafegan.ranks import Ranks

SAMPLES = 256


def centre(networks: Networks, captions: CaptionCache, config: Config, ranks: Ranks) -> None:
    """On the run's first batches, which only one rank has to read."""
    live = [*centrings(networks.generator).values(), *centrings(networks.discriminator).values()]

    def measure() -> list[Tensor]:
        steps = range(ceil(min(SAMPLES, len(captions.index)) / config.batch_size))
        pixels, text, *_ = zip(*map(Batches(captions, config).batch, steps), strict=True)
        photos, embeddings = (torch.cat(x)[:SAMPLES].to(ranks.device) for x in (pixels, text))
        networks.centre_on(from_bytes(photos), embeddings)
        return [statistic.cpu() for statistic in live]

    if live:
        for statistic, measured in zip(live, ranks.on_main(measure, slow=True), strict=True):
            statistic.copy_(measured)
