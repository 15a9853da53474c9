"""The names of the metrics, and of the networks whose weights a user may replace."""

from typing import Literal, NamedTuple


class Metric(NamedTuple):
    meaning: str
    better: Literal["lower", "higher"] | None
    decimals: int
    usual_samples: int = 0
    """With fewer, the figure is not comparable with published ones."""


METRICS = {
    "fid-galip": Metric("FID as GALIP and DF-GAN compute it", "lower", 2, 30_000),
    "fid-standard": Metric("FID as torch-fidelity computes it", "lower", 2, 30_000),
    "fid-clean": Metric("FID with clean-fid's resizing", "lower", 2, 30_000),
    "kid": Metric("kernel distance on the standard Inception", "lower", 5, 30_000),
    "fd-dinov2": Metric("Fréchet distance on DINOv2", "lower", 2, 30_000),
    "precision": Metric("share of pictures that lie among the real ones", "higher", 3, 10_000),
    "recall": Metric("share of real photos that lie among the pictures", "higher", 3, 10_000),
    "clipsim": Metric("CLIP's cosine between picture and caption", "higher", 4, 30_000),
    "clipsim-galip": Metric("the same, through GALIP's washed-out input", "higher", 4, 30_000),
    "clipsim-shuffled": Metric("clipsim against other captions: the level of chance", None, 4),
    "r-precision": Metric("how often CLIP ranks the caption above 99 others", "higher", 4, 30_000),
    "lpips": Metric("perceptual distance to the caption's photo", "lower", 4, 100),
    "diversity": Metric("DINOv2's distance between pictures of one caption", "higher", 4),
    "object-fid": Metric("FID of the objects that a detector finds", "lower", 2, 30_000),
}
MOST_SAMPLES = 2_000_000
DEFAULT_METRICS = ("fid-galip", "clipsim")
FRECHET_METRICS = ("fid-galip", "fid-standard", "fid-clean", "fd-dinov2", "object-fid")
REPLACEABLE_WEIGHTS = ("inception", "alexnet", "dinov2", "detector")
