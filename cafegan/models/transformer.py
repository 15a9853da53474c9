"""CLIP's transformer block, frozen, and cheaper than a trainable one."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Frozen(nn.Module):
    """A weight and a bias that follow `.to()`, but that no optimiser or checkpoint sees."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.register_buffer("weight", weight, persistent=False)
        self.register_buffer("bias", bias, persistent=False)


class FrozenLinear(Frozen):
    def forward(self, x: Tensor) -> Tensor:
        if x.device.type != "cpu":
            return F.linear(x, self.weight, self.bias)
        # As a 1x1 convolution the product goes to oneDNN, twice as fast as MKL on an AMD CPU.
        column = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
        product = F.conv2d(column, self.weight[:, :, None, None], self.bias)
        return product.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


class FrozenNorm(Frozen):
    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x.to(self.weight.dtype), self.weight.shape, self.weight, self.bias)


def layer(weights: Mapping[str, Tensor], prefix: str) -> tuple[Tensor, Tensor]:
    return weights[prefix + "weight"], weights[prefix + "bias"]


class Block(nn.Module):
    def __init__(
        self, weights: Mapping[str, Tensor], prefix: str, heads: int, quick_gelu: bool, causal: bool
    ) -> None:
        super().__init__()
        self.heads, self.quick_gelu, self.causal = heads, quick_gelu, causal
        self.attention_norm = FrozenNorm(*layer(weights, f"{prefix}.ln_1."))
        self.attention_in = FrozenLinear(*layer(weights, f"{prefix}.attn.in_proj_"))
        self.attention_out = FrozenLinear(*layer(weights, f"{prefix}.attn.out_proj."))
        self.mlp_norm = FrozenNorm(*layer(weights, f"{prefix}.ln_2."))
        self.mlp_in = FrozenLinear(*layer(weights, f"{prefix}.mlp.c_fc."))
        self.mlp_out = FrozenLinear(*layer(weights, f"{prefix}.mlp.c_proj."))

    def forward(self, tokens: Tensor, keep: int | None = None) -> Tensor:
        """All tokens are attended to, but only the first `keep` are computed and returned."""
        projected = self.attention_in(self.attention_norm(tokens))
        parts = projected.unflatten(-1, (3, self.heads, -1)).unbind(2)
        query, key, value = (part.transpose(1, 2) for part in parts)
        if keep is not None:
            tokens, query = tokens[:, :keep], query[:, :, :keep]
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=self.causal)
        tokens = tokens + self.attention_out(attended.transpose(1, 2).flatten(2))
        hidden = self.mlp_in(self.mlp_norm(tokens))
        hidden = hidden * torch.sigmoid(1.702 * hidden) if self.quick_gelu else F.gelu(hidden)
        return tokens + self.mlp_out(hidden)
