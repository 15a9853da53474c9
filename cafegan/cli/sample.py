"""Draw pictures of prompts, and a labelled grid."""

from argparse import Namespace
from pathlib import Path

import cafegan
from cafegan.cli.arguments import Parser, add_device, add_model, at_least


def add_arguments(parser: Parser) -> None:
    add_model(parser)
    parser.add_argument("prompts", nargs="+", metavar="prompt", help="each one in quotes")
    parser.add_argument("--out", type=Path, required=True, help="the pictures' folder")
    parser.add_argument("--seed", type=at_least(0), default=0, help="the first picture's seed")
    parser.add_argument("--count", type=at_least(1), default=1, help="pictures of each prompt")
    add_device(parser)


def run(arguments: Namespace) -> None:
    from cafegan.inference.pictures import save_samples

    model = cafegan.load(arguments.model, arguments.device)
    images = model.generate(arguments.prompts, arguments.seed, arguments.count)
    grid = save_samples(images, arguments.prompts, arguments.seed, arguments.out)
    print(f"Wrote {len(images)} picture(s) and {grid}")
