"""Giving a generator another's weights, so that it draws the same pictures with more parts."""

from collections.abc import Mapping

import torch
from torch import Tensor

from cafegan.models.blocks import CoordinateAttention, FusionBlock
from cafegan.models.generator import Generator


@torch.no_grad()
def warm_start(generator: Generator, weights: Mapping[str, Tensor]) -> None:
    """`generator` is new, so its projection, if `weights` lack one, is still the identity."""
    stem = torch.zeros_like(generator.stem.weight)  # Columns for the text, if new, start at zero.
    stem[:, : weights["stem.weight"].shape[1]] = weights["stem.weight"]
    new = generator.load_state_dict({**weights, "stem.weight": stem}, strict=False).missing_keys
    for name, attention in generator.named_modules():
        if not isinstance(attention, CoordinateAttention) or f"{name}.squeeze.weight" not in new:
            continue
        # Each gate is then 1/2 everywhere, and the convolution beside them makes up the 1/4.
        attention.row_gate.weight.zero_()
        attention.column_gate.weight.zero_()
        block_name, _, stage = name.rpartition(".attention")
        block = generator.get_submodule(block_name)
        block.get_parameter(f"conv{stage}.weight").mul_(4)
        if isinstance(block, FusionBlock):  # There the attention follows the convolution.
            block.get_parameter(f"conv{stage}.bias").mul_(4)
