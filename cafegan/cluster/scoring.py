"""`evaluate` as a job."""

from dataclasses import fields, replace
from pathlib import Path

from cafegan.cluster.errand import Errand
from cafegan.cluster.fitting import fitted
from cafegan.cluster.launcher import next_job_folder
from cafegan.cluster.request import Request
from cafegan.config.data import concealed
from cafegan.config.evaluation import EvaluationRequest
from cafegan.config.settings import flag

JOBS = Path("evaluations")


def scoring_job(
    evaluation: EvaluationRequest, device: str, request: Request, local: bool, dry_run: bool
) -> Errand:
    if not local:
        request = fitted(request, "evaluate", "unused" if device == "cpu" else "welcome", dry_run)
    device = "cuda" if request.gpus_per_node and device == "auto" else device
    evaluation = replace(evaluation, data=evaluation.data and concealed(evaluation.data))
    command = ["evaluate", f"--device={device}", *_words(evaluation)]
    return Errand(request, local, next_job_folder(JOBS.resolve()), command)


def check_scoring(evaluation: EvaluationRequest) -> None:
    import torch

    from cafegan.evaluation.job import Job
    from cafegan.ranks import Ranks

    Job(evaluation, Ranks(torch.device("cpu")))


def _words(request: EvaluationRequest) -> list[str]:
    """The job starts in this working folder, so relative paths keep their meaning."""
    words = ["--metrics", *request.metrics]
    words += [f"--weights={name}={source}" for name, source in request.weights.items()]
    for field in fields(request):
        value = getattr(request, field.name)
        if field.name not in ("model", "metrics", "weights") and value != field.default:
            words.append(f"{flag(field.name)}={value}")
    return [*words, "--", request.model]
