"""A model's networks, assembled from its settings."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from cafegan.config.schema import ModelConfig
from cafegan.models.clip import RANDOM, Clip, VisionTower
from cafegan.models.discriminator import (
    ClipDiscriminator,
    Discriminator,
    PixelDiscriminator,
    ResnetDiscriminator,
)
from cafegan.models.generator import Generator
from cafegan.models.pixels import from_bytes, resized
from cafegan.models.resnet import Resnet, resnet_weights
from cafegan.models.text import text_width


def build_generator(config: ModelConfig, clip: Clip, vit: VisionTower | None) -> Generator:
    adapted = vit if config.generator.f_module else None
    return Generator(config.generator, text_width(config, clip), adapted)


def build_discriminator(config: ModelConfig, clip: Clip, vit: VisionTower | None) -> Discriminator:
    width, side = text_width(config, clip), config.generator.side
    if config.discriminator.reads == "pixels":
        return PixelDiscriminator(config.discriminator, width, side)
    if config.discriminator.reads == "resnet":
        resnet = Resnet(resnet_weights(pretrained=config.clip.pretrained != RANDOM))
        return ResnetDiscriminator(
            config.discriminator, width, config.generator.noise_width, resnet
        )
    assert vit is not None
    return ClipDiscriminator(config.discriminator, width, vit)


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
            generator = build_generator(config, clip, vit)
            discriminator = build_discriminator(config, clip, vit)
        return cls(generator.to(device), discriminator.to(device), vit.to(device))

    def perceive(
        self, images: Tensor, embed: bool = False
    ) -> tuple[tuple[Tensor, ...], Tensor | None]:
        """What D reads of the images, C(x), and if asked for, CLIP's embedding of them."""
        taps = self.discriminator.taps
        levels, embedding = self.vit(images, taps, embed) if taps or embed else ((), None)
        side = self.generator.config.side
        return levels or self.discriminator.look(resized(images, side)), embedding

    @torch.no_grad()
    def measure(self, batches: Iterable[Tensor], text: Tensor) -> None:
        """`batches` hold the photos' bytes, in the order of `text`."""
        if self.generator.centring:
            self.generator.centring.fit(text)
        side = self.generator.config.side
        images = (resized(from_bytes(pixels.to(text.device)), side) for pixels in batches)
        self.discriminator.measure(images, text)
