"""FID beside torchmetrics' on the same network, and its memory as the samples grow."""

import argparse
import os
import resource
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torchmetrics.image.fid import FrechetInceptionDistance
from torchvision.models import Inception3

from benchmarks.pair import CPU
from benchmarks.processes import alone
from cafegan.allocator import keep_freed_memory
from cafegan.cli.main import main as command
from cafegan.config.evaluation import EvaluationRequest
from cafegan.data.sources.shapes import list_shapes
from cafegan.evaluation.job import Job
from cafegan.metrics.inception import GalipInception, inception_weights
from cafegan.pretrained import read_weights
from cafegan.ranks import Ranks


class PlainInception(nn.Module):
    num_features = 2048

    def __init__(self) -> None:
        super().__init__()
        self.network = Inception3(aux_logits=False, transform_input=True, init_weights=False)
        self.network.load_state_dict(read_weights(inception_weights()))
        self.network.fc = nn.Identity()

    def forward(self, pixels: Tensor) -> Tensor:
        return self.network.eval()(F.interpolate(pixels / 255, 299, mode="bilinear"))


def ours(pictures: Path, real: Path) -> float:
    request = EvaluationRequest(str(pictures), metrics=("fid-galip",), reference=real)
    return Job(request, Ranks(CPU)).run()["metrics"]["fid-galip"]


@torch.no_grad()
def theirs(pictures: Path, real: Path) -> float:
    metric = FrechetInceptionDistance(PlainInception())
    for folder in (real, pictures):
        files = sorted(folder.iterdir())
        for start in range(0, len(files), 8):
            pixels = np.stack([Image.open(file) for file in files[start : start + 8]])
            metric.update(torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous(), folder == real)
    return float(metric.compute())


def time_fid(folder: Path, count: int) -> dict[str, Any]:
    """Both sides have our allocator setting, and load their network within the time."""
    keep_freed_memory()
    for split, photos in list_shapes(count, count).items():
        (folder / split).mkdir()
        for number, photo in enumerate(photos):
            (folder / split / f"{number}.jpg").write_bytes(photo.read())
    figures = {}
    for name, score in (("torchmetrics", theirs), ("first", ours), ("repeat", ours)):
        started = time.perf_counter()
        fid = score(folder / "train", folder / "test")
        figures[name] = {"fid": fid, "seconds": time.perf_counter() - started}
    return figures


def peak_megabytes(folder: Path, samples: int) -> float:
    """Inception keeps nothing between batches, so it runs once and its features are perturbed."""
    keep_freed_memory()
    embed, once = GalipInception.embed, {}

    def quick(network: GalipInception, inputs: Tensor) -> Tensor:
        if not once:
            once["features"] = embed(network, inputs)[0]
        return once["features"] + torch.rand(len(inputs), 2048)

    request = EvaluationRequest(
        str(folder / "run"), str(folder / "run/shapes"), ("fid-galip",), samples=samples
    )
    with patch.object(GalipInception, "embed", quick):
        Job(request, Ranks(CPU)).run()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pictures", type=int, default=400, help="on each side; 0 skips timing")
    parser.add_argument("--memory-at", type=int, nargs="*", default=[3000, 30_000])
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["CAFEGAN_CACHE"] = str(folder / "cache")
        if arguments.pictures:
            for side, figures in alone(time_fid, folder, arguments.pictures).items():
                print("{}: FID {fid:.4f} in {seconds:.1f} s".format(side, **figures), flush=True)
        if arguments.memory_at:
            untrained = "--recipe dfgan --steps 0 --wandb.mode disabled".split()  # noqa: SIM905
            alone(command, ["train", "--run", str(folder / "run"), *untrained])
        for samples in arguments.memory_at:
            print(f"{samples:,} samples: {alone(peak_megabytes, folder, samples):.0f} MB at most")


if __name__ == "__main__":
    main()
