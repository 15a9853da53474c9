"""The generator: F-module, frozen ViT adapter, G-module."""

import copy
from math import ceil
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cafegan.config.schema import GeneratorConfig
from cafegan.errors import UserError
from cafegan.models.blocks import FusionBlock, NormalisedUpBlock, UpBlock
from cafegan.models.centring import TextCentring
from cafegan.models.clip import VisionTower
from cafegan.models.layers import SLOPE, Conv

ADAPTER_GAIN = 0.1


class Generator(nn.Module):
    def __init__(self, config: GeneratorConfig, text_width: int, vit: VisionTower | None) -> None:
        """Without `vit` there is no F-module, and the first layer feeds the up blocks."""
        super().__init__()
        self.config, self.text_width = config, text_width
        condition_width, affine_width = config.noise_width + text_width, config.affine_width
        self.grid = vit.grid if vit else ceil(config.resolutions[0] / 2)
        if config.resolutions[0] < self.grid:
            raise UserError(
                f"--model.generator.resolutions must start at CLIP's grid, {self.grid}, or above."
            )

        spread = config.text_spread
        self.centring = TextCentring(text_width, spread) if spread else None
        self.projection = _identity(text_width) if config.project_text else nn.Identity()
        stem_width = condition_width if config.text_in_stem else config.noise_width
        stem_channels = config.fusion_channels if vit else config.channels[0]
        self.stem = nn.Linear(stem_width, stem_channels * self.grid**2)
        self.fusion = nn.ModuleList(
            FusionBlock(condition_width, stem_channels, affine_width, config.fusion_attention)
            for _ in range(config.fusion_blocks if vit else 0)
        )
        self.adapter = Adapter(config, condition_width, vit) if vit else None
        inputs = (config.channels[0], *config.channels[:-1])
        self.up = nn.ModuleList(
            UpBlock(condition_width, *shape, affine_width, config.up_attention)
            if config.up_block == "plain"
            else NormalisedUpBlock(condition_width, *shape, affine_width)
            for shape in zip(inputs, config.channels, config.resolutions, strict=True)
        )
        self.to_rgb = Conv(config.channels[-1], 3, 3)
        self.bound = nn.Tanh() if config.tanh else nn.Identity()

    def forward(self, noise: Tensor, text: Tensor, bounded: bool = True) -> Tensor:
        """Images that aim for [-1, 1]. Without the tanh, nothing bounds them."""
        text = self.centring(text) if self.centring else text
        condition = torch.cat([noise, self.projection(text)], dim=1)
        x = self.stem(condition if self.config.text_in_stem else noise)
        x = x.unflatten(1, (-1, self.grid, self.grid)).permute(0, 2, 3, 1).contiguous()
        for block in (*self.fusion, *filter(None, [self.adapter]), *self.up):
            x = block(x, condition)
        x = self.to_rgb(F.leaky_relu_(x, SLOPE))
        return self.bound(x) if bounded else x

    def copy(self) -> Self:
        """An independent generator that shares only the frozen ViT."""
        return copy.deepcopy(self, {id(self.adapter.vit): self.adapter.vit} if self.adapter else {})


class Adapter(nn.Module):
    """Passes the F-module's map through CLIP's frozen ViT, steered by prompt tokens."""

    def __init__(self, config: GeneratorConfig, condition_width: int, vit: VisionTower) -> None:
        super().__init__()
        vit.require_blocks(config.adapter_blocks)
        self.depth, self.prompt_blocks = config.adapter_blocks, config.prompt_blocks
        # 5x5 at the paper's size. On a smaller grid the outer taps would only meet padding.
        kernel = min(5, 2 * vit.grid - 1)
        self.to_tokens = Conv(config.fusion_channels, vit.width, kernel)
        self.prompts = nn.Linear(condition_width, len(self.prompt_blocks) * vit.width)
        self.vit = vit
        self.from_tokens = Conv(vit.width, config.channels[0], kernel)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        tokens = self.prompts(condition).split(self.vit.width, dim=1)
        prompts = dict(zip(self.prompt_blocks, tokens, strict=True))
        x = self.to_tokens(x)
        return self.from_tokens(x + ADAPTER_GAIN * self.vit.adapt(x, prompts, self.depth))


def _identity(width: int) -> nn.Linear:
    projection = nn.Linear(width, width)
    nn.init.eye_(projection.weight)
    nn.init.zeros_(projection.bias)
    return projection
