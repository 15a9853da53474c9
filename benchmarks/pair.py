"""The product's step and the textbook's, on the same weights and the same batch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.textbook import Inputs, Textbook, open_clip_model
from cafegan.config.resolve import resolve
from cafegan.config.schema import Config
from cafegan.data.loader import Batch
from cafegan.models.clip import Clip
from cafegan.models.networks import Networks
from cafegan.models.pixels import from_bytes
from cafegan.ranks import Ranks
from cafegan.training.step import Step

CPU = torch.device("cpu")


def configure(recipe: str, size: str, batch_size: int, **settings: Any) -> Config:
    fixed = {"data": "unused", "precision": "float32", "micro_batches": 1, "compile": False}
    fixed["batch_norm_group"] = batch_size  # As in the public code.
    return resolve({"recipe": recipe, "size": size, "batch_size": batch_size} | fixed | settings)


@contextmanager
def as_on_a_gpu() -> Iterator[None]:
    """Without oneDNN, the layers take the path that they take on a GPU."""
    before, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = before


class Pair:
    """Each side is built when first used, with networks of its own."""

    def __init__(
        self, config: Config, device: torch.device = CPU, clip: Clip | None = None
    ) -> None:
        self.config, self.device, self.dtype = config, device, torch.float32
        self.clip = clip or Clip(config.model.clip)
        count, side = config.batch_size, config.model.crop_size
        chance = torch.Generator().manual_seed(0)
        # Smooth, like photos, and far enough from grey to exercise CLIP.
        coarse = torch.rand(count, 3, 8, 8, generator=chance)
        smooth = torch.nn.functional.interpolate(coarse, side, mode="bilinear")
        pixels = (smooth * 255).to(torch.uint8).permute(0, 2, 3, 1).contiguous()
        noise = torch.randn(count, config.model.generator.noise_width, generator=chance)
        captions = [f"a small bird with {n} white spots on its black wings" for n in range(count)]
        tower = self.clip.text()
        text = tower.encode(captions)
        coins = torch.arange(count) % 4 / 4
        self.batch = Batch(pixels, text, text.roll(-1, dims=0), noise, coins).to(device)
        images = from_bytes(pixels).permute(0, 3, 1, 2).contiguous()
        # The same photos under two captions each, or the text would explain all of their codes.
        texts = torch.cat([self.batch.text, self.batch.mismatched_text])
        self._measured_on = [self.batch.pixels] * 2, texts
        inputs = images, tower.tokenize(captions), noise, coins
        self.inputs = Inputs(*(x.to(device) for x in inputs))

    def to_float64(self) -> None:
        """Before either side is used."""
        self.dtype = torch.float64
        self.batch, self.inputs = (
            type(parts)(*(x.double() if x.is_floating_point() else x for x in parts))
            for parts in (self.batch, self.inputs)
        )
        # float32's rounding of the text is enough to put a unit on the other side of its kink.
        text = self.textbook.clip.encode_text(self.inputs.tokens)
        self.batch = self.batch._replace(text=text, mismatched_text=text.roll(-1, dims=0))

    def networks(self) -> Networks:
        """Weights as they are in mid-training: those that start at zero would hide whole paths."""
        networks = Networks.build(self.config.model, self.clip, self.config.seed, self.device)
        chance = torch.Generator().manual_seed(1)
        for parameter in (*networks.generator.parameters(), *networks.discriminator.parameters()):
            if not parameter.any():
                spread = 0.3 if parameter.dim() == 1 else 0.3 / parameter.shape[-1] ** 0.5
                parameter.data.copy_(spread * torch.randn(parameter.shape, generator=chance))
        networks.measure(*self._measured_on)
        for network in vars(networks).values():
            network.to(self.dtype)
        return networks

    @cached_property
    def product(self) -> Step:
        return Step(self.networks(), self.config, Ranks(self.device))

    @cached_property
    def textbook(self) -> Textbook:
        clip = open_clip_model(self.clip).to(self.device, self.dtype)
        return Textbook(self.networks(), clip, self.config)

    def product_gradients(self) -> dict[str, Tensor]:
        with recorded_gradients(self.product) as gradients:
            self.product(self.batch)
        return gradients

    def product_flop_per_sample(self) -> float:
        # The counter's hooks, which only sort the total by module, break inside `vjp`.
        unhooked = patch("torch.utils.module_tracker.register_multi_grad_hook")
        with unhooked, as_on_a_gpu(), FlopCounterMode(display=False) as counter:
            self.product(self.batch)
        return counter.get_total_flops() / self.config.batch_size

    def textbook_gradients(self) -> dict[str, Tensor]:
        gradients = self.textbook.gradients = {}
        self.textbook.step(self.inputs)
        self.textbook.gradients = None
        return gradients


@contextmanager
def recorded_gradients(step: Step) -> Iterator[dict[str, Tensor]]:
    """The gradients that each Adam is given, by `g/NAME` and `d/NAME`."""
    gradients: dict[str, Tensor] = {}

    def hook_for(prefix: str, network: torch.nn.Module) -> Any:
        def record(adam: torch.optim.Optimizer, *_: Any) -> None:
            scale = getattr(adam, "grad_scale", None) or 1
            for name, parameter in network.named_parameters():
                gradients[f"{prefix}/{name}"] = parameter.grad / scale

        return record

    hooks = [
        learner.adam.register_step_pre_hook(hook_for(prefix, learner.network))
        for prefix, learner in (("g", step.g), ("d", step.d))
    ]
    yield gradients
    for hook in hooks:
        hook.remove()


def relative_errors(found: Mapping[str, Tensor], true: Mapping[str, Tensor]) -> dict[str, float]:
    """The size of the difference over the size of the true gradient, for each network."""

    def joined(gradients: Mapping[str, Tensor], prefix: str) -> Tensor:
        return torch.cat([gradients[name].flatten() for name in true if name.startswith(prefix)])

    return {
        net: float((joined(found, net) - joined(true, net)).norm() / joined(true, net).norm())
        for net in "dg"
    }
