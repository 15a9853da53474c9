"""Write a dataset as WebDataset shards."""

from argparse import ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

from cafegan.cli.arguments import Parser, at_least
from cafegan.data.skipped import MOST_SKIPPED, SKIPPED_FILE
from cafegan.scratch import scratch_in
from cafegan.signals import interrupt_on_sigterm


def add_arguments(parser: Parser) -> None:
    sources = parser.add_subparsers(dest="kind", metavar="SOURCE", required=True)
    cub = sources.add_parser("cub", help="CUB-200-2011, split by species")
    cub.add_argument("source", type=Path, help="CUB_200_2011.tgz, or the folder that holds it")
    cub.add_argument("--captions", type=Path, help="their folder or archive, if it is elsewhere")
    cub.add_argument(
        "--for-tuning",
        action="store_true",
        help="leave the test species out, and test on a quarter of the train species",
    )
    coco = sources.add_parser("coco", help="COCO 2014 or 2017, with val as the test split")
    coco.add_argument("sources", nargs="+", type=Path, metavar="source", help="a folder, or zips")
    coco.add_argument("--year", type=int, choices=(2014, 2017), help="needed if both are there")
    folder = sources.add_parser("folder", help="pictures with .txt files or a metadata table")
    folder.add_argument("source", type=Path)
    table = sources.add_parser("table", help="CSV, TSV, JSON Lines or Parquet")
    table.add_argument("sources", nargs="+", type=Path, metavar="table")
    table.add_argument("--images", type=Path, help="where its paths start [the table's folder]")
    shapes = sources.add_parser("shapes", help="generated shapes with 54 captions")
    shapes.add_argument("--train-samples", type=at_least(1), default=972)
    shapes.add_argument("--test-samples", type=at_least(0), default=216)
    for source in (folder, table):
        for role in ("image", "caption", "split"):
            source.add_argument(f"--{role}-column", metavar="NAME", help="if its name is unusual")
        source.add_argument(
            "--test-share", type=_share, help="held out, if there is no split [0.1]"
        )
        source.add_argument("--seed", type=at_least(0), default=0, help="of that split")
    for source in (cub, coco, folder, table, shapes):
        source.add_argument("--out", type=Path, required=True, help="the dataset's folder")
        source.add_argument("--samples-per-shard", type=at_least(1), default=1000)
        source.add_argument(
            "--most-skipped",
            type=_share,
            default=MOST_SKIPPED,
            metavar="SHARE",
            help=f"fail if more of the items than this are unusable [{MOST_SKIPPED}]",
        )


def run(arguments: Namespace) -> None:
    from cafegan.data.writer import check_out, write_dataset

    out = arguments.out
    check_out(out)
    # Beside the dataset, since the system's temporary folder is often small.
    with interrupt_on_sigterm(), scratch_in(out.resolve().parent) as scratch:
        sizes = arguments.samples_per_shard, arguments.most_skipped
        manifest = write_dataset(*_listed(arguments, scratch), out, *sizes)
    for name, split in manifest.splits.items():
        print(f"{name}: {split.samples:,} samples, {split.captions:,} captions")
    for name in {"train", "test"} - manifest.splits.keys():
        print(f"There is no {name} split.")
    if arguments.kind == "folder" and any(s.captions > s.samples for s in manifest.splits.values()):
        print("Some pictures have several captions: each line of a .txt, or row, is one.")
    for cause, count in manifest.skipped.items():
        print(f"skipped, {cause}: {count:,}")
    if manifest.skipped:
        print(f"The skipped items are listed in {out / SKIPPED_FILE}")
    if not manifest.metadata_removed:
        print("An earlier release wrote it, with the photos' EXIF. A new --out would hold none.")
    print(f"The dataset is in {out}")


def _listed(arguments: Namespace, scratch: Path) -> tuple[str, Any]:
    """The source's name, and its photos by split."""
    from cafegan.data.photo import surveyed
    from cafegan.data.sources import coco, cub, folder, rows, shapes, table
    from cafegan.data.splits import divide

    kind = arguments.kind
    if kind == "shapes":
        return kind, shapes.list_shapes(arguments.train_samples, arguments.test_samples)
    if kind in ("folder", "table"):
        columns = rows.Columns(
            arguments.image_column, arguments.caption_column, arguments.split_column
        )
        if kind == "folder":
            photos = folder.list_folder(arguments.source, columns)
        else:
            photos = table.list_tables(arguments.sources, columns, arguments.images, scratch)
        return kind, divide(surveyed(photos), arguments.test_share, arguments.seed)
    if kind == "coco":
        year, splits = coco.list_coco(arguments.sources, arguments.year)
        kind = f"coco-{year}"
    else:
        splits = cub.list_cub(arguments.source, arguments.captions, scratch, arguments.for_tuning)
    return kind, {name: surveyed(photos) for name, photos in splits.items()}


def _share(text: str) -> float:
    share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 0 <= share <= 1:
        raise ArgumentTypeError("give a share from 0 to 1, such as 0.1")
    return share
