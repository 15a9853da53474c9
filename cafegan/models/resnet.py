"""The first three stages of a frozen ImageNet ResNet-18, for a discriminator to look through."""

from collections.abc import Mapping
from math import ceil

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights
from torchvision.models import resnet18

from cafegan.models.pixels import resized
from cafegan.models.transformer import Frozen, layer
from cafegan.pretrained import download, read_weights

NETWORK = "timm/resnet18.a1_in1k"
WIDTHS, STRIDE = (64, 128, 256), 16
IMAGENET_COLOURS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def resnet_weights(pretrained: bool) -> Mapping[str, Tensor]:
    if pretrained:
        return read_weights(download(NETWORK, "model.safetensors"))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return dict(resnet18().state_dict())


class Resnet(nn.Module):
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        mean, std = torch.tensor(IMAGENET_COLOURS)
        self.colours = Frozen(torch.stack([0.5 / std, (0.5 - mean) / std]))
        self.stem = _Conv(weights, "conv1", "bn1", stride=2)
        self.stages = nn.ModuleList(
            nn.Sequential(_Block(weights, f"layer{n}.0."), _Block(weights, f"layer{n}.1."))
            for n in range(1, len(WIDTHS) + 1)
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        """Maps of a quarter, an eighth and a sixteenth of the side."""
        images = resized(images, STRIDE * ceil(images.shape[1] / STRIDE))
        x = (images * self.colours.weight[0] + self.colours.weight[1]).permute(0, 3, 1, 2)
        x, levels = F.max_pool2d(self.stem(x), 3, 2, 1).relu_(), []
        for stage in self.stages:
            x = stage(x)
            levels.append(x.permute(0, 2, 3, 1))
        return levels


class _Conv(Frozen):
    """With its batch norm folded in."""

    def __init__(self, weights: Mapping[str, Tensor], conv: str, norm: str, stride: int) -> None:
        mean, variance = weights[f"{norm}.running_mean"], weights[f"{norm}.running_var"]
        weight, bias = fuse_conv_bn_weights(
            weights[f"{conv}.weight"], None, mean, variance, 1e-5, *layer(weights, f"{norm}.")
        )
        super().__init__(weight.data.contiguous(memory_format=torch.channels_last), bias.data)
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weight, self.bias, self.stride, self.weight.shape[-1] // 2)


class _Block(nn.Module):
    def __init__(self, weights: Mapping[str, Tensor], at: str) -> None:
        super().__init__()
        halves, down = f"{at}downsample.0.weight" in weights, f"{at}downsample."
        self.conv1 = _Conv(weights, f"{at}conv1", f"{at}bn1", stride=2 if halves else 1)
        self.conv2 = _Conv(weights, f"{at}conv2", f"{at}bn2", stride=1)
        self.shortcut = _Conv(weights, f"{down}0", f"{down}1", 2) if halves else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu_(self.conv2(F.relu_(self.conv1(x))) + self.shortcut(x))
