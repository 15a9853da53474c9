"""The models' equations in plain eager PyTorch, with none of the product's savings.

This is the reference for both time and gradients. It starts from the product's weights, and does
the work that the public code does: every CLIP pass whole and with gradients, captions
encoded at each step, each affine MLP on its own, and maps enlarged before anything acts on them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import open_clip
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cafegan.config.schema import Config
from cafegan.models.clip import Clip
from cafegan.models.networks import Networks


class Inputs(NamedTuple):
    images: Tensor
    """(batch, 3, height, width) in [-1, 1]."""
    tokens: Tensor
    noise: Tensor


def mlps_in(name: str) -> int:
    return 2 if ".fuses." in name else 4 if ".fuse" in name else 1


class Weights:
    """Copies of a network's parameters, with each stack of affine MLPs taken apart."""

    def __init__(self, network: nn.Module) -> None:
        self.shapes = {name: p.shape for name, p in network.named_parameters()}
        self.pieces = {
            name: [
                piece.clone(memory_format=torch.contiguous_format).requires_grad_()
                for piece in parameter.detach().chunk(mlps_in(name))
            ]
            for name, parameter in network.named_parameters()
        }

    def __getitem__(self, name: str) -> Tensor:
        return self.pieces[name][0]

    def get(self, name: str) -> Tensor | None:
        return self[name] if name in self.pieces else None

    def all(self) -> list[Tensor]:
        return [piece for pieces in self.pieces.values() for piece in pieces]

    def gradients(self) -> dict[str, Tensor]:
        return {name: torch.cat([p.grad for p in pieces]) for name, pieces in self.pieces.items()}

    def linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self[f"{name}.weight"], self.get(f"{name}.bias"))

    def conv(self, name: str, x: Tensor, padded: bool = True, stride: int = 1) -> Tensor:
        """A convolution, or nothing where the model has no such layer."""
        weight = self.get(f"{name}.weight")
        if weight is None:
            return x
        padding = (weight.shape[-1] - 1) // 2 if padded else 0
        return F.conv2d(x, weight, self.get(f"{name}.bias"), stride, padding)


def leaky(x: Tensor) -> Tensor:
    return F.leaky_relu(x, 0.2, inplace=True)


def open_clip_model(clip: Clip) -> nn.Module:
    """open_clip's own model, with the same weights."""
    shape = clip.layout["vision_cfg"] | {"image_size": clip.config.image_size}
    model = open_clip.CLIP(**clip.layout | {"vision_cfg": shape})
    weights = dict(clip.weights)
    open_clip.model.resize_pos_embed(weights, model)
    model.load_state_dict(weights)
    return model.eval().requires_grad_(False)


class Textbook:
    def __init__(self, networks: Networks, clip_model: nn.Module, config: Config) -> None:
        self.config, self.clip = config, clip_model
        self.g, self.d = Weights(networks.generator), Weights(networks.discriminator)
        self.on_pixels = config.model.discriminator.reads == "pixels"
        self.device = self.g.all()[0].device
        betas = config.optim.beta1, config.optim.beta2
        self.adam_g = torch.optim.Adam(self.g.all(), config.optim.lr_g, betas)
        self.adam_d = torch.optim.Adam(self.d.all(), config.optim.lr_d, betas)
        self.fp16 = config.precision == "fp16"
        self.scaler_g, self.scaler_d = (
            torch.amp.GradScaler(self.device.type, enabled=self.fp16) for _ in "gd"
        )
        self.gradients: dict[str, Tensor] | None = None
        """Set to a dict to have each step fill it in."""

    def step(self, inputs: Inputs) -> dict[str, Tensor]:
        loss = self.config.loss
        self.adam_d.zero_grad()
        with self.autocast():
            with torch.no_grad():
                text = self.clip.encode_text(inputs.tokens).to(inputs.noise.dtype)
            text.requires_grad_()
            real = self.perceive(inputs.images.clone().requires_grad_())
            real_scales = self.features(real)
            on_real = self.logit(real_scales[-1], text)
            on_mismatch = self.logit(real_scales[-1], text.detach().roll(-1, dims=0))
            images = self.generate(inputs.noise, text)
            needs_clip = loss.similarity_weight or not self.on_pixels
            fake, fake_embedding = self.see(images) if needs_clip else (None, None)
            fake = images if self.on_pixels else fake
            fake_scales = self.features(fake.detach())
            on_fake = self.logit(fake_scales[-1], text)

        gradients = torch.autograd.grad(on_real.sum(), (real, text), create_graph=True)
        gradients = [gradient.flatten(1).to(text.dtype) for gradient in gradients]
        if loss.penalty_norm == "sum":
            norm = gradients[0].norm(dim=1) + gradients[1].norm(dim=1)
        else:
            norm = torch.cat(gradients, dim=1).norm(dim=1)
        loss_d = (
            F.relu(1 - on_real).mean()
            + (F.relu(1 + on_fake).mean() + F.relu(1 + on_mismatch).mean()) / 2
            + loss.penalty_weight * (norm**loss.penalty_power).mean()
        )
        if loss.regulariser_weight:
            for r, f in zip(real_scales, fake_scales, strict=True):
                loss_d = loss_d + loss.regulariser_weight * ((r - f) ** 2).mean()
        self._update("d", loss_d, self.d, self.adam_d, self.scaler_d)

        self.adam_g.zero_grad()
        with self.autocast():
            loss_g = -self.logit(self.features(fake)[-1], text).mean()
            if needs_clip:
                similarity = F.cosine_similarity(fake_embedding, text).mean()
                loss_g = loss_g - loss.similarity_weight * similarity
            if loss.range_weight:
                loss_g = loss_g + loss.range_weight * (images - images.clamp(-2, 2)).abs().mean()
        self._update("g", loss_g, self.g, self.adam_g, self.scaler_g)
        return {"loss/d": loss_d.detach(), "loss/g": loss_g.detach()}

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.float16, enabled=self.fp16)

    def _update(
        self,
        name: str,
        loss: Tensor,
        weights: Weights,
        adam: torch.optim.Adam,
        scaler: torch.amp.GradScaler,
    ) -> None:
        scaler.scale(loss).backward()
        if self.gradients is not None:
            self.gradients |= {f"{name}/{key}": g for key, g in weights.gradients().items()}
        scaler.step(adam)
        scaler.update()

    def generate(self, noise: Tensor, text: Tensor) -> Tensor:
        g, shape = self.g, self.config.model.generator
        if shape.project_text:
            text = g.linear("projection", text)
        c = torch.cat([noise, text], dim=1)
        x = g.linear("stem", c if shape.text_in_stem else noise)
        if shape.f_module:
            x = self.f_module(x.view(len(x), -1, *self.clip.visual.grid_size), c)
        else:
            x = x.view(len(x), shape.channels[0], shape.resolutions[0] // 2, -1)
        block = self.up_block if shape.up_block == "plain" else self.normalised_up_block
        for n, side in enumerate(shape.resolutions):
            x = block(f"up.{n}", x, c, side)
        x = g.conv("to_rgb", leaky(x))
        return x.tanh() if shape.tanh else x

    def f_module(self, x: Tensor, c: Tensor) -> Tensor:
        g, shape = self.g, self.config.model.generator
        for n in range(shape.fusion_blocks):
            h = x
            for stage in "12":
                h = self.attend(
                    f"fusion.{n}.attention{stage}", g.conv(f"fusion.{n}.conv{stage}", h)
                )
                h = self.fuse(f"fusion.{n}.fuse{stage}", h, c)
            x = x + h

        x = g.conv("adapter.to_tokens", x)
        prompts = g.linear("adapter.prompts", c).view(len(x), len(shape.prompt_blocks), -1)
        tokens = self.tokens(x)
        for n, block in enumerate(self.clip.visual.transformer.resblocks[: shape.adapter_blocks]):
            if n in shape.prompt_blocks:
                prompt = prompts[:, shape.prompt_blocks.index(n), None]
                tokens = block(torch.cat([tokens, prompt], dim=1))[:, :-1]
            else:
                tokens = block(tokens)
        return g.conv("adapter.from_tokens", x + 0.1 * self.as_map(tokens))

    def up_block(self, name: str, x: Tensor, c: Tensor, side: int) -> Tensor:
        g, large = self.g, F.interpolate(x, side)
        if self.config.model.generator.up_attention:  # It is defined on the smaller map.
            h = self.attend(f"{name}.attention1", self.fuse(f"{name}.fuse1", x, c))
            h = F.interpolate(h, side)
        else:
            h = self.fuse(f"{name}.fuse1", large, c)
        h = self.fuse(f"{name}.fuse2", g.conv(f"{name}.conv1", h), c)
        h = g.conv(f"{name}.conv2", self.attend(f"{name}.attention2", h))
        return g.conv(f"{name}.shortcut", large) + h

    def normalised_up_block(self, name: str, x: Tensor, c: Tensor, side: int) -> Tensor:
        h = large = F.interpolate(x, side)
        for n in range(4):
            # Only a whole multiple of the side leaves the batch's statistics as they were.
            uneven = n == 0 and side % x.shape[-1]
            h = F.batch_norm(x if uneven else h, None, None, training=True)
            h = self.fuse(f"{name}.fuses.{n}", F.interpolate(h, side) if uneven else h, c)
            h = self.g.conv(f"{name}.convs.{n}", h)
        return self.g.conv(f"{name}.shortcut", large) + h

    def fuse(self, name: str, x: Tensor, c: Tensor) -> Tensor:
        def mlp(n: int) -> Tensor:
            w1, b1, w2, b2 = (
                self.g.pieces[f"{name}.{part}"][n]
                for part in ("hidden.weight", "hidden.bias", "weight", "bias")
            )
            hidden = F.relu(F.linear(c, w1, b1))
            return F.linear(hidden, w2.squeeze(0), b2.squeeze(0))[:, :, None, None]

        for n in range(0, mlps_in(f"{name}."), 2):
            x = leaky(mlp(n) * x + mlp(n + 1))
        return x

    def attend(self, name: str, x: Tensor) -> Tensor:
        g = self.g
        if g.get(f"{name}.squeeze.weight") is None:
            return x

        def conv(layer: str, f: Tensor) -> Tensor:
            return F.conv1d(f, g[f"{name}.{layer}.weight"][:, :, None])

        joined = conv("squeeze", torch.cat([x.mean(dim=3), x.mean(dim=2)], dim=2))
        scale, shift = g[f"{name}.norm.weight"], g[f"{name}.norm.bias"]
        shared = F.hardswish(F.batch_norm(joined, None, None, scale, shift, training=True))
        rows, columns = shared.split(list(x.shape[2:]), dim=2)
        a_h, a_w = conv("row_gate", rows).sigmoid(), conv("column_gate", columns).sigmoid()
        return x * a_h[:, :, :, None] * a_w[:, :, None, :]

    def perceive(self, real: Tensor) -> Tensor:
        side = self.config.model.generator.side
        if not self.on_pixels:
            return self.see(real)[0]
        if real.shape[-1] == side:
            return real
        return F.interpolate(real, side, mode="bicubic", antialias=True)

    def see(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """CLIP's features at D's taps, stacked, and its embedding."""
        clip, visual = self.config.model.clip, self.clip.visual
        unit = (images + 1) / 2
        if clip.preprocessing == "galip":
            unit = (F.interpolate(unit, clip.image_size) + 1) / 2
        elif images.shape[-1] != clip.image_size:
            unit = F.interpolate(unit, clip.image_size, mode="bicubic", antialias=True)
        constants = [open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD]
        mean, std = torch.tensor(constants, device=self.device)[:, :, None, None]
        tokens, levels = self.tokens(visual.conv1((unit - mean) / std)), []
        for n, block in enumerate(visual.transformer.resblocks):
            tokens = block(tokens)
            if n in self.config.model.discriminator.taps:
                levels.append(self.as_map(tokens))
        return torch.stack(levels, dim=1), visual.ln_post(tokens[:, 0]) @ visual.proj

    def tokens(self, x: Tensor) -> Tensor:
        visual = self.clip.visual
        first = visual.class_embedding.to(x.dtype).expand(len(x), 1, -1)
        tokens = torch.cat([first, x.flatten(2).transpose(1, 2)], dim=1)
        return visual.ln_pre(tokens + visual.positional_embedding.to(x.dtype))

    def as_map(self, tokens: Tensor) -> Tensor:
        patches = tokens[:, 1:].transpose(1, 2)
        return patches.unflatten(2, self.clip.visual.grid_size).contiguous()

    def features(self, levels: Tensor) -> Sequence[Tensor]:
        d = self.d
        if self.on_pixels:
            x, n = d.conv("from_rgb", levels), 0
            while (gain := d.get(f"blocks.{n}.gain")) is not None:
                residual = leaky(d.conv(f"blocks.{n}.conv1", x, stride=2))
                residual = leaky(d.conv(f"blocks.{n}.conv2", residual))
                x, n = F.avg_pool2d(d.conv(f"blocks.{n}.shortcut", x), 2) + gain * residual, n + 1
            return [x]

        def block(name: str, x: Tensor) -> Tensor:
            residual = leaky(d.conv(f"{name}.conv2", leaky(d.conv(f"{name}.conv1", x))))
            return d.conv(f"{name}.shortcut", x) + d[f"{name}.gain"] * residual

        x, *deeper = (d.conv(f"projections.{n}", level) for n, level in enumerate(levels.unbind(1)))
        scales = []
        for n, level in enumerate(deeper):
            x = block(f"blocks.{n}", x) + d[f"level_gains.{n}"] * level
            scales.append(x)
        return [*scales, block("last", x)]

    def logit(self, features: Tensor, text: Tensor) -> Tensor:
        tiled = text[:, :, None, None].repeat(1, 1, *features.shape[2:])
        hidden = leaky(self.d.conv("head.joint", torch.cat([features, tiled], 1), self.on_pixels))
        return self.d.conv("head.logit", hidden, padded=False).flatten()
