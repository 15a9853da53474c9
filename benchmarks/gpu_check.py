"""`make gpu-check`: on this GPU, how does the step compare with the textbook's, and does it learn?

`cafegan doctor` times a user's own run. This needs no network and no data.
CLIP has random weights, which cost the same time.
"""

import argparse
import gc
import json
import math
import shutil
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torchvision.models import Inception3

import cafegan
from benchmarks.pair import Pair, configure, relative_errors
from cafegan.cli.main import main as command
from cafegan.config.resolve import PRESETS, preset_names
from cafegan.config.schema import ClipConfig
from cafegan.data.sources.shapes import SCENES, share_with_right_colours
from cafegan.devices import tensor_float32
from cafegan.inference.pictures import grid
from cafegan.models.clip import RANDOM, Clip
from cafegan.runs.folder import RunFolder
from cafegan.training.trials import Trials

CUDA = torch.device("cuda")
RTX_4090_BUDGET = 22e9
SECONDS_TO_START_CHECKS = 7 * 60
GRADIENT_TOLERANCE = {"bf16": 0.25, "fp16": 0.1}

Figures = dict[str, Any]


@cache
def random_clip(recipe: str) -> Clip:
    preprocessing = configure(recipe, "paper", 2).model.clip.preprocessing
    return Clip(ClipConfig(pretrained=RANDOM, preprocessing=preprocessing))


def paper_pair(recipe: str, batch_size: int, **settings: Any) -> Pair:
    settings["model.clip.pretrained"] = RANDOM
    return Pair(configure(recipe, "paper", batch_size, **settings), CUDA, random_clip(recipe))


def median_seconds(work: Callable[[], Any], warm_up: int = 5, repeats: int = 15) -> float:
    times = []
    for _ in range(warm_up + repeats):
        started = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[warm_up:])


def write_profile(work: Callable[[], Any], path: Path) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total)
    lines = [f"{k.device_time_total / 1e3:7.2f} ms {k.count:5d}x {k.key[:150]}" for k in kernels]
    path.write_text("\n".join(lines) + "\n")


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def require(condition: bool, claim: str) -> None:
    if not condition:
        raise AssertionError(claim)


def train(run: Path, data: Path, *flags: Any) -> RunFolder:
    fixed = ["--model.clip.pretrained", RANDOM, "--wandb.mode", "disabled", "--eval-every", 0]
    status = command([str(x) for x in ("train", "--run", run, "--data", data, *fixed, *flags)])
    require(status == 0, "training ends well")
    return RunFolder(run)


def half_precision(figures: Figures, data: Path, out: Path) -> None:
    """Each recipe takes eager steps in both half precisions, with gradients near float32's."""
    still = {"optim.lr_d": 1e-12, "optim.orthogonalise": False}  # That would magnify rounding.
    for recipe in preset_names("recipe"):
        with tensor_float32(False):
            true = paper_pair(recipe, 8, **still).product_gradients()
        for precision, tolerance in GRADIENT_TOLERANCE.items():
            pair = paper_pair(recipe, 8, precision=precision, **still)
            if pair.config.model.discriminator.reads == "resnet":
                tolerance *= 3  # Rounding flips its ReLUs too.
            if precision == "fp16":  # The first scale is too high by design, and skips steps.
                for learner in (pair.product.g, pair.product.d):
                    learner.scaler = torch.amp.GradScaler(init_scale=1024)
            errors = figures[f"{recipe}/{precision}"] = relative_errors(
                pair.product_gradients(), true
            )
            require(all(e < tolerance for e in errors.values()), f"gradients within {tolerance}")
            losses = [pair.product(pair.batch) for _ in range(3)][-1]
            require(all(loss.isfinite() for loss in losses.values()), "finite losses")


def speed(figures: Figures, data: Path, out: Path) -> None:
    """`cafegan` as a short run trains, beside the textbook under fp16."""
    square = torch.randn(8192, 8192, device=CUDA, dtype=torch.bfloat16)
    peak = 2 * 8192**3 / median_seconds(lambda: square @ square)
    figures["measured_peak_tflops"] = peak / 1e12
    flop_per_sample = paper_pair("cafegan", 4, precision="bf16").product_flop_per_sample()
    figures["gflop_per_sample"] = flop_per_sample / 1e9

    for batch_size in (64, 8):
        row = figures[f"batch_{batch_size}"] = {}
        row["product_bf16"] = time_step(
            batch_size, "product", out / f"gpu-profile-{batch_size}.txt"
        )
        row["textbook_fp16"] = time_step(batch_size, "textbook")
        ours, theirs = (side["samples_per_second"] for side in row.values())
        if ours and theirs:
            row |= {"ratio": ours / theirs, "share_of_peak": ours * flop_per_sample / peak}


def compiled(figures: Figures, data: Path, out: Path) -> None:
    """`cafegan` at batch 64, compiled as in a long run."""
    figures |= time_step(64, "compiled", out / "gpu-profile-compiled.txt")


def time_step(batch_size: int, side: str, profile: Path | None = None) -> Figures:
    free_memory()
    precision, started = "fp16" if side == "textbook" else "bf16", time.perf_counter()
    pair = paper_pair("cafegan", batch_size, precision=precision, compile=side == "compiled")
    try:
        if profile is None:
            torch.backends.cudnn.benchmark = True
            seconds = median_seconds(lambda: pair.textbook.step(pair.inputs))
        else:
            step = pair.product
            with tensor_float32(True):
                Trials(step, 0)(pair.batch)
                seconds = median_seconds(lambda: step(pair.batch))
                write_profile(lambda: step(pair.batch), profile)
    except torch.OutOfMemoryError:
        return {"samples_per_second": None}
    figures = {
        "samples_per_second": batch_size / seconds,
        "peak_reserved_gb": torch.cuda.max_memory_reserved() / 1e9,
        "seconds_with_warm_up": time.perf_counter() - started,
    }
    print(f"{side}, batch {batch_size}: {figures}", flush=True)  # In case a later one never ends.
    return figures


def default_run(figures: Figures, data: Path, out: Path) -> None:
    """The default `paper` run within an RTX 4090's memory; then resuming, sampling and scoring."""
    total = torch.cuda.get_device_properties(CUDA).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, RTX_4090_BUDGET / total))
    flags = ["--sample-every", 60, "--eval-every", 60, "--eval-samples", 64]
    try:
        card = patch("cafegan.training.machine.memory_bytes", return_value=min(total, 24e9))
        with card, random_inception():
            run = train(data.parent / "paper", data, "--steps", 100, *flags)
            figures["peak_reserved_gb"] = torch.cuda.max_memory_reserved() / 1e9
            free_memory()
            train(run.path, data, "--steps", 120, "--checkpoint-every", 110)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    rows = {row["step"]: row for row in run.log.rows()}
    require(list(rows) == [20, 40, 60, 80, 100, 110, 120], "the resumed run logs each step once")
    figures["micro_batches"] = run.checkpoints()[-1].config.micro_batches
    figures["checkpoint_pause_seconds"] = rows[120]["time/checkpoint"]

    model = cafegan.load(run.path)
    prompt = "a small yellow bird with black wings"
    figures["prompt_to_image_ms"] = 1e3 * median_seconds(lambda: model.generate(prompt))
    scores = [row["fid-galip"] for row in rows.values() if "fid-galip" in row]
    require(len(scores) == 3 and all(map(math.isfinite, scores)), "three finite scores")


@contextmanager
def random_inception() -> Iterator[None]:
    """Like the random CLIP, it costs the same time and memory, and its scores mean nothing."""
    weights = Inception3(aux_logits=False, init_weights=False).state_dict()
    with (
        patch("cafegan.metrics.inception.download"),
        patch("cafegan.metrics.inception.read_weights", return_value=weights),
    ):
        yield


def learning(figures: Figures, data: Path, out: Path) -> None:
    """`tiny` learns the shapes' colours, even through a random CLIP."""
    started = time.perf_counter()
    flags = "--size", "tiny", "--config", PRESETS / "demo.yaml", "--sample-every", 0
    run = train(data.parent / "tiny", data, *flags, "--steps", 4000)
    figures["seconds"] = time.perf_counter() - started
    figures["samples_per_second"] = run.log.rows()[-2]["samples_per_second"]
    prompts = [scene.caption for scene in SCENES]
    images = cafegan.load(run.path).generate(prompts, count=2)
    grid(images, prompts).save(out / "gpu-shapes.png")
    figures["right_colours"] = share_with_right_colours(images)
    require(figures["right_colours"] >= 0.9, "the prompt's colours in 90% of pictures")


USUAL = (speed, default_run, learning, half_precision)
CHECKS = {check.__name__: check for check in (*USUAL, compiled)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=[c.__name__ for c in USUAL])
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "out")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(2, "This check needs a CUDA GPU, and torch finds none.\n")
    arguments.out.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp())
    results: Figures = {"card": torch.cuda.get_device_name(), "torch": torch.__version__}
    deadline = time.perf_counter() + SECONDS_TO_START_CHECKS
    # The random networks' statistics must not reach the user's own cache.
    with patch.dict("os.environ", CAFEGAN_CACHE=str(scratch / "cache")):
        command(["prepare", "shapes", "--out", str(scratch / "shapes")])
        for name in arguments.checks:
            figures = results[name] = {}
            started = time.perf_counter()
            free_memory()
            try:
                require(started < deadline, "there is time to start: run it alone, with --checks")
                CHECKS[name](figures, scratch / "shapes", arguments.out)
            except Exception as error:  # The other checks still have something to say.
                traceback.print_exc()
                figures["failed"] = repr(error)[:300]
            finally:
                figures["check_seconds"] = time.perf_counter() - started
                (arguments.out / "gpu.json").write_text(json.dumps(results, indent=2) + "\n")
    shutil.rmtree(scratch)
    print(json.dumps(results, indent=2))
    raise SystemExit(any("failed" in results[name] for name in arguments.checks))


if __name__ == "__main__":
    main()
