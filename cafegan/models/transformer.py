"""CLIP's transformer block, frozen, and cheaper than a trainable one."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cafegan.models import cpu
from cafegan.models.cpu.linear import frozen_linear

QUICK_GELU = 1.702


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
        linear = frozen_linear if cpu.suits(x) else F.linear
        return linear(x, self.weight, self.bias)


class FrozenNorm(Frozen):
    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x.to(self.weight.dtype), self.weight.shape, self.weight, self.bias)


def round_frozen_weights(network: nn.Module, dtype: torch.dtype) -> None:
    """Once, for a network that runs only under autocast, which would round them at every call."""
    for module in network.modules():
        if isinstance(module, FrozenLinear):
            module.to(dtype)


def layer(weights: Mapping[str, Tensor], prefix: str) -> tuple[Tensor, Tensor]:
    return weights[prefix + "weight"], weights[prefix + "bias"]


class Block(nn.Module):
    def __init__(
        self, weights: Mapping[str, Tensor], prefix: str, heads: int, quick_gelu: bool, causal: bool
    ) -> None:
        super().__init__()
        self.heads, self.causal = heads, causal
        self.activation = nn.SiLU() if quick_gelu else nn.GELU()
        self.attention_norm = FrozenNorm(*layer(weights, f"{prefix}.ln_1."))
        self.attention_in = FrozenLinear(*layer(weights, f"{prefix}.attn.in_proj_"))
        self.attention_out = FrozenLinear(*layer(weights, f"{prefix}.attn.out_proj."))
        # QuickGELU is silu(1.702 h) / 1.702. Folded into the small tensors, it takes one pass.
        self.gain = gain = QUICK_GELU if quick_gelu else 1.0
        self.mlp_norm = FrozenNorm(*(gain * t for t in layer(weights, f"{prefix}.ln_2.")))
        widening, narrowing = (layer(weights, f"{prefix}.mlp.{n}.") for n in ("c_fc", "c_proj"))
        self.mlp_in = FrozenLinear(widening[0], gain * widening[1])
        self.mlp_out = FrozenLinear(narrowing[0], gain * narrowing[1])

    def forward(self, tokens: Tensor, keep: int | None = None) -> Tensor:
        """All tokens are attended to, but only the first `keep` are computed and returned."""
        projected = self.attention_in(self.attention_norm(tokens))
        parts = projected.unflatten(-1, (3, self.heads, -1)).unbind(2)
        query, key, value = (part.transpose(1, 2) for part in parts)
        if keep is not None:
            tokens, query = tokens[:, :keep], query[:, :, :keep]
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=self.causal)
        tokens = tokens + self.attention_out(attended.transpose(1, 2).flatten(2))
        hidden = self.activation(self.mlp_in(self.mlp_norm(tokens)))
        return torch.add(tokens, self.mlp_out(hidden), alpha=1 / self.gain)
