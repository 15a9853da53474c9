"""The discriminator, which judges frozen CLIP features at several depths against a caption."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cafegan.config.schema import DiscriminatorConfig
from cafegan.models.clip import VisionTower
from cafegan.models.layers import Conv, leaky_relu


class Discriminator(nn.Module):
    def __init__(self, config: DiscriminatorConfig, vit: VisionTower) -> None:
        super().__init__()
        vit.require_blocks(max(config.taps) + 1)
        width = config.project_to or vit.width
        self.projections = nn.ModuleList(
            Conv(vit.width, width, 1) if config.project_to else nn.Identity() for _ in config.taps
        )
        self.blocks = nn.ModuleList(ResidualBlock(width, width) for _ in config.taps[1:])
        self.level_gains = nn.ParameterList(torch.zeros(1) for _ in config.taps[1:])
        self.last = ResidualBlock(width, config.channels)
        self.head = Head(config, vit)

    def features(self, levels: Sequence[Tensor]) -> list[Tensor]:
        """The trainable features at each scale. The head reads the last."""
        x, *deeper = [project(x) for project, x in zip(self.projections, levels, strict=True)]
        scales = []
        for index, level in enumerate(deeper):
            x = self.blocks[index](x) + self.level_gains[index] * level
            scales.append(x)
        return [*scales, self.last(x)]

    def forward(self, levels: Sequence[Tensor], text: Tensor) -> Tensor:
        return self.head(self.features(levels)[-1], text)[0]


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv1 = Conv(inputs, outputs, 3, bias=False)
        self.conv2 = Conv(outputs, outputs, 3, bias=False)
        self.shortcut = Conv(inputs, outputs, 1) if inputs != outputs else nn.Identity()
        self.gain = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        residual = leaky_relu(self.conv2(leaky_relu(self.conv1(x))))
        return self.shortcut(x) + self.gain * residual


class Head(nn.Module):
    """Two unpadded convolutions over the features joined with the text, down to one logit."""

    def __init__(self, config: DiscriminatorConfig, vit: VisionTower) -> None:
        super().__init__()
        kernel = vit.grid // 2 + 1
        self.channels = config.channels
        joined = config.channels + vit.embedding_width
        self.joint = Conv(joined, config.head_channels, kernel, bias=False, padded=False)
        self.logit = Conv(config.head_channels, 1, vit.grid - kernel + 1, bias=False, padded=False)

    def forward(self, features: Tensor, *texts: Tensor) -> list[Tensor]:
        """A logit for each sample against each of `texts`, with the image's share done once."""
        image_weight, text_weight = self.joint.weight.tensor_split([self.channels], dim=1)
        image = torch.conv2d(features.permute(0, 3, 1, 2), image_weight).permute(0, 2, 3, 1)
        # The text is the same all over the window, so its share is a linear layer.
        text_weight = text_weight.sum(dim=(2, 3)).T
        logit_weight = self.logit.weight[0].permute(1, 2, 0)
        hidden = [leaky_relu(image + (text @ text_weight)[:, None, None]) for text in texts]
        return [(h * logit_weight).sum(dim=(1, 2, 3)) for h in hidden]
