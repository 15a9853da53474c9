"""How well pictures fit their captions, as CLIP sees it."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from cafegan.metrics.features import FeatureNetwork
from cafegan.models.clip import Clip
from cafegan.models.pixels import resized

DISTRACTORS = 99
ROWS_AT_ONCE = 256


class ClipFeatures(FeatureNetwork):
    def __init__(self, clip: Clip, preprocessing: str) -> None:
        super().__init__()
        self.vit, self.width = clip.native_vision(preprocessing), clip.embedding_width
        self.unrounded = self.vit.as_galip
        self.identity = clip.name + (", with GALIP's input" if self.vit.as_galip else "")

    def prepare(self, images: Tensor) -> Tensor:
        if self.vit.as_galip:
            return resized(images, self.vit.image_size, "nearest", antialias=False)
        _, height, width, _ = images.shape
        side = min(height, width)
        centre = images.narrow(1, (height - side) // 2, side).narrow(2, (width - side) // 2, side)
        return resized(centre, self.vit.image_size).clamp(-1, 1)

    def embed(self, inputs: Tensor) -> Tensor:
        return self.vit(inputs, embed=True)[1]


def mean_cosine(a: Tensor, b: Tensor) -> float:
    return float(F.cosine_similarity(a, b).double().mean())


def distractors(groups: NDArray[np.int64], chance: np.random.Generator) -> NDArray[np.int64]:
    """For each row, 99 rows of other groups, drawn with replacement."""
    order = np.argsort(groups, kind="stable")
    starts, ends = (np.searchsorted(groups[order], groups, s)[:, None] for s in ("left", "right"))
    places = chance.integers(len(groups) - (ends - starts), size=(len(groups), DISTRACTORS))
    return order[np.where(places < starts, places, places + ends - starts)]


def r_precision(images: Tensor, texts: Tensor, rivals: Tensor, wordings: Tensor) -> float:
    """The share of pictures nearer their own text than any rival's that is worded differently."""
    texts, hits = F.normalize(texts), 0
    for rows in torch.arange(len(images)).split(ROWS_AT_ONCE):
        own = (images[rows] * texts[rows]).sum(dim=1, keepdim=True)
        others = torch.einsum("ne,nre->nr", images[rows], texts[rivals[rows]])
        same_words = wordings[rivals[rows]] == wordings[rows, None]
        hits += int(((own > others) | same_words).all(dim=1).sum())
    return hits / len(images)
