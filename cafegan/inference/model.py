"""A trained generator with its text encoder: prompts in, pictures out."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cafegan.console import say
from cafegan.devices import pick_device, tensor_float32
from cafegan.errors import UserError
from cafegan.inference.stored import StoredModel, find_model
from cafegan.models.clip import Clip
from cafegan.models.generator import Generator
from cafegan.models.pixels import to_bytes
from cafegan.pretrained import read_weights

PICTURES_AT_ONCE = 16


class Model:
    def __init__(self, stored: StoredModel, device: torch.device) -> None:
        self.description = stored.description
        self.device = device
        config = stored.description.model
        self.clip = Clip(config.clip)
        self.text_tower = self.clip.text().to(device)
        vit = self.clip.vision()
        with torch.device("meta"):  # Skips drawing weights that are about to be replaced.
            generator = Generator(config.generator, vit)
        try:
            generator.load_state_dict(read_weights(stored.weights_file), assign=True)
        except RuntimeError:
            raise UserError(
                f"{stored.weights_file} does not fit the config beside it. Export the model again."
            ) from None
        generator.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.generator = generator.eval().requires_grad_(False)

    @classmethod
    def load(cls, path: str | PathLike[str], device: str = "auto") -> Self:
        return cls(find_model(Path(path)), pick_device(device))

    def generate(
        self, prompts: str | Sequence[str], seed: int = 0, count: int = 1
    ) -> list[Image.Image]:
        """`count` pictures of each prompt in turn, from the seeds `seed`, `seed + 1` and so on.

        A picture depends on its prompt and its seed, and never on the other prompts.
        """
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        if not prompts or not all(prompt.strip() for prompt in prompts):
            raise UserError("A prompt is empty. Describe the picture that you want.")
        if seed < 0 or count < 1:
            raise UserError("The seed must be 0 or more, and the count 1 or more.")
        for prompt in self.text_tower.too_long(prompts):
            say(f"CLIP reads about 75 words and ignores the rest of: {prompt[:60]}...")
        width = self.description.model.generator.noise_width
        seeds = range(seed, seed + count)
        noise = [np.random.default_rng(s).standard_normal(width, dtype=np.float32) for s in seeds]
        with tensor_float32(False):
            text = self.text_tower.encode(prompts).repeat_interleave(count, dim=0)
        return draw(self.generator, torch.from_numpy(np.stack(noise * len(prompts))), text)


@torch.no_grad()
@tensor_float32(False)
def draw(generator: Generator, noise: Tensor, text: Tensor) -> list[Image.Image]:
    device = generator.stem.weight.device
    pictures: list[Image.Image] = []
    for z, e in zip(noise.split(PICTURES_AT_ONCE), text.split(PICTURES_AT_ONCE), strict=True):
        pixels = to_bytes(generator(z.to(device), e.to(device)))
        pictures += map(Image.fromarray, pixels.cpu().numpy())
    return pictures
