"""Drives a generator over a split's captions, across ranks."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from cafegan.config.metrics import PUBLISHED_SAMPLES
from cafegan.config.schema import ModelConfig
from cafegan.console import track
from cafegan.data.dataset import Split
from cafegan.data.index import Index
from cafegan.data.order import fixed_prompts
from cafegan.devices import tensor_float32
from cafegan.errors import UserError
from cafegan.evaluation.reference import Reference, StatisticsCache
from cafegan.evaluation.scorers import FrechetScorer, Scorer, SimilarityScorer
from cafegan.metrics import inception
from cafegan.metrics.frechet import Gaussian, Moments
from cafegan.models.clip import Clip, VisionTower
from cafegan.models.generator import Generator
from cafegan.models.pixels import bounded, from_bytes
from cafegan.ranks import Ranks


class InterruptedScoringError(Exception):
    """Raised on every rank at once, between two batches."""


class Evaluator:
    """Scores any number of generators on the same captions and noise."""

    def __init__(
        self,
        split: Split,
        model: ModelConfig,
        clip: Clip,
        samples: int,
        seed: int,
        ranks: Ranks,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> None:
        if split.samples < 2:
            raise UserError(f"Scoring needs 2 or more photos in the {split.name} split. Add some.")
        self.index = Index(split)
        self.clip, self.samples, self.seed = clip, samples, seed
        self.ranks, self.should_stop = ranks, should_stop
        noise_width = model.generator.noise_width
        self.prompts = fixed_prompts(self.index.caption_counts, samples, noise_width, seed)
        self.reference = Reference(self.index, model.crop_size, at_least=samples)
        # A CPU is fastest while a batch's activations fit in its cache.
        self.batch_size = 8 if ranks.device.type == "cpu" else 16

    @torch.no_grad()
    @tensor_float32(False)
    def score(self, generator: Generator, metrics: Sequence[str]) -> dict[str, Any]:
        """One pass over the generated pictures feeds every metric."""
        scorers = {name: self._scorer(name) for name in metrics}
        noise, text, device = torch.from_numpy(self.prompts.noise), self._text, self.ranks.device
        for rows in self._share(self.samples, "Scoring"):
            images = bounded(generator(noise[rows].to(device), text[rows].to(device)))
            for scorer in scorers.values():
                scorer.add(images, rows)
        sampling = {"samples": self.samples, "seed": self.seed, "real": self.reference.describe()}
        notes = []
        if self.samples < PUBLISHED_SAMPLES:
            notes.append(f"Not comparable with published figures, which use {PUBLISHED_SAMPLES:,}.")
        return {
            "metrics": {name: scorer.result() for name, scorer in scorers.items()},
            "samples": self.samples,
            "protocols": {name: scorer.protocol | sampling for name, scorer in scorers.items()},
            "notes": notes,
        }

    def _scorer(self, name: str) -> Scorer:
        if name == "fid-galip":
            protocol = {"network": inception.NETWORK}
            return FrechetScorer(self._inception, self._statistics, self.ranks, protocol)
        vit = self._vit("galip" if name == "clipsim-galip" else "clip")
        # The captions come in a shuffled order, so each one's neighbour is a random other.
        text = self._text.roll(1, dims=0) if name == "clipsim-shuffled" else self._text
        protocol = {"network": self.clip.name}
        return SimilarityScorer(lambda x: vit(x, embed=True)[1], text, self.ranks, protocol)

    def _vit(self, preprocessing: str) -> VisionTower:
        native = self.clip.layout["vision_cfg"]["image_size"]
        vit = self.clip.vision(image_size=native, preprocessing=preprocessing)
        return vit.to(self.ranks.device)

    def _share(self, count: int, label: str, batch_size: int | None = None) -> Iterator[slice]:
        """This rank's batches. Each item belongs to exactly one rank, and none is padded."""
        size = batch_size or self.batch_size
        for start in track(range(0, count, size * self.ranks.count), label):
            if self.ranks.any(self.should_stop())[0]:
                raise InterruptedScoringError
            first = start + self.ranks.index * size
            if first < count:
                yield slice(first, min(first + size, count))

    @cached_property
    def _text(self) -> Tensor:
        tower = self.clip.text().to(self.ranks.device)
        text = torch.zeros(self.samples, self.clip.embedding_width)
        for rows in self._share(self.samples, "Encoding captions", batch_size=512):
            chosen = self.prompts.samples[rows], self.prompts.captions[rows]
            text[rows] = tower.encode(list(map(self.index.caption, *chosen)))
        return self.ranks.sum(text)

    @cached_property
    def _inception(self) -> inception.GalipInception:
        return inception.GalipInception().to(self.ranks.device)

    @cached_property
    def _statistics(self) -> Gaussian:
        cache = StatisticsCache(self.reference, "fid-galip")
        if not self.ranks.any(not cache.path.exists())[0]:
            return cache.read()
        moments = Moments(inception.FEATURES, self.ranks.device)
        for rows in self._share(len(self.reference), "Measuring real photos"):
            pixels = self.reference.pixels(range(rows.start, rows.stop))
            moments.add(self._inception(from_bytes(pixels.to(self.ranks.device))))
        statistics = moments.gaussian(self.ranks.sum)
        self.ranks.on_main(lambda: cache.write(statistics))
        return statistics
