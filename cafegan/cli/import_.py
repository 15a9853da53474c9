"""Convert a checkpoint of the public GALIP or DF-GAN code into a model."""

from argparse import Namespace
from pathlib import Path

from cafegan.cli.arguments import Parser


def add_arguments(parser: Parser) -> None:
    kinds = parser.add_subparsers(dest="recipe", metavar="MODEL", required=True)
    galip, dfgan = kinds.add_parser("galip", help="GALIP"), kinds.add_parser("dfgan", help="DF-GAN")
    for kind in (galip, dfgan):
        kind.add_argument("file", type=Path, help="a state_epoch_N.pth")
        kind.add_argument("--out", type=Path, required=True, help="a new or empty folder")
    dfgan.add_argument("--text-encoder", type=Path, help="DAMSM's text_encoderN.pth")
    dfgan.add_argument("--vocabulary", type=Path, help="the dataset's captions_DAMSM.pickle")
    galip.set_defaults(text_encoder=None, vocabulary=None)


def run(arguments: Namespace) -> None:
    from cafegan.inference.importing import import_checkpoint

    damsm = arguments.text_encoder, arguments.vocabulary
    import_checkpoint(
        arguments.recipe, arguments.file, arguments.out, damsm if all(damsm) else None
    )
    print(f"The model is in {arguments.out}")
