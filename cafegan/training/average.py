"""The moving average of the generator, which is what gets sampled, scored and exported."""

from collections.abc import Mapping
from math import ceil

import torch
from torch import Tensor

from cafegan.config.schema import Config, EmaConfig
from cafegan.data.captions import CaptionCache
from cafegan.data.order import fixed_prompts
from cafegan.models.calibration import calibrate
from cafegan.models.generator import Generator

CALIBRATION_BATCH = 16
# A save waits for these, and a preempted job has only seconds in which to save.
CALIBRATION_SAMPLES = {"cuda": 256, "mps": 48, "cpu": 16}


def decay(config: EmaConfig, step: int, batch_size: int) -> float:
    half_life = min(config.half_life, config.ramp * step * batch_size)
    return float(0.5 ** (batch_size / half_life)) if half_life else 0.0


class Average:
    def __init__(self, generator: Generator, config: Config, captions: CaptionCache) -> None:
        """`generator` is this class's own, and starts with the trained one's weights."""
        self.generator = generator.requires_grad_(False)
        self.config = config
        self._weights: list[Tensor] = list(generator.parameters())
        device = self._weights[0].device
        wanted = config.ema.calibration_samples or CALIBRATION_SAMPLES[device.type]
        count = ceil(wanted / CALIBRATION_BATCH) * CALIBRATION_BATCH
        noise_width = config.model.generator.noise_width
        prompts = fixed_prompts(captions.index.caption_counts, count, noise_width, config.seed)
        inputs = prompts.noise, captions.embeddings(prompts.samples, prompts.captions)
        noise, text = (torch.from_numpy(x).to(device).split(CALIBRATION_BATCH) for x in inputs)
        self._calibration_batches = list(zip(noise, text, strict=True))

    @torch.no_grad()
    def update(self, trained: Generator, step: int) -> None:
        weight = 1 - decay(self.config.ema, step, self.config.batch_size)
        torch._foreach_lerp_(self._weights, list(trained.parameters()), weight)

    def calibrate(self, copy: Generator) -> Generator:
        """Give a copy the batch statistics of its own weights. Training's would not fit them."""
        calibrate(copy, self._calibration_batches)
        return copy

    def ready(self) -> Generator:
        return self.calibrate(self.generator.copy())

    def load(self, weights: Mapping[str, Tensor]) -> None:
        self.generator.load_state_dict(weights)
