"""The models' equations in plain eager PyTorch, with none of the product's savings.

This is the reference for both time and gradients. It starts from the product's weights, and does
the work that the public code does: every CLIP pass whole and with gradients, captions
encoded at each step, each affine MLP on its own, and maps enlarged before anything acts on them.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import open_clip
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

from cafegan.config.schema import Config
from cafegan.models.centring import measurements
from cafegan.models.clip import RANDOM, Clip
from cafegan.models.networks import Networks
from cafegan.models.resnet import resnet_weights


class Inputs(NamedTuple):
    images: Tensor
    """(batch, 3, height, width) in [-1, 1]."""
    tokens: Tensor
    noise: Tensor
    coins: Tensor


def mlps_in(name: str) -> int:
    return 2 if ".fuses." in name else 4 if ".fuse" in name else 1


class Weights:
    """Copies of a network's parameters, with each stack of affine MLPs taken apart."""

    def __init__(self, network: nn.Module) -> None:
        self.shapes = {name: p.shape for name, p in network.named_parameters()}
        self.statistics = measurements(network)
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

    def centre(self, name: str, x: Tensor) -> Tensor:
        mean = self.statistics[f"{name}.mean"].view(-1, *[1] * (x.dim() - 2))
        return (x - mean) / self.statistics[f"{name}.deviation"]

    def centre_text(self, name: str, text: Tensor) -> Tensor:
        return self.centre(name, text).renorm(2, dim=0, maxnorm=text.shape[1] ** 0.5)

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


def bicubic(x: Tensor, side: int) -> Tensor:
    return x if x.shape[-1] == side else F.interpolate(x, side, mode="bicubic", antialias=True)


def newton_schulz(x: Tensor) -> Tensor:
    if len(x) > x.shape[1]:
        return newton_schulz(x.T).T.contiguous()
    x = x / x.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x


def open_clip_model(clip: Clip) -> nn.Module:
    """open_clip's own model, with the same weights."""
    shape = clip.layout["vision_cfg"] | {"image_size": clip.config.image_size}
    model = open_clip.CLIP(**clip.layout | {"vision_cfg": shape})
    weights = dict(clip.weights)
    open_clip.model.resize_pos_embed(weights, model)
    model.load_state_dict(weights)
    return model.eval().requires_grad_(False)


def folded_resnet(config: Config) -> nn.Module:
    """Folding rounds the weights, and that alone would change which pixel wins a max-pool."""
    net = torchvision.models.resnet18().eval()
    net.load_state_dict(resnet_weights(config.model.clip.pretrained != RANDOM))
    for unit in list(net.modules()):
        for (first, conv), (second, norm) in pairwise(list(unit.named_children())):
            if isinstance(norm, nn.BatchNorm2d):
                setattr(unit, first, nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(unit, second, nn.Identity())
    return net.requires_grad_(False)


class Textbook:
    def __init__(self, networks: Networks, clip_model: nn.Module, config: Config) -> None:
        self.config, self.clip = config, clip_model
        self.g, self.d = Weights(networks.generator), Weights(networks.discriminator)
        self.reads = config.model.discriminator.reads
        self.device = self.g.all()[0].device
        if self.reads == "resnet":
            self.resnet = folded_resnet(config).to(self.device, self.g.all()[0].dtype)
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
            on_real = self.logits(real_scales[-1], text)
            on_mismatch = self.logits(real_scales[-1], text.detach().roll(-1, dims=0))
            noise, chosen = inputs.noise, inputs.coins < loss.reconstructed_share
            if loss.reconstruction_weight:
                photos = bicubic(inputs.images, self.config.model.generator.side)
                coded = 0.95 * self.code(photos, real, text) + (1 - 0.95**2) ** 0.5 * noise
                noise = noise.where(~chosen[:, None], coded)
            unbounded = self.generate_unbounded(noise, text)
            images = self.bound(unbounded)
            needs_clip = loss.similarity_weight or self.reads == "clip"
            fake, fake_embedding = self.see(images) if needs_clip else (None, None)
            fake = fake if self.reads == "clip" else self.perceive(images)
            fake_scales = self.features([level.detach() for level in fake])
            on_fake = self.logits(fake_scales[-1], text)

        loss_d = F.relu(1 - on_real).mean()
        if loss.mismatch == "hinge":
            loss_d = loss_d + (F.relu(1 + on_fake).mean() + F.relu(1 + on_mismatch).mean()) / 2
        else:
            margin = on_real.mean(dim=1) - on_mismatch.mean(dim=1)
            loss_d = loss_d + F.relu(1 + on_fake).mean() - F.logsigmoid(margin).mean()
        if loss.penalty_weight:
            verdict = on_real.mean(dim=1).sum()
            gradients = torch.autograd.grad(verdict, (*real, text), create_graph=True)
            *by_image, by_text = [gradient.flatten(1).to(text.dtype) for gradient in gradients]
            if loss.penalty_norm == "sum":
                norm = torch.cat(by_image, dim=1).norm(dim=1) + by_text.norm(dim=1)
            else:
                norm = torch.cat([*by_image, by_text], dim=1).norm(dim=1)
            loss_d = loss_d + loss.penalty_weight * (norm**loss.penalty_power).mean()
        if loss.regulariser_weight:
            for r, f in zip(real_scales, fake_scales, strict=True):
                loss_d = loss_d + loss.regulariser_weight * ((r - f) ** 2).mean()
        self._update("d", loss_d, self.d, self.adam_d, self.scaler_d)

        self.adam_g.zero_grad()
        with self.autocast():
            loss_g = -self.logits(self.features(fake)[-1], text).mean()
            if needs_clip:
                similarity = F.cosine_similarity(fake_embedding, text).mean()
                loss_g = loss_g - loss.similarity_weight * similarity
            if loss.range_weight:
                output = unbounded if self.reads == "clip" else images
                loss_g = loss_g + loss.range_weight * (output - output.clamp(-2, 2)).abs().mean()
            if loss.reconstruction_weight:
                error = images - photos
                parts = [(f - r.detach()) ** 2 / 3 for f, r in zip(fake, real, strict=True)]
                parts += [error.abs(), 10 * error.var(dim=1, correction=0, keepdim=True)]
                distances = sum(part.mean(dim=(1, 2, 3)) for part in parts)
                loss_g = loss_g + loss.reconstruction_weight * (chosen * distances).mean()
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
        if self.config.optim.orthogonalise:
            scaler.unscale_(adam)
            for gradient in (w.grad for w in weights.all() if w.dim() == 4):
                gradient.copy_(newton_schulz(gradient.flatten(1)).view(gradient.shape))
        if self.gradients is not None:
            self.gradients |= {f"{name}/{key}": g for key, g in weights.gradients().items()}
        scaler.step(adam)
        scaler.update()

    def generate(self, noise: Tensor, text: Tensor) -> Tensor:
        return self.bound(self.generate_unbounded(noise, text))

    def bound(self, x: Tensor) -> Tensor:
        return x.tanh() if self.config.model.generator.tanh else x

    def generate_unbounded(self, noise: Tensor, text: Tensor) -> Tensor:
        g, shape = self.g, self.config.model.generator
        if shape.text_spread:
            text = shape.text_spread * g.centre_text("centring", text)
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
        return g.conv("to_rgb", leaky(x))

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
            h = self.batch_norm(x if uneven else h)
            h = self.fuse(f"{name}.fuses.{n}", F.interpolate(h, side) if uneven else h, c)
            h = self.g.conv(f"{name}.convs.{n}", h)
        return self.g.conv(f"{name}.shortcut", large) + h

    def batch_norm(self, x: Tensor, *affine: Tensor) -> Tensor:
        groups = x.split(self.config.norm_group)
        normalised = [F.batch_norm(group, None, None, *affine, training=True) for group in groups]
        return torch.cat(normalised) if len(groups) > 1 else normalised[0]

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
        shared = F.hardswish(self.batch_norm(joined, scale, shift))
        rows, columns = shared.split(list(x.shape[2:]), dim=2)
        a_h, a_w = conv("row_gate", rows).sigmoid(), conv("column_gate", columns).sigmoid()
        return x * a_h[:, :, :, None] * a_w[:, :, None, :]

    @torch.no_grad()
    def code(self, photos: Tensor, levels: Sequence[Tensor], text: Tensor) -> Tensor:
        names = "basis", "prediction", "mean", "whitening"
        basis, prediction, mean, whitening = (self.d.statistics[f"codes.{n}"] for n in names)
        parts = [F.interpolate(x, 4, mode="area") / x.shape[1] ** 0.5 for x in levels[1:]]
        parts.append(0.3 * F.interpolate(photos, 8, mode="area"))
        layout = torch.cat([part.flatten(1) for part in parts], dim=1)
        predicted = self.d.centre_text("head.centring", text) @ prediction + mean
        return ((layout @ basis - predicted) @ whitening).clamp(-4, 4)

    def perceive(self, x: Tensor) -> list[Tensor]:
        if self.reads == "clip":
            return self.see(x)[0]
        x = bicubic(x, self.config.model.generator.side)
        if self.reads == "pixels":
            return [x]
        net, levels = self.resnet, []
        unit = (bicubic(x, -(-x.shape[-1] // 16) * 16) + 1) / 2
        constants = [(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)]
        mean, std = torch.tensor(constants, device=self.device)[:, :, None, None]
        x = (unit - mean) / std
        x = net.maxpool(net.relu(net.conv1(x)))
        for n, stage in enumerate((net.layer1, net.layer2, net.layer3)):
            x = stage(x)
            levels.append(self.d.centre(f"centrings.{n}", x))
        return levels

    def see(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        """CLIP's features at D's taps, and its embedding."""
        clip, visual = self.config.model.clip, self.clip.visual
        unit = (images + 1) / 2
        if clip.preprocessing == "galip":
            unit = (F.interpolate(unit, clip.image_size) + 1) / 2
        else:
            unit = bicubic(unit, clip.image_size)
        constants = [open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD]
        mean, std = torch.tensor(constants, device=self.device)[:, :, None, None]
        tokens, levels = self.tokens(visual.conv1((unit - mean) / std)), []
        for n, block in enumerate(visual.transformer.resblocks):
            tokens = block(tokens)
            if n in self.config.model.discriminator.taps:
                levels.append(self.as_map(tokens))
        return levels, visual.ln_post(tokens[:, 0]) @ visual.proj

    def tokens(self, x: Tensor) -> Tensor:
        visual = self.clip.visual
        first = visual.class_embedding.to(x.dtype).expand(len(x), 1, -1)
        tokens = torch.cat([first, x.flatten(2).transpose(1, 2)], dim=1)
        return visual.ln_pre(tokens + visual.positional_embedding.to(x.dtype))

    def as_map(self, tokens: Tensor) -> Tensor:
        patches = tokens[:, 1:].transpose(1, 2)
        return patches.unflatten(2, self.clip.visual.grid_size).contiguous()

    def features(self, levels: Sequence[Tensor]) -> Sequence[Tensor]:
        d = self.d
        if self.reads == "resnet":
            maps = []
            for n, (x, strides) in enumerate(zip(levels, ((2, 2), (2, 1), (1, 1)), strict=True)):
                x = leaky(d.conv(f"judges.{n}.0", x, stride=strides[0]))
                maps.append(leaky(d.conv(f"judges.{n}.2", x, stride=strides[1])))
            return [torch.stack(maps, dim=1)]
        if self.reads == "pixels":
            x, n = d.conv("from_rgb", levels[0]), 0
            while (gain := d.get(f"blocks.{n}.gain")) is not None:
                residual = leaky(d.conv(f"blocks.{n}.conv1", x, stride=2))
                residual = leaky(d.conv(f"blocks.{n}.conv2", residual))
                x, n = F.avg_pool2d(d.conv(f"blocks.{n}.shortcut", x), 2) + gain * residual, n + 1
            return [x]

        def block(name: str, x: Tensor) -> Tensor:
            residual = leaky(d.conv(f"{name}.conv2", leaky(d.conv(f"{name}.conv1", x))))
            return d.conv(f"{name}.shortcut", x) + d[f"{name}.gain"] * residual

        x, *deeper = (d.conv(f"projections.{n}", level) for n, level in enumerate(levels))
        scales = []
        for n, level in enumerate(deeper):
            x = block(f"blocks.{n}", x) + d[f"level_gains.{n}"] * level
            scales.append(x)
        return [*scales, block("last", x)]

    def logits(self, features: Tensor, text: Tensor) -> Tensor:
        """(batch, patches)."""
        d = self.d
        if self.reads == "resnet":
            turn = d.linear("head.direction", 0.5 * d.centre_text("head.centring", text))
            along = torch.einsum("bschw,bsc->bshw", features, turn.view(features.shape[:3]))
            plain = torch.einsum("bschw,sc->bshw", features, d["head.weight"])
            return (plain + along / features.shape[2] ** 0.5).flatten(1)
        tiled = text[:, :, None, None].repeat(1, 1, *features.shape[2:])
        joint = d.conv("head.joint", torch.cat([features, tiled], 1), self.reads == "pixels")
        return d.conv("head.logit", leaky(joint), padded=False).flatten(1)
