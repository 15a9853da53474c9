"""The features behind `fid-galip`: torchvision's Inception v3, fed as GALIP and DF-GAN feed it."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models import Inception3

from cafegan.pretrained import download, read_weights

NETWORK = "timm/inception_v3.tv_in1k"
INPUT_SIDE = 299
FEATURES = 2048


def inception_weights() -> Path:
    return download(NETWORK, "model.safetensors")


class GalipInception(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        with torch.device("meta"):
            # `transform_input` expects normalised input. The papers' code gives it [0, 1], and
            # their scores depend on that.
            network = Inception3(aux_logits=False, transform_input=True, init_weights=False)
        network.load_state_dict(read_weights(inception_weights()), assign=True)
        network.fc = nn.Identity()
        self.network = network.to(memory_format=torch.channels_last)
        self.eval().requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        unit = (images.permute(0, 3, 1, 2) + 1) / 2
        resized = F.interpolate(unit, INPUT_SIDE, mode="bilinear", align_corners=False)
        features: Tensor = self.network(resized)
        return features
