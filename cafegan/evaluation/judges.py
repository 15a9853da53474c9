"""The networks behind the metrics, each loaded when it is first needed."""

from collections.abc import Mapping
from functools import cached_property

import torch

from cafegan.config.schema import ClipConfig
from cafegan.metrics.alignment import ClipFeatures
from cafegan.metrics.dinov2 import Dinov2
from cafegan.metrics.features import FeatureNetwork
from cafegan.metrics.inception import GalipInception, StandardInception
from cafegan.metrics.lpips import Lpips
from cafegan.metrics.objects import Objects
from cafegan.models.clip import Clip, TextTower

NETWORKS = {
    "fid-galip": "galip_inception",
    "fid-standard": "standard_inception",
    "fid-clean": "clean_inception",
    "kid": "standard_inception",
    "clipsim-galip": "galip_clip",
    "lpips": "lpips",
    "object-fid": "objects",
    **dict.fromkeys(("fd-dinov2", "precision", "recall", "diversity"), "dinov2"),
    **dict.fromkeys(("clipsim", "clipsim-shuffled", "r-precision"), "clip"),
}


class Judges:
    def __init__(self, device: torch.device, weights: Mapping[str, str] | None = None) -> None:
        """`weights` holds the user's replacements, by the names in `REPLACEABLE_WEIGHTS`."""
        self.device, self.weights = device, weights or {}
        self._clip = Clip(ClipConfig())  # The same for every model, whichever CLIP it trained on.

    def of(self, metric: str) -> FeatureNetwork:
        return getattr(self, NETWORKS[metric])

    @cached_property
    def galip_inception(self) -> GalipInception:
        return GalipInception().to(self.device)

    @cached_property
    def standard_inception(self) -> StandardInception:
        return StandardInception(False, self.weights.get("inception")).to(self.device)

    @cached_property
    def clean_inception(self) -> StandardInception:
        return StandardInception(True, self.weights.get("inception")).to(self.device)

    @cached_property
    def dinov2(self) -> Dinov2:
        return Dinov2(self.weights.get("dinov2")).to(self.device)

    @cached_property
    def objects(self) -> Objects:
        return Objects(self.galip_inception, self.weights.get("detector")).to(self.device)

    @cached_property
    def lpips(self) -> Lpips:
        return Lpips(self.weights.get("alexnet")).to(self.device)

    @cached_property
    def clip(self) -> ClipFeatures:
        return ClipFeatures(self._clip, "clip").to(self.device)

    @cached_property
    def galip_clip(self) -> ClipFeatures:
        return ClipFeatures(self._clip, "galip").to(self.device)

    @cached_property
    def clip_text(self) -> TextTower:
        return self._clip.text().to(self.device)
