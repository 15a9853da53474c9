"""Score a model on a dataset's test split."""

import json
from argparse import Namespace
from datetime import timedelta
from typing import Any

from cafegan.cli.arguments import Parser, add_device, add_model, at_least
from cafegan.config.metrics import DEFAULT_METRICS, METRICS
from cafegan.data.dataset import Dataset
from cafegan.inference.stored import find_model


def add_arguments(parser: Parser) -> None:
    add_model(parser)
    parser.add_argument("--data", required=True, help="a prepared dataset")
    parser.add_argument(
        "--metrics",
        nargs="+",
        type=str.lower,
        choices=METRICS,
        default=DEFAULT_METRICS,
        metavar="NAME",
        help="; ".join(f"{name}: {metric.meaning}" for name, metric in METRICS.items()),
    )
    parser.add_argument(
        "--samples", type=at_least(2), help="pictures to generate [the run's --eval-samples]"
    )
    parser.add_argument("--seed", type=at_least(0), default=0)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_device(parser)


def run(arguments: Namespace) -> None:
    stored, split = find_model(arguments.model), Dataset.open(arguments.data).split("test")

    from cafegan.evaluation.evaluator import Evaluator
    from cafegan.inference.model import Model
    from cafegan.ranks import Ranks

    ranks = Ranks.join(arguments.device, timedelta(minutes=30))
    model, about = Model(stored, ranks.device), stored.description
    samples = arguments.samples or about.eval_samples
    evaluator = Evaluator(split, about.model, model.clip, samples, arguments.seed, ranks)
    scores = evaluator.score(model.generator, arguments.metrics)
    scores |= {"model": str(stored.folder), "step": about.step}
    if ranks.is_main:
        print(json.dumps(scores, indent=2) if arguments.json else summary(scores))


def summary(scores: dict[str, Any]) -> str:
    figures = [f"{name}: {value:.4f}" for name, value in scores["metrics"].items()]
    return "\n".join([*figures, " ".join([f"{scores['samples']:,} samples.", *scores["notes"]])])
