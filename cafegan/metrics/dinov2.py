"""DINOv2's class token, fed as the authors of FD-DINOv2 feed it."""

from collections.abc import Mapping

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import resample_abs_pos_embed
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor
from torchvision.transforms.functional import normalize

from cafegan.errors import UserError
from cafegan.metrics.features import FeatureNetwork, planes
from cafegan.models.pixels import resized
from cafegan.pretrained import hub_or_own, read_weights

PUBLISHED = "facebook/dinov2-large"
INPUT_SIDE, PATCH, HEAD_WIDTH = 224, 14, 64
RENAMES = {
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "encoder.layer": "blocks",
    "attention.attention.query": "attn.qkv",
    "attention.output.dense": "attn.proj",
    "layer_scale": "ls",
    "lambda1": "gamma",
    "layernorm": "norm",
}


class Dinov2(FeatureNetwork):
    """On timm's ViT: with transformers installed, open_clip starts a second more slowly."""

    def __init__(self, source: str | None = None) -> None:
        super().__init__()
        folder, self.identity = hub_or_own(source or PUBLISHED, "model.safetensors")
        try:
            weights = _for_timm(read_weights(folder / "model.safetensors"))
            self.width = weights["cls_token"].shape[-1]
            depth = sum(name.endswith("qkv.weight") for name in weights)
            shape = {"embed_dim": self.width, "depth": depth, "num_heads": self.width // HEAD_WIDTH}
            with torch.device("meta"):
                self.network = VisionTransformer(
                    INPUT_SIDE, PATCH, num_classes=0, init_values=1.0, **shape
                )
            self.network.load_state_dict(weights, assign=True)
        except (KeyError, RuntimeError):
            raise UserError(
                f"{source} is not a plain DINOv2. Give facebook/dinov2-small, -base or -large."
            ) from None
        self.eval().requires_grad_(False)

    def prepare(self, images: Tensor) -> Tensor:
        unit = (resized(images, INPUT_SIDE).clamp(-1, 1) + 1) / 2
        return normalize(planes(unit), IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)

    def embed(self, inputs: Tensor) -> Tensor:
        return self.network(inputs)


def _for_timm(theirs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    weights = {}
    for name, weight in theirs.items():
        if ".query." in name:
            weight = torch.cat(
                [theirs[name.replace("query", p)] for p in ("query", "key", "value")]
            )
        elif any(part in name for part in (".key.", ".value.", "mask_token")):
            continue
        for old, new in RENAMES.items():
            name = name.replace(old, new)
        weights[name] = weight
    grid = [INPUT_SIDE // PATCH] * 2
    weights["pos_embed"] = resample_abs_pos_embed(weights["pos_embed"], grid, antialias=False)
    return weights
