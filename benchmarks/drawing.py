"""From a prompt to a picture: in a loaded model, and from a cold start."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

import cafegan
from benchmarks.figures import PRODUCT, Figure, Figures, Work, against_the_textbook, seconds
from benchmarks.pair import Pair, configure
from cafegan.inference.export import model_folder
from cafegan.inference.weights import storable
from cafegan.models.calibration import calibrate
from cafegan.models.pixels import to_bytes
from cafegan.runs.checkpoints import GENERATOR_FILE
from cafegan.runs.stored import Description


def time_drawing(name: str, size: str, count: int, rounds: int) -> Figures:
    prompts = [f"this small bird has {n} white spots on its black wings" for n in range(count)]
    with TemporaryDirectory() as folder:
        _export(size, prompts, model := Path(folder) / "model")
        return against_the_textbook(name, partial(_prepare, size, prompts, model), _compare, rounds)


def time_cold_sample(size: str, rounds: int) -> Figures:
    def python(*arguments: object) -> float:
        call = [sys.executable, *map(str, arguments)]
        return seconds(lambda: subprocess.run(call, check=True, stdout=subprocess.DEVNULL))

    with TemporaryDirectory() as folder:
        _export(size, ["a bird"], model := Path(folder) / "model")
        sample = "-m", "cafegan", "sample", model, "a small yellow bird", "--out", folder
        times = [(python("-c", "import torch, open_clip"), python(*sample)) for _ in range(rounds)]
    return {
        "cold sample, seconds beyond the imports": Figure.of(*(b - a for a, b in times)),
        "cold sample, seconds of the imports": Figure.of(*(a for a, _ in times)),
    }


def _noise(pair: Pair, count: int) -> torch.Tensor:
    """That of `generate`'s first seed."""
    width = pair.config.model.generator.noise_width
    noise = np.random.default_rng(0).standard_normal(width, dtype=np.float32)
    return torch.from_numpy(noise).repeat(count, 1)


def _export(size: str, prompts: list[str], out: Path) -> None:
    """The textbook normalises by the batch at hand, so the model stores that batch's statistics."""
    pair = Pair(configure("cafegan", size, max(2, len(prompts))))
    generator = pair.networks().generator
    calibrate(generator, [(_noise(pair, len(prompts)), pair.clip.text().encode(prompts))])
    with model_folder(out, Description.of(pair.config), None) as folder:
        save_file(storable(generator.state_dict()), folder / GENERATOR_FILE)


def _prepare(size: str, prompts: list[str], model: Path, contender: str) -> tuple[Work, Work]:
    if contender == PRODUCT:
        work = partial(cafegan.load(model, "cpu").generate, prompts)
        return work, work
    pair = Pair(configure("cafegan", size, max(2, len(prompts))))
    textbook, tokenize, noise = pair.textbook, pair.clip.text().tokenize, _noise(pair, len(prompts))

    @torch.no_grad()
    def draw() -> list[Image.Image]:
        images = textbook.generate(noise, textbook.clip.encode_text(tokenize(prompts)))
        return list(map(Image.fromarray, to_bytes(images).permute(0, 2, 3, 1).numpy()))

    return draw, draw


def _compare(ours: list[Image.Image], theirs: list[Image.Image]) -> Figures:
    gap = np.abs(np.array(ours, dtype=int) - np.array(theirs, dtype=int)).max()
    if gap > 1:
        raise SystemExit(f"The pictures differ by {gap} levels, so a ratio means nothing.")
    return {"levels by which the pictures differ": Figure.of(float(gap))}
