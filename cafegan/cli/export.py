"""Write a generator as safetensors, with its config and a model card."""

from argparse import Namespace
from pathlib import Path

from cafegan.cli.arguments import Parser, add_model
from cafegan.inference.export import export
from cafegan.runs.stored import find_model


def add_arguments(parser: Parser) -> None:
    add_model(parser)
    parser.add_argument("--out", type=Path, required=True, help="a new or empty folder")


def run(arguments: Namespace) -> None:
    model = find_model(arguments.model)
    export(model, arguments.out)
    print(f"Exported step {model.description.step} to {arguments.out}")
