"""What `evaluate` is asked to do."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from cafegan.config.metrics import DEFAULT_METRICS


@dataclass(frozen=True)
class EvaluationRequest:
    model: str
    """A model, or a folder of pictures."""
    data: str | None = None
    metrics: tuple[str, ...] = DEFAULT_METRICS
    split: str = "test"
    samples: int | None = None
    seed: int = 0
    truncation: float | Literal["auto"] | None = "auto"
    crop_size: int | None = None
    reference: Path | None = None
    reference_protocol: str | None = None
    weights: dict[str, str] = field(default_factory=dict)
    batch_size: int | None = None
    save_statistics: Path | None = None
    save_pictures: Path | None = None
    cuda_graph: bool = True
