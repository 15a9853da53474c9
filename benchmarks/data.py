"""The loader beside a stock WebDataset pipeline, and how the data path grows with the samples."""

import argparse
import os
import random
import resource
import statistics
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import torch
import webdataset
from PIL import Image
from pyarrow import parquet
from torchvision import transforms

from benchmarks.pair import CPU, configure
from benchmarks.processes import alone
from cafegan.allocator import keep_freed_memory
from cafegan.cli.main import main as command
from cafegan.data.captions import CaptionCache
from cafegan.data.dataset import Dataset
from cafegan.data.images import to_jpeg
from cafegan.data.index import Index
from cafegan.data.loader import Batches
from cafegan.data.sources.folder import list_pictures

BATCH, TIMED_BATCHES, ROUNDS, SAMPLES = 64, 12, 5, 1000


def prepare(scratch: Path, pictures: Iterator[bytes]) -> float:
    """Seconds that `prepare table` takes over these pictures."""
    schema = pyarrow.schema([("image", pyarrow.binary()), ("text", pyarrow.string())])
    with parquet.ParquetWriter(scratch / "table.parquet", schema) as table:
        while part := list(islice(pictures, 1000)):
            table.write_table(
                pyarrow.table([part, ["a photo of a thing"] * len(part)], schema=schema)
            )
    started = time.perf_counter()
    flags = ["--out", str(scratch / "data"), "--test-share", "0"]
    if command(["prepare", "table", str(scratch / "table.parquet"), *flags]):
        raise SystemExit(1)
    return time.perf_counter() - started


def ours(data: Path, workers: int) -> Iterator[Any]:
    captions = CaptionCache(Index(Dataset.open(data).split("train")), "zeros")
    for shard in captions.missing_shards():
        captions.fill(shard, lambda texts: np.zeros((len(texts), 512), np.float32))
    return Batches(captions, configure("cafegan", "paper", BATCH)).stream(
        range(10**6), workers, CPU
    )


def stock(shard: Path, workers: int) -> Iterator[Any]:
    """The field's transforms, as the public code has them."""
    steps = [transforms.Resize(304), transforms.RandomCrop(256), transforms.RandomHorizontalFlip()]
    steps += [transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.5] * 3)]
    samples = webdataset.WebDataset(str(shard), resampled=True, shardshuffle=False).shuffle(100)
    pairs = samples.decode("pil").to_tuple("jpg", "txt").map_tuple(transforms.Compose(steps), None)
    return iter(torch.utils.data.DataLoader(pairs, BATCH, num_workers=workers))


def time_loaders(scratch: Path, photos: Path, workers: int) -> None:
    keep_freed_memory()
    torch.set_num_threads(1)
    originals = random.Random(0).choices([p.read() for p in list_pictures(photos)], k=SAMPLES)
    with webdataset.TarWriter(str(scratch / "originals.tar"), encoder=False) as tar:
        for number, photo in enumerate(originals):
            tar.write({"__key__": str(number), "jpg": photo, "txt": b"a photo of a thing"})
    print(f"prepare: {SAMPLES / prepare(scratch, iter(originals)):.0f} photos/s")
    loaders = {
        "ours": lambda: ours(scratch / "data", workers),
        "stock, on the original photos": lambda: stock(scratch / "originals.tar", workers),
        "stock, on our shards": lambda: stock(scratch / "data/train-000000.tar", workers),
    }
    speeds: dict[str, list[float]] = {name: [] for name in loaders}
    for _ in range(ROUNDS):
        for name, start in loaders.items():
            batches = start()  # Anew each time, so that no idle loader's workers run ahead.
            list(islice(batches, 4))
            started = time.perf_counter()
            list(islice(batches, TIMED_BATCHES))
            speeds[name].append(BATCH * TIMED_BATCHES / (time.perf_counter() - started))
            del batches
    for name, each in speeds.items():
        print(
            f"{name}: {statistics.median(each):.0f} samples/s ({min(each):.0f} to {max(each):.0f})"
        )


def prepare_small_pictures(scratch: Path, count: int) -> str:
    picture = to_jpeg(Image.effect_mandelbrot((32, 32), (-2, -1, 1, 1), 50).convert("RGB"))
    seconds = prepare(scratch, (picture + b"%d" % number for number in range(count)))
    return f"prepare {seconds:.0f} s, {peak_megabytes():.0f} MB"


def index(scratch: Path) -> str:
    started = time.perf_counter()
    Dataset.open(scratch / "data").split("train")
    seconds = time.perf_counter() - started
    ours(scratch / "data", 0)
    return f"index {seconds:.0f} s"


def start_again(scratch: Path) -> str:
    started = time.perf_counter()
    next(batches := ours(scratch / "data", 0))
    seconds = time.perf_counter() - started
    for _ in islice(batches, 100):
        pass
    return f"second start {seconds:.2f} s, loader {peak_megabytes():.0f} MB with torch"


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs to time the loaders on")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--scale", type=int, nargs="*", default=[100_000, 1_000_000])
    arguments = parser.parse_args()
    for count in [*([None] if arguments.photos else []), *arguments.scale]:
        with tempfile.TemporaryDirectory() as name:
            os.environ["CAFEGAN_CACHE"] = str((scratch := Path(name)) / "cache")
            if count is None:
                time_loaders(scratch, arguments.photos, arguments.workers)
                continue
            figures = [alone(prepare_small_pictures, scratch, count)]
            figures += [alone(part, scratch) for part in (index, start_again)]
            print(f"{count:,} samples: {'; '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
