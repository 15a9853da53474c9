"""One training step: D's update, then G's against the updated D."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from math import gcd
from typing import Protocol

import torch
from torch import Tensor, nn

from cafegan.config.schema import Config
from cafegan.data.loader import Batch
from cafegan.models.layers import batch_norms, grouped, unpooled
from cafegan.models.networks import Networks
from cafegan.models.pixels import from_bytes, resized
from cafegan.models.transformer import round_frozen_weights
from cafegan.ranks import Ranks
from cafegan.training.backends import make_learner
from cafegan.training.losses import (
    Generated,
    Originals,
    Terms,
    discriminator_loss,
    generator_loss,
)
from cafegan.training.pooling import pool_over_ranks

HALF_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}
# The rest is noise, which fills the gaps between the photos' codes.
SHARE_OF_CODE = 0.95


class StepPath(Protocol):
    """A way to compute a step's two gradients. `Step` is the plain one."""

    def discriminator_gradients(self, batch: Batch) -> tuple[Terms, Generated | None]: ...

    def generator_gradients(self, batch: Batch, kept: Generated | None) -> Terms: ...


class Step:
    def __init__(self, networks: Networks, config: Config, ranks: Ranks) -> None:
        self.networks, self.config, self.ranks, self.device = networks, config, ranks, ranks.device
        self.parts = config.micro_batches or 1
        if half := HALF_PRECISIONS.get(config.precision):
            round_frozen_weights(networks.vit, half)
        self.g = make_learner(networks.generator, config.optim.lr_g, config, ranks)
        self.d = make_learner(networks.discriminator, config.optim.lr_d, config, ranks)
        self.path: StepPath = self
        self._norms = batch_norms(networks.generator)

    def __call__(self, batch: Batch) -> Terms:
        """Train on a batch. The result stays on the device, since reading it would stall a GPU."""
        d_terms, kept = self.path.discriminator_gradients(batch)
        self.d.update()
        g_terms = self.path.generator_gradients(batch, kept)
        self.g.update()
        return d_terms | g_terms

    def discriminator_gradients(self, batch: Batch) -> tuple[Terms, Generated | None]:
        # With one micro-batch, one pass through G and CLIP serves both updates. With several,
        # keeping their graphs would undo the saving in memory, so G's update generates again.
        keep_fake, logged = self.parts == 1, []
        for number, part in enumerate(batch.split(self.parts)):
            real = self._real(part)
            with torch.set_grad_enabled(keep_fake):
                fake = self._fake(part, real)
            with self.autocast():
                terms = discriminator_loss(
                    self.networks.discriminator,
                    real,
                    tuple(level.detach() for level in fake.levels),
                    part.text,
                    part.mismatched_text,
                    self.config.loss,
                )
            self.d.backward(terms["loss/d"], number)
            logged.append(terms)
        return _means(logged), fake if keep_fake else None

    def generator_gradients(self, batch: Batch, kept: Generated | None) -> Terms:
        judge, logged = self.networks.discriminator, []
        for number, part in enumerate(batch.split(self.parts)):
            fake = kept or self._fake(part)
            with _frozen(judge), self.autocast():
                terms = generator_loss(judge, fake, part.text, self.config.loss)
            self.g.backward(terms["loss/g"], number)
            logged.append(terms)
        return _means(logged)

    def autocast(self) -> torch.autocast:
        return autocast(self.config, self.device)

    def _real(self, part: Batch) -> tuple[Tensor, ...]:
        # The penalty is taken at what D reads, so no gradient needs to pass through CLIP.
        with self.autocast():
            return self.networks.perceive(_photos(part))[0]

    def _fake(self, part: Batch, real: tuple[Tensor, ...] = ()) -> Generated:
        loss, noise, originals = self.config.loss, part.noise, None
        if loss.reconstruction_weight:
            photos = resized(_photos(part), self.config.model.generator.side)
            chosen = part.coins < loss.reconstructed_share
            originals = Originals(photos, real or self._real(part), chosen)
            code = self.networks.discriminator.code(photos, originals.levels, part.text)
            coded = SHARE_OF_CODE * code + (1 - SHARE_OF_CODE**2) ** 0.5 * noise
            noise = torch.where(chosen[:, None], coded, noise)
        embed = torch.is_grad_enabled() and loss.similarity_weight > 0
        with self.autocast(), self._in_groups(len(noise)):
            unbounded = self.networks.generator(noise, part.text, bounded=False)
            images = self.networks.generator.bound(unbounded)
            levels, embedding = self.networks.perceive(images, embed)
        # A D that sees the pixels' scale keeps G out of a tanh's flat ends by itself.
        hidden = self.config.model.discriminator.reads == "clip"
        return Generated(images, levels, embedding, originals, unbounded if hidden else None)

    def _in_groups(self, samples: int) -> AbstractContextManager[None]:
        group = self.config.norm_group
        piece = gcd(samples, group)
        pool = unpooled if piece == group else pool_over_ranks(self.ranks, group // piece)
        return grouped(self._norms, piece, pool)


def _photos(part: Batch) -> Tensor:
    return from_bytes(part.pixels).to(part.text.dtype)


def autocast(config: Config, device: torch.device) -> torch.autocast:
    half = HALF_PRECISIONS.get(config.precision)
    # Cached casts would outlive a weight's update, and cannot be recorded in a CUDA graph.
    return torch.autocast(device.type, half, enabled=half is not None, cache_enabled=False)


@contextmanager
def _frozen(network: nn.Module) -> Iterator[None]:
    network.requires_grad_(False)
    try:
        yield
    finally:
        network.requires_grad_(True)


def _means(logged: list[Terms]) -> Terms:
    return {
        name: torch.stack([terms[name].detach() for terms in logged]).mean() for name in logged[0]
    }
