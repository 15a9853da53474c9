"""One training step: D's update, then G's against the updated D."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from cafegan.config.schema import Config
from cafegan.data.loader import Batch
from cafegan.models.layers import batch_norms
from cafegan.models.networks import Networks
from cafegan.models.pixels import from_bytes, resized
from cafegan.models.transformer import round_frozen_weights
from cafegan.ranks import Ranks, pool_over_ranks
from cafegan.training import losses
from cafegan.training.backends import make_learner
from cafegan.training.losses import Generated, Originals, Terms

HALF_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}
# The rest is noise, which fills the gaps between the photos' codes.
SHARE_OF_CODE = 0.95


class Step:
    def __init__(self, networks: Networks, config: Config, ranks: Ranks) -> None:
        self.networks, self.config, self.device = networks, config, ranks.device
        if ranks.count > 1:
            for norm in batch_norms(networks.generator):
                norm.pool = pool_over_ranks
        if half := HALF_PRECISIONS.get(config.precision):
            round_frozen_weights(networks.vit, half)
        self.g = make_learner(networks.generator, config.optim.lr_g, config, ranks)
        self.d = make_learner(networks.discriminator, config.optim.lr_d, config, ranks)
        # Attributes, so that `compile_step` can replace them.
        self.discriminator_loss = losses.discriminator_loss
        self.generator_loss = losses.generator_loss

    def __call__(self, batch: Batch) -> Terms:
        """Train on a batch. The result stays on the device, since reading it would stall a GPU."""
        parts = batch.split(self.config.micro_batches or 1)
        # With one micro-batch, one pass through G and CLIP serves both updates. With several,
        # keeping their graphs would undo the saving in memory, so G's update generates again.
        keep_fake = len(parts) == 1
        logged: list[Terms] = []

        for part in parts:
            real = self._real(part)
            with torch.set_grad_enabled(keep_fake):
                fake = self._fake(part, real)
            with self.d.accumulating(last=part is parts[-1]):
                with self.autocast():
                    terms = self.d.run(
                        self.discriminator_loss,
                        real,
                        tuple(level.detach() for level in fake.levels),
                        part.text,
                        part.mismatched_text,
                        self.config.loss,
                    )
                self.d.backward(terms["loss/d"] / len(parts))
            logged.append(terms)
        self.d.update()

        judge = self.networks.discriminator
        for part in parts:
            with self.g.accumulating(last=part is parts[-1]), _frozen(judge):
                if not keep_fake:
                    fake = self._fake(part)
                with self.autocast():
                    terms = self.generator_loss(judge, fake, part.text, self.config.loss)
                self.g.backward(terms["loss/g"] / len(parts))
            logged.append(terms)
        self.g.update()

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
        with self.autocast():
            unbounded = self.g.run(partial(nn.Module.__call__, bounded=False), noise, part.text)
            images = self.networks.generator.bound(unbounded)
            levels, embedding = self.networks.perceive(images, embed)
        # A D that sees the pixels' scale keeps G out of a tanh's flat ends by itself.
        hidden = self.config.model.discriminator.reads == "clip"
        return Generated(images, levels, embedding, originals, unbounded if hidden else None)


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
    names = dict.fromkeys(name for terms in logged for name in terms)
    return {
        name: torch.stack([terms[name].detach() for terms in logged if name in terms]).mean()
        for name in names
    }
