"""Score a model, or a folder of pictures, against a dataset's test split."""

import json
from argparse import Namespace
from dataclasses import fields
from datetime import timedelta
from pathlib import Path
from typing import Any

from cafegan.cli.arguments import (
    Parser,
    add_cuda_graph,
    add_device,
    add_metrics,
    add_truncation,
    add_weights,
    at_least,
)
from cafegan.config.evaluation import EvaluationRequest
from cafegan.config.metrics import DEFAULT_METRICS, FRECHET_METRICS, METRICS
from cafegan.runs.protocols import grouped_names, reference_in_words
from cafegan.scratch import write_output
from cafegan.storage import check_new


def add_arguments(parser: Parser) -> None:
    add_request(parser)
    parser.add_argument("--out", type=Path, metavar="FILE", help="write the JSON object there too")


def add_request(parser: Parser) -> None:
    parser.add_argument("model", help="a run, a checkpoint, an export, or a folder of pictures")
    parser.add_argument("--data", help="a prepared dataset, or held-out shards")
    add_metrics(
        parser,
        default=DEFAULT_METRICS,
        help="; ".join(f"{name}: {metric.meaning}" for name, metric in METRICS.items()),
    )
    parser.add_argument("--split", type=str.lower, choices=("test", "val", "train"), default="test")
    parser.add_argument(
        "--samples", type=at_least(2), help="pictures to score [the run's --eval-samples, or all]"
    )
    parser.add_argument("--seed", type=at_least(0), default=0)
    add_truncation(parser)
    parser.add_argument("--crop-size", type=at_least(1), help="side of the real photos' crops")
    parser.add_argument(
        "--reference", type=Path, help="a folder of real pictures, or an .npz of their statistics"
    )
    parser.add_argument(
        "--reference-protocol",
        type=str.lower,
        choices=FRECHET_METRICS,
        help="how the .npz was made, if it does not say",
    )
    add_weights(parser)
    parser.add_argument("--batch-size", type=at_least(1), help="pictures at once on each rank")
    parser.add_argument("--save-statistics", type=Path, metavar="FILE", help="write the real .npz")
    parser.add_argument("--save-pictures", type=Path, metavar="DIR", help="write PNGs and captions")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_device(parser)
    add_cuda_graph(parser)


def request_of(arguments: Namespace) -> EvaluationRequest:
    given = {field.name: getattr(arguments, field.name) for field in fields(EvaluationRequest)}
    given["weights"] = dict(arguments.weights)
    return EvaluationRequest(**given)


def run(arguments: Namespace) -> None:
    from cafegan.evaluation.job import Job
    from cafegan.ranks import Ranks

    if arguments.out:
        check_new(arguments.out)
    ranks = Ranks.join(arguments.device, timedelta(minutes=30))
    result = Job(request_of(arguments), ranks).run()
    if ranks.is_main:
        show(result, arguments.json)
        if arguments.out:
            write_output(arguments.out, json.dumps(result, indent=2) + "\n")
    ranks.leave()


def show(result: dict[str, Any], as_json: bool) -> None:
    print(json.dumps(result, indent=2) if as_json else summary(result))


def summary(result: dict[str, Any]) -> str:
    figures = [f"{name}: {x:.{METRICS[name].decimals}f}" for name, x in result["metrics"].items()]
    protocols = result["protocols"]
    by_reference = grouped_names({name: reference_in_words(p) for name, p in protocols.items()})
    by_weights = grouped_names({name: p.get("weights") for name, p in protocols.items()})
    how = [f"{result['samples']:,} samples."]
    how += [f"Reference for {names}: {words}." for words, names in by_reference.items()]
    how += [f"Weights for {names}: {own}, not the published." for own, names in by_weights.items()]
    return "\n".join([*figures, *how, *result["notes"]])
