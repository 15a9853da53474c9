"""The discriminators, which judge a picture's pixels or frozen features against a caption."""

from collections.abc import Iterable, Sequence
from itertools import chain, islice, pairwise
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cafegan.config.schema import DiscriminatorConfig
from cafegan.models.centring import Centring, TextCentring
from cafegan.models.clip import VisionTower
from cafegan.models.codes import Codes, layout
from cafegan.models.layers import SLOPE, Conv, halve, leaky_relu
from cafegan.models.resnet import WIDTHS, Resnet

TEXT_SPREAD = 0.5
BATCHES_TO_CENTRE_ON = 16


class Discriminator(nn.Module):
    head: "Head | PatchHead"
    taps: tuple[int, ...] = ()
    """The ViT blocks whose patch tokens it reads. With none, it has its own `look`."""

    def look(self, images: Tensor) -> tuple[Tensor, ...]:
        return (images,)

    def measure(self, batches: Iterable[Tensor], text: Tensor) -> None:
        """Measure whatever it needs of the training photos and their captions."""

    def code(self, images: Tensor, levels: Sequence[Tensor], text: Tensor) -> Tensor:
        """The noise from which G should draw each of these photos."""
        raise NotImplementedError

    def features(self, levels: Sequence[Tensor]) -> list[Tensor]:
        """The trainable features at each scale. The head reads the last."""
        raise NotImplementedError

    def forward(self, levels: Sequence[Tensor], text: Tensor) -> Tensor:
        return per_sample(self.head(self.features(levels)[-1], text)[0])


def per_sample(logits: Tensor) -> Tensor:
    """A head gives one logit for a picture, or one for each of its patches."""
    return logits if logits.dim() == 1 else logits.flatten(1).mean(dim=1)


class ClipDiscriminator(Discriminator):
    def __init__(self, config: DiscriminatorConfig, text_width: int, vit: VisionTower) -> None:
        super().__init__()
        vit.require_blocks(max(config.taps) + 1)
        self.taps = config.taps
        width = config.project_to or vit.width
        self.projections = nn.ModuleList(
            Conv(vit.width, width, 1) if config.project_to else nn.Identity() for _ in config.taps
        )
        self.blocks = nn.ModuleList(ResidualBlock(width, width) for _ in config.taps[1:])
        self.level_gains = nn.ParameterList(torch.zeros(1) for _ in config.taps[1:])
        self.last = ResidualBlock(width, config.channels)
        self.head = Head(config, text_width, vit.grid, kernel=vit.grid // 2 + 1, padded=False)

    def features(self, levels: Sequence[Tensor]) -> list[Tensor]:
        x, *deeper = [project(x) for project, x in zip(self.projections, levels, strict=True)]
        scales = []
        for index, level in enumerate(deeper):
            x = self.blocks[index](x) + self.level_gains[index] * level
            scales.append(x)
        return [*scales, self.last(x)]


class PixelDiscriminator(Discriminator):
    """DF-GAN's. Each block halves the map, down to 4 x 4, and the first three double its width."""

    def __init__(self, config: DiscriminatorConfig, text_width: int, side: int) -> None:
        super().__init__()
        widths = [max(1, config.channels // 8)]
        while side > 4:
            side //= 2
            widths.append(max(1, config.channels // 2 ** max(0, 3 - len(widths))))
        widths[-1] = config.channels
        self.from_rgb = Conv(3, widths[0], 3)
        self.blocks = nn.Sequential(*(ResidualBlock(*w, halves=True) for w in pairwise(widths)))
        self.head = Head(config, text_width, side, kernel=3, padded=True)

    def features(self, levels: Sequence[Tensor]) -> list[Tensor]:
        return [self.blocks(self.from_rgb(levels[0]))]


class ResnetDiscriminator(Discriminator):
    """After Projected GAN (Sauer et al., 2021): a small judge for each stage of a frozen CNN."""

    head: "PatchHead"

    def __init__(
        self, config: DiscriminatorConfig, text_width: int, noise_width: int, resnet: Resnet
    ) -> None:
        super().__init__()
        self.resnet, width = resnet, config.head_channels
        self.centrings = nn.ModuleList(map(Centring, WIDTHS))
        # (kernel, stride) of two convolutions, which bring each stage to the side of the last.
        shapes = ((4, 2), (4, 2)), ((4, 2), (3, 1)), ((1, 1), (3, 1))
        self.judges = nn.ModuleList(
            nn.Sequential(
                Conv(inputs, width, first[0], stride=first[1]),
                nn.LeakyReLU(SLOPE),
                Conv(width, width, second[0], stride=second[1]),
                nn.LeakyReLU(SLOPE),
            )
            for inputs, (first, second) in zip(WIDTHS, shapes, strict=True)
        )
        self.head = PatchHead(len(WIDTHS), width, text_width)
        self.codes = Codes(WIDTHS[1:], text_width, noise_width)

    def look(self, images: Tensor) -> tuple[Tensor, ...]:
        levels = zip(self.centrings, self.resnet(images), strict=True)
        return tuple(centring(level) for centring, level in levels)

    def measure(self, batches: Iterable[Tensor], text: Tensor) -> None:
        first = list(islice(later := iter(batches), BATCHES_TO_CENTRE_ON))
        stages = zip(*map(self.resnet, first), strict=True)
        for centring, maps in zip(self.centrings, stages, strict=True):
            cast(Centring, centring).fit(torch.cat(maps))
        self.head.centring.fit(text)
        layouts = [layout(images, self.look(images)[1:]) for images in chain(first, later)]
        self.codes.fit(torch.cat(layouts), self.head.centring(text) / TEXT_SPREAD)

    def code(self, images: Tensor, levels: Sequence[Tensor], text: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            return self.codes(layout(images, levels[1:]), self.head.centring(text) / TEXT_SPREAD)

    def features(self, levels: Sequence[Tensor]) -> list[Tensor]:
        return [torch.stack([judge(x) for judge, x in zip(self.judges, levels, strict=True)], 1)]


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, halves: bool = False) -> None:
        super().__init__()
        self.halves = halves
        kernel, stride = (4, 2) if halves else (3, 1)
        self.conv1 = Conv(inputs, outputs, kernel, bias=False, stride=stride)
        self.conv2 = Conv(outputs, outputs, 3, bias=False)
        self.shortcut = Conv(inputs, outputs, 1) if inputs != outputs else nn.Identity()
        self.gain = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        residual = leaky_relu(self.conv2(leaky_relu(self.conv1(x))))
        # Pooling commutes with the 1x1 shortcut, which then has a quarter of the pixels.
        return self.shortcut(halve(x) if self.halves else x) + self.gain * residual


class Head(nn.Module):
    """Two convolutions over the features joined with the text, down to one logit."""

    coverage: Tensor

    def __init__(
        self, config: DiscriminatorConfig, text_width: int, side: int, kernel: int, padded: bool
    ) -> None:
        super().__init__()
        self.channels = config.channels
        joined = config.channels + text_width
        self.joint = Conv(joined, config.head_channels, kernel, bias=False, padded=padded)
        hidden_side = side if padded else side - kernel + 1
        self.logit = Conv(config.head_channels, 1, hidden_side, bias=False, padded=False)
        # For each tap of the kernel, the positions at which it meets the map and not padding.
        inside = F.unfold(torch.ones(1, 1, side, side), kernel, padding=kernel // 2 * padded)
        self.register_buffer("coverage", inside.view(-1, hidden_side, hidden_side), False)

    def forward(self, features: Tensor, *texts: Tensor) -> list[Tensor]:
        """A logit for each sample against each of `texts`, with the image's share done once."""
        # The text's large share cancels between real and fake, and half precision would lose the
        # image's beside it. The head is small, so float32 costs little.
        with torch.autocast(features.device.type, enabled=False):
            return self._logits(features.to(self.joint.weight.dtype), texts)

    def _logits(self, features: Tensor, texts: Sequence[Tensor]) -> list[Tensor]:
        image_weight, text_weight = self.joint.weight.tensor_split([self.channels], dim=1)
        image = F.conv2d(features.permute(0, 3, 1, 2), image_weight, padding=self.joint.padding)
        image = image.permute(0, 2, 3, 1)
        # The text is the same all over the map, so its share is a linear layer.
        text_weight = torch.einsum("oik,khw->ihwo", text_weight.flatten(2), self.coverage)
        shares = [(text @ text_weight.flatten(1)).view(image.shape) for text in texts]
        logit_weight = self.logit.weight[0].permute(1, 2, 0)
        return [(leaky_relu(image + share) * logit_weight).sum(dim=(1, 2, 3)) for share in shares]


class PatchHead(nn.Module):
    """A logit for each patch of each stage: its features along a direction that the text turns."""

    def __init__(self, stages: int, width: int, text_width: int) -> None:
        super().__init__()
        self.centring = TextCentring(text_width, TEXT_SPREAD)
        self.direction = nn.Linear(text_width, stages * width, bias=False)
        nn.init.zeros_(self.direction.weight)
        self.weight = nn.Parameter(torch.empty(stages, width).uniform_(-1, 1) / width**0.5)

    def forward(self, features: Tensor, *texts: Tensor) -> list[Tensor]:
        stages, width = self.weight.shape
        turns = [self.direction(self.centring(text)).view(-1, stages, width) for text in texts]
        directions = [self.weight + turn / width**0.5 for turn in turns]
        return [(features * d[:, :, None, None]).sum(dim=-1) for d in directions]
