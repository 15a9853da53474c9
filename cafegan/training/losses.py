"""CAFE-GAN's equations 8-11. `real` and `fake` are C(x): CLIP's features, or the pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import vector_norm

from cafegan.config.schema import LossConfig
from cafegan.models.discriminator import Discriminator

Terms = dict[str, Tensor]


class Generated(NamedTuple):
    images: Tensor
    levels: tuple[Tensor, ...]
    embedding: Tensor | None
    """CLIP's, which is not computed when the similarity has no weight."""


def discriminator_loss(
    discriminator: Discriminator,
    real: tuple[Tensor, ...],
    fake: tuple[Tensor, ...],
    text: Tensor,
    mismatched_text: Tensor,
    config: LossConfig,
) -> Terms:
    """Equations 9 and 10. `loss/d` is the total."""

    def judge_real(real: tuple[Tensor, ...], text: Tensor) -> tuple[Tensor, list[Tensor]]:
        features = discriminator.features(real)
        matched, mismatched = discriminator.head(features[-1], text, mismatched_text)
        return matched, [mismatched, *features]

    # Unlike `autograd.grad`, `vjp` can be compiled and then differentiated again.
    on_real, pull_back, others = torch.func.vjp(judge_real, real, text, has_aux=True)  # type: ignore[misc]
    on_mismatch, *real_features = others
    image_gradients, text_gradient = pull_back(torch.ones_like(on_real))
    fake_features = discriminator.features(fake)
    (on_fake,) = discriminator.head(fake_features[-1], text)

    terms = {
        "hinge/real": F.relu(1 - on_real).mean(),
        "hinge/fake": F.relu(1 + on_fake).mean(),
        "hinge/mismatch": F.relu(1 + on_mismatch).mean(),
        "loss/penalty": gradient_penalty(image_gradients, text_gradient, config),
    }
    adversarial = terms["hinge/real"] + (terms["hinge/fake"] + terms["hinge/mismatch"]) / 2
    terms["loss/d"] = adversarial + terms["loss/penalty"]
    if config.regulariser_weight:
        terms["loss/regulariser"] = feature_regulariser(real_features, fake_features)
        terms["loss/d"] = terms["loss/d"] + config.regulariser_weight * terms["loss/regulariser"]
    return terms


def gradient_penalty(image: Sequence[Tensor], text: Tensor, config: LossConfig) -> Tensor:
    """The matching-aware penalty, in float32 or better: a sixth power leaves float16's range."""
    image_norm = vector_norm(torch.stack([_norms(level) for level in image]), dim=0)
    both = torch.stack([image_norm, _norms(text)])
    norm = both.sum(dim=0) if config.penalty_norm == "sum" else vector_norm(both, dim=0)
    return config.penalty_weight * (norm**config.penalty_power).mean()


def feature_regulariser(real: Sequence[Tensor], fake: Sequence[Tensor]) -> Tensor:
    """Equation 8, summed over the scales."""
    return torch.stack([F.mse_loss(r, f) for r, f in zip(real, fake, strict=True)]).sum()


def generator_loss(
    discriminator: Discriminator,
    fake: Generated,
    text: Tensor,
    config: LossConfig,
) -> Terms:
    """Equation 11. `loss/g` is the total."""
    terms = {"loss/g": -discriminator(fake.levels, text).mean()}
    if fake.embedding is not None:
        terms["similarity"] = F.cosine_similarity(fake.embedding, text).mean()
        terms["loss/g"] = terms["loss/g"] - config.similarity_weight * terms["similarity"]
    if config.range_weight:
        # CLIP's first layer norm hides an image's scale from D, so at a high learning rate
        # nothing else stops G's output from growing until it overflows.
        terms["loss/range"] = F.relu(fake.images.abs() - 2).mean()
        terms["loss/g"] = terms["loss/g"] + config.range_weight * terms["loss/range"]
    return terms


def _norms(gradient: Tensor) -> Tensor:
    precise = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
    norms: Tensor = vector_norm(precise.flatten(1), dim=1)
    return norms
