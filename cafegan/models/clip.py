"""The frozen CLIP: open_clip's weights and tokenizer, with only the arithmetic that we need."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from itertools import compress
from typing import Any

import open_clip
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cafegan.config.schema import ClipConfig
from cafegan.errors import UserError, unknown
from cafegan.models.pixels import resized
from cafegan.models.transformer import Block, Frozen, FrozenLinear, FrozenNorm, layer
from cafegan.pretrained import download, read_weights

RANDOM = "random"
CAPTIONS_AT_ONCE = 128
# For tests of everything but the model. It has only random weights.
TOY = "toy"
TOY_LAYOUT = {
    "embed_dim": 32,
    "vision_cfg": {"image_size": 64, "layers": 3, "width": 32, "head_width": 16, "patch_size": 32},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 1},
}


class Clip:
    """One set of CLIP weights, from which towers are made."""

    def __init__(self, config: ClipConfig) -> None:
        self.config = config
        self.layout = _layout(config.name)
        self.name = f"{config.name}/{config.pretrained}"
        self.embedding_width: int = self.layout["embed_dim"]

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        return _weights(self.config)

    def vision(self, **changes: Any) -> "VisionTower":
        """The image tower, with the model's input settings unless `changes` replace them."""
        return VisionTower(self.weights, self.layout, self.config.model_copy(update=changes))

    def native_vision(self, preprocessing: str = "clip") -> "VisionTower":
        """The image tower at the size that CLIP was trained on, for judging pictures."""
        side = self.layout["vision_cfg"]["image_size"]
        return self.vision(image_size=side, preprocessing=preprocessing)

    def text(self) -> "TextTower":
        return TextTower(self)


class VisionTower(nn.Module):
    def __init__(
        self, weights: Mapping[str, Tensor], layout: Mapping[str, Any], config: ClipConfig
    ) -> None:
        super().__init__()
        shape = layout["vision_cfg"]
        self.patch: int = shape["patch_size"]
        self.width: int = shape["width"]
        self.image_size = config.image_size
        self.as_galip = config.preprocessing == "galip"
        self.grid, remainder = divmod(config.image_size, self.patch)
        if remainder:
            raise UserError(f"--model.clip.image-size must be a multiple of {self.patch}.")

        mean, std = torch.tensor(_colour_statistics(config))
        scale, shift = (0.25, 0.75) if self.as_galip else (0.5, 0.5)
        self.colours = Frozen(torch.stack([scale / std, (shift - mean) / std]))
        self.patches = FrozenLinear(weights["visual.conv1.weight"].permute(0, 2, 3, 1).flatten(1))
        self.class_token = Frozen(weights["visual.class_embedding"])
        self.positions = Frozen(_resized(weights["visual.positional_embedding"], self.grid))
        self.first_norm = FrozenNorm(*layer(weights, "visual.ln_pre."))
        heads = self.width // shape.get("head_width", 64)
        self.blocks = _blocks(weights, "visual.", shape["layers"], heads, layout, causal=False)
        self.last_norm = FrozenNorm(*layer(weights, "visual.ln_post."))
        self.projection = Frozen(weights["visual.proj"])

    def forward(
        self, images: Tensor, taps: Sequence[int] = (), embed: bool = False
    ) -> tuple[tuple[Tensor, ...], Tensor | None]:
        """Patch tokens after each tapped block and, if asked for, the embedding. Stops early."""
        tokens = self._tokens(self.patches(self._patches(images)))
        depth = len(self.blocks) if embed else max(taps) + 1
        levels = []
        for index in range(depth):
            only_class_token = index == depth - 1 and index not in taps
            tokens = self.blocks[index](tokens, 1 if only_class_token else None)
            if index in taps:
                levels.append(self._as_map(tokens))
        embedding = self.last_norm(tokens[:, 0]) @ self.projection.weight if embed else None
        return tuple(levels), embedding

    def adapt(self, features: Tensor, prompts: Mapping[int, Tensor], depth: int) -> Tensor:
        """Treat a feature map as patch tokens. A block's prompt token lasts for that block."""
        tokens = self._tokens(features)
        length = tokens.shape[1]
        for index in range(depth):
            if index in prompts:
                tokens = self.blocks[index](torch.cat([tokens, prompts[index][:, None]], 1), length)
            else:
                tokens = self.blocks[index](tokens, None)
        return self._as_map(tokens)

    def require_blocks(self, count: int) -> None:
        if count > len(self.blocks):
            raise UserError(
                f"The model needs {count} ViT blocks and this CLIP has {len(self.blocks)}. Lower "
                "--model.generator.adapter-blocks or --model.discriminator.taps."
            )

    def _patches(self, images: Tensor) -> Tensor:
        mode = "nearest" if self.as_galip else "bicubic"
        images = resized(images, self.image_size, mode, antialias=not self.as_galip)
        images = images * self.colours.weight[0] + self.colours.weight[1]
        squares = images.reshape(-1, self.grid, self.patch, self.grid, self.patch * 3)
        return squares.transpose(2, 3).flatten(3)

    def _tokens(self, features: Tensor) -> Tensor:
        class_token = self.class_token.weight.expand(len(features), 1, -1)
        tokens = torch.cat([class_token, features.flatten(1, 2)], dim=1)
        return self.first_norm(tokens + self.positions.weight)

    def _as_map(self, tokens: Tensor) -> Tensor:
        return tokens[:, 1:].unflatten(1, (self.grid, self.grid)).contiguous()


class TextTower(nn.Module):
    def __init__(self, clip: Clip) -> None:
        super().__init__()
        weights, layout, shape = clip.weights, clip.layout, clip.layout["text_cfg"]
        self.name, self.identity = clip.config.name, clip.name
        self.tensors: dict[str, Tensor] = {}
        """What a model must store of it: nothing."""
        self.words = Frozen(weights["token_embedding.weight"])
        self.positions = Frozen(weights["positional_embedding"])
        self.blocks = _blocks(weights, "", shape["layers"], shape["heads"], layout, causal=True)
        self.last_norm = FrozenNorm(*layer(weights, "ln_final."))
        self.projection = Frozen(weights["text_projection"])

    @property
    def tokenize(self) -> Callable[[list[str]], Tensor]:
        return _tokenizer(self.name)

    def forward(self, tokens: Tensor) -> Tensor:
        x = F.embedding(tokens, self.words.weight) + self.positions.weight[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x)
        last = x[torch.arange(len(x), device=x.device), _ends(tokens)]
        return self.last_norm(last) @ self.projection.weight

    def omissions(self, prompts: Sequence[str]) -> list[str]:
        """A sentence for each prompt that fills CLIP's context, and so loses its end."""
        cut = compress(prompts, too_long(prompts, self.name))
        return [f"CLIP reads about 75 words and ignores the rest of: {p[:60]}..." for p in cut]

    @torch.no_grad()
    def encode(self, captions: Sequence[str]) -> Tensor:
        """Embeddings, on the CPU. Attention is causal, so padding can be cut off unread."""
        rows = {caption: row for row, caption in enumerate(dict.fromkeys(captions))}
        tokens = self.tokenize(list(rows))
        lengths = _ends(tokens) + 1
        embeddings = torch.empty(len(rows), self.projection.weight.shape[1])
        for chosen in lengths.argsort(stable=True).split(CAPTIONS_AT_ONCE):
            cut = tokens[chosen, : int(lengths[chosen].max())]
            embeddings[chosen] = self(cut.to(self.words.weight.device)).cpu()
        return embeddings[[rows[caption] for caption in captions]]


def too_long(captions: Sequence[str], name: str = ClipConfig().name) -> list[bool]:
    tokens = _tokenizer(name)(list(captions))
    return (_ends(tokens) == tokens.shape[1] - 1).tolist()


@cache
def _tokenizer(name: str) -> Callable[[list[str]], Tensor]:
    return _tokenizer(ClipConfig().name) if name == TOY else open_clip.get_tokenizer(name)


def _ends(tokens: Tensor) -> Tensor:
    # The end-of-text token has the highest id.
    return tokens.argmax(dim=1)


def _blocks(
    weights: Mapping[str, Tensor],
    tower: str,
    count: int,
    heads: int,
    layout: Mapping[str, Any],
    causal: bool,
) -> nn.ModuleList:
    quick_gelu = layout.get("quick_gelu", False)
    return nn.ModuleList(
        Block(weights, f"{tower}transformer.resblocks.{index}", heads, quick_gelu, causal)
        for index in range(count)
    )


def _resized(positions: Tensor, grid: int) -> Tensor:
    side = round((len(positions) - 1) ** 0.5)
    if side == grid:
        return positions
    square = positions[1:].T.reshape(1, -1, side, side)
    resized = F.interpolate(square, grid, mode="bicubic", antialias=True)
    return torch.cat([positions[:1], resized[0].flatten(1).T])


def _colour_statistics(config: ClipConfig) -> list[Sequence[float]]:
    own = config.preprocessing == "clip"
    source = open_clip.get_pretrained_cfg(config.name, config.pretrained) if own else {}
    return [
        source.get("mean", open_clip.OPENAI_DATASET_MEAN),
        source.get("std", open_clip.OPENAI_DATASET_STD),
    ]


def _layout(name: str) -> dict[str, Any]:
    if name == TOY:
        return TOY_LAYOUT
    # Later families change the block itself, and would load without error but compute wrongly.
    plain = [
        f"ViT-{shape}{activation}"
        for shape in ("B-32", "B-16", "L-14")
        for activation in ("", "-quickgelu")
    ]
    if name not in plain:
        raise unknown("CLIP model", name, plain)
    return dict(open_clip.get_model_config(name))


def _weights(config: ClipConfig) -> dict[str, Tensor]:
    if config.pretrained == RANDOM:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return dict(open_clip.CLIP(**_layout(config.name)).state_dict())
    source = open_clip.get_pretrained_cfg(config.name, config.pretrained)
    if not source.get("hf_hub"):
        tags = open_clip.list_pretrained_tags_by_model(config.name)
        raise unknown("CLIP weights", config.pretrained, [*tags, RANDOM])
    if source.get("quick_gelu", False) != config.name.endswith("-quickgelu"):
        raise UserError(
            f"The weights '{config.pretrained}' were trained with another activation than "
            f"{config.name} has. Add or remove '-quickgelu' in --model.clip.name."
        )
    path = download(source["hf_hub"].rstrip("/"), "open_clip_model.safetensors")
    return {name: weight.float() for name, weight in read_weights(path).items()}
