"""Measuring the data that a new run's networks are centred on."""

from math import ceil

import torch
from torch import Tensor

from cafegan.config.schema import Config
from cafegan.data.captions import CaptionCache
from cafegan.data.loader import Batches
from cafegan.models.centring import measurements
from cafegan.models.networks import Networks
from cafegan.ranks import Ranks

MOST_SAMPLES, MOST_CROPS_OF_A_PHOTO = 2048, 8


def measure_data(networks: Networks, captions: CaptionCache, config: Config, ranks: Ranks) -> None:
    """On the run's first batches, which only one rank has to read."""
    trained = networks.generator, networks.discriminator
    live = [statistic for network in trained for statistic in measurements(network).values()]

    def measure() -> list[Tensor]:
        samples = min(MOST_SAMPLES, MOST_CROPS_OF_A_PHOTO * len(captions.index))
        steps = range(ceil(samples / config.batch_size))
        pixels, text, *_ = zip(*map(Batches(captions, config).batch, steps), strict=True)
        networks.measure(*(torch.cat(x)[:samples].to(ranks.device) for x in (pixels, text)))
        return [statistic.cpu() for statistic in live]

    if live:
        for statistic, measured in zip(live, ranks.on_main(measure, slow=True), strict=True):
            statistic.copy_(measured)
