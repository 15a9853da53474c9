"""The names of the metrics, and of the networks whose weights a user may replace."""

from typing import Literal, NamedTuple


class Metric(NamedTuple):
    meaning: str
    better: Literal["lower", "higher"] | None
    decimals: int
    usual_samples: int = 0
    """With fewer, the figure is not comparable with published ones."""
    replaceable: str | None = None
    """The name by which --weights replaces its network."""


METRICS = {
    "fid-galip": Metric("FID as GALIP and DF-GAN compute it", "lower", 2, 30_000),
    "fid-standard": Metric("FID as torch-fidelity computes it", "lower", 2, 30_000, "inception"),
    "fid-clean": Metric("FID with clean-fid's resizing", "lower", 2, 30_000, "inception"),
    "kid": Metric("kernel distance on the standard Inception", "lower", 5, 30_000, "inception"),
    "fd-dinov2": Metric("Fréchet distance on DINOv2", "lower", 2, 30_000, "dinov2"),
    "precision": Metric("share of pictures among the real ones", "higher", 3, 10_000, "dinov2"),
    "recall": Metric("share of real photos among the pictures", "higher", 3, 10_000, "dinov2"),
    "clipsim": Metric("CLIP's cosine between picture and caption", "higher", 4, 30_000),
    "clipsim-galip": Metric("the same, through GALIP's washed-out input", "higher", 4, 30_000),
    "clipsim-shuffled": Metric("clipsim against other captions: the level of chance", None, 4),
    "r-precision": Metric("how often CLIP ranks the caption above 99 others", "higher", 4, 30_000),
    "lpips": Metric("perceptual distance to the caption's photo", "lower", 4, 100, "alexnet"),
    "diversity": Metric(
        "DINOv2's distance between one caption's pictures", "higher", 4, 0, "dinov2"
    ),
    "object-fid": Metric(
        "FID of the objects that a detector finds", "lower", 2, 30_000, "detector"
    ),
}
MOST_SAMPLES = 2_000_000
DEFAULT_METRICS = ("fid-galip", "clipsim")
FRECHET_METRICS = ("fid-galip", "fid-standard", "fid-clean", "fd-dinov2", "object-fid")
REPLACEABLE_WEIGHTS = sorted(
    {metric.replaceable for metric in METRICS.values() if metric.replaceable}
)
