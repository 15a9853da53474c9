"""Draw pictures of prompts and a labelled grid, or the way between two prompts or two seeds."""

from argparse import Namespace
from pathlib import Path

import cafegan
from cafegan.cli.arguments import (
    Parser,
    add_cuda_graph,
    add_device,
    add_model,
    add_truncation,
    at_least,
)
from cafegan.errors import UserError


def add_arguments(parser: Parser) -> None:
    add_model(parser)
    parser.add_argument("prompts", nargs="*", metavar="prompt", help="each one in quotes")
    parser.leftovers = "prompts"
    parser.add_argument(
        "--prompts-file",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="one prompt a line",
    )
    parser.add_argument("--out", type=Path, required=True, help="the pictures' folder")
    parser.add_argument("--seed", type=at_least(0), default=0, help="the first picture's seed")
    parser.add_argument("--count", type=at_least(1), default=1, help="pictures of each prompt")
    parser.add_argument(
        "--best-of", type=at_least(1), default=1, metavar="N", help="keep CLIP's choice of each N"
    )
    add_truncation(parser)
    way = parser.add_argument_group("interpolation")
    way.add_argument(
        "--interpolate",
        type=at_least(2),
        metavar="FRAMES",
        help="go from the first prompt to the second, or from --seed to --to-seed",
    )
    way.add_argument("--to-seed", type=at_least(0), help="the last frame's seed")
    way.add_argument("--gif", action="store_true", help="write a GIF as well as the strip")
    add_device(parser)
    add_cuda_graph(parser)


def run(arguments: Namespace) -> None:
    from cafegan.data.sources.prompts import read_prompts
    from cafegan.inference.pictures import save_interpolation, save_samples

    prompts = arguments.prompts
    prompts += [prompt for file in arguments.prompts_file for prompt in read_prompts(file)]
    if not prompts:
        raise UserError("There is no prompt. Give one in quotes, or a --prompts-file.")
    if not arguments.interpolate and (arguments.gif or arguments.to_seed is not None):
        raise UserError("--gif and --to-seed belong to an interpolation. Add --interpolate FRAMES.")
    if arguments.interpolate and (arguments.count, arguments.best_of) != (1, 1):
        raise UserError("--interpolate draws one strip. Leave out --count and --best-of.")

    model = cafegan.load(arguments.model, arguments.device, arguments.cuda_graph)
    seed, truncation = arguments.seed, arguments.truncation
    if arguments.interpolate:
        seeds = seed, seed if arguments.to_seed is None else arguments.to_seed
        frames = model.interpolate(prompts, seeds, arguments.interpolate, truncation=truncation)
        print("Wrote", *save_interpolation(frames, arguments.out, arguments.gif))
    else:
        choice = {"truncation": truncation, "best_of": arguments.best_of}
        images = model.pictures(prompts, seed, arguments.count, **choice)
        grid = save_samples(images, prompts, arguments.count, arguments.out)
        print(f"Wrote {len(prompts) * arguments.count} picture(s) and {grid}")
