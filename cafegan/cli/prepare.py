"""Write a dataset as WebDataset shards."""

from argparse import Namespace
from pathlib import Path

from cafegan.cli.arguments import Parser, at_least


def add_arguments(parser: Parser) -> None:
    sources = parser.add_subparsers(dest="kind", metavar="SOURCE", required=True)
    cub = sources.add_parser("cub", help="CUB-200-2011, split by species")
    cub.add_argument("source", type=Path, help="the folder that holds CUB_200_2011/ and text/")
    cub.add_argument("--captions", type=Path, help="the captions' folder, if it is elsewhere")
    shapes = sources.add_parser("shapes", help="generated shapes with 54 captions")
    shapes.add_argument("--train-samples", type=at_least(1), default=972)
    shapes.add_argument("--test-samples", type=at_least(0), default=216)
    for source in (cub, shapes):
        source.add_argument("--out", type=Path, required=True, help="the dataset's folder")
        source.add_argument("--samples-per-shard", type=at_least(1), default=1000)


def run(arguments: Namespace) -> None:
    from cafegan.data.sources.cub import list_cub
    from cafegan.data.sources.shapes import list_shapes
    from cafegan.data.writer import write_dataset

    if arguments.kind == "cub":
        splits = list_cub(arguments.source, arguments.captions)
    else:
        splits = list_shapes(arguments.train_samples, arguments.test_samples)
    dataset = write_dataset(arguments.kind, splits, arguments.out, arguments.samples_per_shard)
    for name, split in dataset.manifest.splits.items():
        print(f"{name}: {split.samples:,} samples, {split.captions:,} captions")
    print(f"The dataset is in {arguments.out}")
