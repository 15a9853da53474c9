"""What `cafegan train` spends outside the bare step."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from benchmarks.figures import Figure, Figures
from cafegan.cli.main import main as command
from cafegan.config.resolve import resolve
from cafegan.training.loop import Loop
from cafegan.training.review import Review
from cafegan.training.step import Step

WARM_UPS = 2


def time_loop(name: str, size: str, batch_size: int, steps: int) -> Figures:
    """Each step is timed inside a real run, so that a drifting machine cancels out.

    Saves and picture grids come minutes apart. The run's last three steps each have both, timed to
    their end with training held up, and each step is charged its share by the default schedule.
    """
    spans: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def timed(kind: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started, result = time.perf_counter(), method(*arguments)
            spans[kind].append((started, time.perf_counter()))
            return result

        return call

    def save_and_wait(loop: Loop, save: Callable[[Loop], None] = Loop.save) -> None:
        save(loop)
        loop.saver.wait()

    def due(step: int) -> bool:
        return step > WARM_UPS + steps

    replaced = [
        (Step, "__call__", timed("step", Step.__call__)),
        (Loop, "save", timed("save", save_and_wait)),
        (Review, "_draw", timed("grid", Review._draw)),
        (Loop, "_checkpoint_due", lambda loop, _: due(loop.done)),
        (Review, "_due", lambda _, step, every: every > 0 and due(step)),
    ]
    with TemporaryDirectory() as folder, ExitStack() as patches:
        for replacement in replaced:
            patches.enter_context(patch.object(*replacement))
        data, run = Path(folder) / "data", Path(folder) / "run"
        flags = ["--size", size, "--batch-size", batch_size, "--steps", WARM_UPS + steps + 3]
        flags += ["--data", data, "--run", run, "--eval-every", 0, "--wandb.mode", "offline"]
        flags += ["--log-every", 1]  # Twenty times the default, so that every step shows its cost.
        for call in (["prepare", "shapes", "--out", data], ["train", *flags, "--device", "cpu"]):
            if command(list(map(str, call))):
                raise SystemExit(1)

    config = resolve({"size": size, "data": "."})
    save, grid = (Figure.of(*(end - start for start, end in spans[k])) for k in ("save", "grid"))
    shares = []
    for (start, end), (following, _) in zip(
        spans["step"][WARM_UPS:-3], spans["step"][WARM_UPS + 1 : -2], strict=True
    ):
        saves = max(1 / config.checkpoint_every, (end - start) / 60 / config.checkpoint_minutes)
        beside = following - end + saves * save.median + grid.median / config.sample_every
        shares.append(100 * beside / (end - start))
    return {
        f"{name}, percent beyond the step": Figure.of(*shares),
        f"{name}, seconds of a whole save": save,
        f"{name}, seconds of a grid": grid,
    }
