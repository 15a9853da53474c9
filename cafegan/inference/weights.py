"""generator.safetensors: the averaged generator, and what must never be parted from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cafegan.pretrained import read_weights

TEXT_ENCODER, PHOTOS = "text_encoder/", "trained_on/photos"


@dataclass(frozen=True)
class ModelWeights:
    generator: dict[str, Tensor] = field(default_factory=dict)
    text_encoder: dict[str, Tensor] = field(default_factory=dict)
    """DAMSM's. CLIP is a download, and is not stored."""
    photos: NDArray[np.uint64] = field(default_factory=lambda: np.zeros(0, np.uint64))
    """The ids of the photos that it is known to have trained on."""

    @classmethod
    def read(cls, path: Path) -> Self:
        tensors = read_weights(path)
        generator = {name: tensor for name, tensor in tensors.items() if "/" not in name}
        photos = tensors.get(PHOTOS, torch.zeros(0, dtype=torch.int64)).numpy().view(np.uint64)
        return cls(generator, under(TEXT_ENCODER, tensors), photos)

    def tensors(self) -> dict[str, Tensor]:
        text_encoder = {TEXT_ENCODER + name: tensor for name, tensor in self.text_encoder.items()}
        return self.generator | text_encoder | {PHOTOS: torch.tensor(self.photos.view(np.int64))}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def storable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies on the CPU, laid out as safetensors wants them."""
    return {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
