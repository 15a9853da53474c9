"""Fetch the pretrained weights for training and scoring, for nodes that have no network."""

from argparse import Namespace

from cafegan.cli.arguments import Parser, add_metrics, add_settings, chosen_settings
from cafegan.cli.submit import add_cluster_file, requested
from cafegan.config.metrics import DEFAULT_METRICS
from cafegan.runs.settings import settings_for_run


def add_arguments(parser: Parser) -> None:
    parser.epilog = "Give the run's --recipe, or any other settings that choose its networks."
    add_metrics(
        parser,
        nargs="*",
        default=DEFAULT_METRICS,
        help="those that you will score with [`evaluate`'s defaults]",
    )
    add_cluster_file(parser)
    add_settings(parser)


def run(arguments: Namespace) -> None:
    with requested(arguments):
        config = settings_for_run({"data": "."} | chosen_settings(arguments))

        from huggingface_hub.constants import HF_HUB_CACHE

        from cafegan.training.weights import load_weights

        load_weights(config, arguments.metrics)
    print(f"The weights are in {HF_HUB_CACHE}. Each node needs that folder, or a copy of it.")
