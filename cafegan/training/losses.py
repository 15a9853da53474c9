"""CAFE-GAN's equations 8-11, and our additions. `real` and `fake` are C(x), which D reads."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import vector_norm

from cafegan.config.schema import LossConfig
from cafegan.models.discriminator import Discriminator, per_sample
from cafegan.models.layers import mean_over

Terms = dict[str, Tensor]
CHROMA_WEIGHT = 10


class Originals(NamedTuple):
    """A batch's photos. G draws the `chosen` ones from their codes."""

    images: Tensor
    levels: tuple[Tensor, ...]
    chosen: Tensor


class Generated(NamedTuple):
    images: Tensor
    levels: tuple[Tensor, ...]
    embedding: Tensor | None
    """CLIP's, which is not computed when the similarity has no weight."""
    originals: Originals | None = None
    unbounded: Tensor | None = None
    """The images before any tanh, when these are what must stay in range."""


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
        return per_sample(matched), [matched, mismatched, *features]

    terms = {}
    if config.penalty_weight:
        # Unlike `autograd.grad`, `vjp` can be compiled and then differentiated again.
        verdicts, pull_back, judged = torch.func.vjp(judge_real, real, text, has_aux=True)  # type: ignore[misc]
        image_gradients, text_gradient = pull_back(torch.ones_like(verdicts))
        terms["loss/penalty"] = gradient_penalty(image_gradients, text_gradient, config)
    else:
        _, judged = judge_real(real, text)
    on_real, on_mismatch, *real_features = judged
    fake_features = discriminator.features(fake)
    (on_fake,) = discriminator.head(fake_features[-1], text)

    terms["hinge/real"] = F.relu(1 - on_real).mean()
    terms["hinge/fake"] = F.relu(1 + on_fake).mean()
    if config.mismatch == "hinge":
        terms["hinge/mismatch"] = F.relu(1 + on_mismatch).mean()
        rejection = (terms["hinge/fake"] + terms["hinge/mismatch"]) / 2
    else:
        terms["loss/mismatch"] = F.softplus(per_sample(on_mismatch - on_real)).mean()
        rejection = terms["hinge/fake"] + terms["loss/mismatch"]
    terms["loss/d"] = terms["hinge/real"] + rejection + terms.get("loss/penalty", 0)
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
    discriminator: Discriminator, fake: Generated, text: Tensor, config: LossConfig
) -> Terms:
    """Equation 11. `loss/g` is the total."""
    terms = {"loss/g": -discriminator(fake.levels, text).mean()}
    if fake.embedding is not None:
        terms["similarity"] = F.cosine_similarity(fake.embedding, text).mean()
        terms["loss/g"] = terms["loss/g"] - config.similarity_weight * terms["similarity"]
    if config.range_weight:
        # CLIP's first layer norm hides an image's scale from D, so at a high learning rate
        # nothing else stops G's output from growing until it overflows, or saturates a tanh.
        output = fake.images if fake.unbounded is None else fake.unbounded
        terms["loss/range"] = F.relu(output.abs() - 2).mean()
        terms["loss/g"] = terms["loss/g"] + config.range_weight * terms["loss/range"]
    if fake.originals is not None:
        terms["loss/reconstruction"] = distance = reconstruction(fake, fake.originals)
        terms["loss/g"] = terms["loss/g"] + config.reconstruction_weight * distance
    return terms


def reconstruction(fake: Generated, originals: Originals) -> Tensor:
    """How far pictures lie from their photos: in D's frozen features, in pixels and in hue."""
    levels = zip(fake.levels, originals.levels, strict=True)
    features = torch.stack([mean_over((_precise(f) - r).square(), 1, 2, 3) for f, r in levels])
    error = _precise(fake.images) - originals.images
    # An absolute error is least at the median, which would leave every rare colour out.
    chroma = (error - error.mean(dim=-1, keepdim=True)).square()
    pixels = mean_over(error.abs() + CHROMA_WEIGHT * chroma, 1, 2, 3)
    return (originals.chosen * (features.mean(dim=0) + pixels)).mean()


def _norms(gradient: Tensor) -> Tensor:
    norms: Tensor = vector_norm(_precise(gradient).flatten(1), dim=1)
    return norms


def _precise(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
