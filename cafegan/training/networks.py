"""The networks of one run, freshly drawn from its seed."""

from dataclasses import dataclass
from typing import Self

import torch

from cafegan.config.schema import ModelConfig
from cafegan.models.clip import Clip, VisionTower
from cafegan.models.discriminator import Discriminator
from cafegan.models.generator import Generator


@dataclass(frozen=True)
class Networks:
    generator: Generator
    discriminator: Discriminator
    vit: VisionTower

    @classmethod
    def build(cls, config: ModelConfig, clip: Clip, seed: int, device: torch.device) -> Self:
        vit = clip.vision()
        # Drawn on the CPU, so that a seed means the same weights on every device and rank.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            generator = Generator(config.generator, vit)
            discriminator = Discriminator(config.discriminator, vit)
        return cls(generator.to(device), discriminator.to(device), vit.to(device))
