"""`make bench`: time the product on this CPU, and write the figures under benchmarks/out/."""

import argparse
import json
from pathlib import Path

from benchmarks.saving import time_saving
from benchmarks.steps import time_steps

OUT = Path(__file__).parent / "out"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="*", default=["galip", "cafegan"])
    parser.add_argument("--size", default="paper")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--skip-saving", action="store_true")
    arguments = parser.parse_args()

    details, ratios = {}, {}
    for recipe in arguments.recipes:
        result = time_steps(recipe, arguments.size, arguments.batch_size, arguments.rounds)
        details[f"step/{recipe}"], ratios[f"step/{recipe}"] = result, result["ratio"]
        print(
            f"step/{recipe}: {result['ratio']:.2f}x the textbook as shipped, "
            f"{result['ratio_with_allocator']:.2f}x the textbook with our allocator setting"
        )
        for name, seconds in result["seconds"].items():
            print("  {}: {median:.2f} s ({least:.2f} to {most:.2f})".format(name, **seconds))
        print("  gradients differ by: D {d:.1e}, G {g:.1e}".format(**result["gradient_error"]))
    if not arguments.skip_saving:
        details["saving"] = time_saving(arguments.size)
        for name, value in details["saving"].items():
            print(f"saving/{name}: {value:.2f}")
    OUT.mkdir(exist_ok=True)
    for name, figures in (("ratios", ratios), ("details", details)):
        (OUT / f"{name}.json").write_text(json.dumps(figures, indent=2) + "\n")


if __name__ == "__main__":
    main()
