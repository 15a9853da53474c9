"""A trained generator with its text encoder: prompts in, pictures out."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from os import PathLike
from typing import Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from cafegan.console import say
from cafegan.devices import check_kernels, pick_device, tensor_float32
from cafegan.errors import UserError
from cafegan.graphs import Replayed
from cafegan.inference.weights import ModelWeights
from cafegan.models.clip import Clip, TextTower, VisionTower
from cafegan.models.networks import build_generator
from cafegan.models.noise import between, truncated
from cafegan.models.pixels import from_bytes, to_bytes
from cafegan.models.text import text_encoder
from cafegan.runs.stored import StoredModel, find_model

PICTURES_AT_ONCE = 16
MOST_FRAMES = 1000

Truncation = float | Literal["auto"] | None
"""The scale of noise that is cut off at ±2. None is plain noise, and `auto` the model's own."""


class Model:
    def __init__(self, stored: StoredModel, device: torch.device, cuda_graph: bool = True) -> None:
        self.description = stored.description
        self.device = device
        if device.type == "cuda":
            check_kernels(device)
        config, weights = stored.description.model, ModelWeights.read(stored.weights_file)
        self.trained_on = weights.photos
        self.clip = Clip(config.clip)
        self.text_encoder = text_encoder(config, self.clip, weights.text_encoder).to(device)
        vit = self.clip.vision() if config.generator.f_module else None
        with torch.device("meta"):  # Skips drawing weights that are about to be replaced.
            generator = build_generator(config, self.clip, vit)
        try:
            generator.load_state_dict(weights.generator, assign=True)
        except RuntimeError:
            raise UserError(
                f"{stored.weights_file} does not fit the config beside it. Export the model again."
            ) from None
        generator.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.generator = generator.eval().requires_grad_(False)
        self._draw = Replayed("The generator", self.generator, device, cuda_graph)
        self._embed = Replayed("The text encoder", self.text_encoder, device, cuda_graph)

    @classmethod
    def load(
        cls, model: str | PathLike[str], device: str = "auto", cuda_graph: bool = True
    ) -> Self:
        return cls(find_model(model), pick_device(device), cuda_graph)

    def generate(
        self,
        prompts: str | Sequence[str],
        seed: int = 0,
        count: int = 1,
        *,
        truncation: Truncation = "auto",
        best_of: int = 1,
    ) -> list[Image.Image]:
        """`count` pictures of each prompt in turn, from the seeds `seed`, `seed + 1` and so on.

        A picture depends on its prompt and on `info["seed"]`, and never on the other prompts.
        With `best_of`, each is the one that CLIP finds nearest its prompt among that many seeds.
        """
        return list(self.pictures(prompts, seed, count, truncation=truncation, best_of=best_of))

    def pictures(
        self,
        prompts: str | Sequence[str],
        seed: int = 0,
        count: int = 1,
        *,
        truncation: Truncation = "auto",
        best_of: int = 1,
    ) -> Iterator[Image.Image]:
        """`generate`'s pictures as they are drawn, for more of them than memory holds."""
        if count < 1 or best_of < 1:
            raise UserError("The count and best_of must be 1 or more.")
        prompts = self._checked(prompts)
        seeds = range(seed, seed + count * best_of)
        noise = truncated(self._noise(seeds), self.truncation(truncation))
        drawn = self._drawn(self._encode(prompts), noise, seeds)
        if best_of == 1:
            return drawn
        return (self._best(list(islice(drawn, best_of)), p) for p in prompts for _ in range(count))

    def interpolate(
        self,
        prompts: str | Sequence[str],
        seeds: tuple[int, int] = (0, 0),
        frames: int = 8,
        *,
        truncation: Truncation = "auto",
    ) -> list[Image.Image]:
        """Frames from the first prompt and seed to the second. One prompt serves both ends."""
        prompts = self._checked(prompts)
        if len(prompts) > 2 or (prompts[0], seeds[0]) == (prompts[-1], seeds[1]):
            raise UserError("An interpolation has two ends. Give two prompts, two seeds or both.")
        if not 2 <= frames <= MOST_FRAMES:
            raise UserError(f"An interpolation takes 2 to {MOST_FRAMES} frames, not {frames}.")
        shares, text = torch.linspace(0, 1, frames), self._encode(prompts)
        start, end = self._noise(seeds)
        noise = truncated(between(start, end, shares), self.truncation(truncation))
        return draw(self._draw, noise, torch.lerp(text[0], text[-1], shares[:, None]))

    def truncation(self, asked: Truncation) -> float | None:
        if asked == "auto":
            return self.description.model.generator.truncation
        if asked is not None and not (isinstance(asked, int | float) and 0 <= asked < math.inf):
            raise UserError(f"The truncation cannot be {asked!r}. Give 0 or more, such as 0.88.")
        return asked

    def _checked(self, given: str | Sequence[str]) -> list[str]:
        prompts = [given] if isinstance(given, str) else list(given)
        if not prompts or not all(prompt.strip() for prompt in prompts):
            raise UserError("A prompt is empty. Describe the picture that you want.")
        for message in self.text_encoder.omissions(prompts):
            say(message)
        return prompts

    @tensor_float32(False)
    def _encode(self, prompts: Sequence[str]) -> Tensor:
        if len(prompts) == 1 and self._embed.records and isinstance(self.text_encoder, TextTower):
            # With its padding, every prompt has the one shape that a graph needs.
            return self._embed(self.text_encoder.tokenize(list(prompts))).cpu()
        return self.text_encoder.encode(prompts)

    def _noise(self, seeds: Sequence[int]) -> Tensor:
        if min(seeds) < 0:
            raise UserError("A seed must be 0 or more.")
        width = self.description.model.generator.noise_width
        noise = [np.random.default_rng(s).standard_normal(width, dtype=np.float32) for s in seeds]
        return torch.from_numpy(np.stack(noise))

    def _drawn(self, text: Tensor, noise: Tensor, seeds: range) -> Iterator[Image.Image]:
        """Each text with each noise."""
        for numbers in torch.arange(len(text) * len(noise)).split(PICTURES_AT_ONCE):
            which = numbers % len(noise)
            pictures = draw(self._draw, noise[which], text[numbers // len(noise)])
            for picture, nth in zip(pictures, which.tolist(), strict=True):
                picture.info["seed"] = seeds[nth]
                yield picture

    @cached_property
    def _judge(self) -> VisionTower:
        return self.clip.native_vision().to(self.device)

    @torch.no_grad()
    @tensor_float32(False)
    def _best(self, candidates: Sequence[Image.Image], prompt: str) -> Image.Image:
        pixels = torch.from_numpy(np.stack([np.asarray(c) for c in candidates])).to(self.device)
        seen = [self._judge(from_bytes(p), embed=True)[1] for p in pixels.split(PICTURES_AT_ONCE)]
        scores = F.cosine_similarity(torch.cat(seen).cpu(), self.clip.text().encode([prompt]))
        return candidates[int(scores.argmax())]


@torch.no_grad()
@tensor_float32(False)
def draw(
    generator: Callable[[Tensor, Tensor], Tensor], noise: Tensor, text: Tensor
) -> list[Image.Image]:
    pictures: list[Image.Image] = []
    for z, e in zip(noise.split(PICTURES_AT_ONCE), text.split(PICTURES_AT_ONCE), strict=True):
        pixels = to_bytes(generator(z, e))
        pictures += map(Image.fromarray, pixels.cpu().numpy())
    return pictures
