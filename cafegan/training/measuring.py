"""Measuring the data that a new run's networks are centred on."""

from math import ceil

import torch
from torch import Tensor

from cafegan.config.schema import Config
from cafegan.console import track
from cafegan.data.captions import CaptionCache
from cafegan.data.loader import Batches
from cafegan.models.centring import measurements
from cafegan.models.networks import Networks
from cafegan.ranks import Ranks

MOST_SAMPLES, MOST_CROPS_OF_A_PHOTO = 2048, 8
PHOTOS_AT_ONCE = 16


def measure_data(networks: Networks, captions: CaptionCache, config: Config, ranks: Ranks) -> None:
    """On the run's first batches, which only one rank has to read."""
    trained = networks.generator, networks.discriminator
    live = [statistic for network in trained for statistic in measurements(network).values()]

    def measure() -> list[Tensor]:
        samples = min(MOST_SAMPLES, MOST_CROPS_OF_A_PHOTO * len(captions.index))
        steps = range(ceil(samples / config.batch_size))
        read = list(map(Batches(captions, config).batch, track(steps, "Reading photos")))
        pixels = [part for batch in read for part in batch.pixels.split(PHOTOS_AT_ONCE)]
        text = torch.cat([batch.text for batch in read]).to(ranks.device)
        networks.measure(track(pixels, "Measuring photos"), text)
        return [statistic.cpu() for statistic in live]

    if live:
        for statistic, measured in zip(live, ranks.on_main(measure, slow=True), strict=True):
            statistic.copy_(measured)
