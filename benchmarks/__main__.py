"""`make bench`: time the product on this CPU, and write the figures under benchmarks/out/."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks.breakdown import break_down
from benchmarks.counts import count_both
from benchmarks.drawing import time_cold_sample, time_drawing
from benchmarks.figures import Figure, Figures
from benchmarks.loop import time_loop
from benchmarks.pair import Pair, configure
from benchmarks.processes import alone
from benchmarks.ranks import time_ranks
from benchmarks.saving import time_saving
from benchmarks.steps import time_step

OUT = Path(__file__).parent / "out"
RECIPES = ("galip", "cafegan", "cafegan-plus", "dfgan", "dfgan-plus")
STEP_SHAPES = {
    "step": ("paper", 8),
    "batch": ("paper", 4),
    "size": ("small", 8),
    "tiny": ("tiny", 16),
}
PARTS = (*STEP_SHAPES, "counts", "draw", "cold", "loop", "ranks", "breakdown", "saving")


def measure(part: str, recipes: list[str], rounds: int) -> Iterator[Figures]:
    if part in STEP_SHAPES:
        size, batch = STEP_SHAPES[part]
        suffix = "" if part == "step" else f"/{size}-{batch}"
        yield from (time_step(f"step/{r}{suffix}", r, size, batch, rounds) for r in recipes)
    elif part == "counts":
        yield from (count_both(f"counts/{r}", Pair(configure(r, "paper", 64))) for r in recipes)
    elif part == "draw":
        yield from (time_drawing(f"draw/{n}", "paper", n, max(rounds, 15 // n)) for n in (1, 16))
    elif part == "cold":
        yield time_cold_sample("paper", rounds + 2)
    elif part == "loop":
        yield alone(time_loop, "loop/paper", "paper", 8, rounds)
        yield alone(time_loop, "loop/tiny", "tiny", 16, 20 * rounds)
    elif part == "ranks":
        yield time_ranks("ranks/paper", "paper", 8, rounds)
        yield time_ranks("ranks/tiny", "tiny", 16, 10 * rounds)
    elif part == "breakdown":
        yield alone(break_down, "cafegan", "paper", 8)
    else:
        yield {f"saving, {name}": Figure.of(value) for name, value in time_saving("paper").items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    OUT.mkdir(exist_ok=True)
    figures: Figures = {}
    for part in arguments.parts:
        for new in measure(part, arguments.recipes, arguments.rounds):
            print(*(f"{name}: {figure}" for name, figure in new.items()), sep="\n", flush=True)
            figures |= new
            ratios = {name: figure.median for name, figure in figures.items() if "," not in name}
            details = {name: figure._asdict() for name, figure in figures.items()}
            for name, content in (("ratios", ratios), ("details", details)):
                (OUT / f"{name}.json").write_text(json.dumps(content, indent=2) + "\n")


if __name__ == "__main__":
    main()
