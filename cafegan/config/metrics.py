"""The names of the metrics."""

from typing import Literal, NamedTuple


class Metric(NamedTuple):
    meaning: str
    better: Literal["lower", "higher"] | None
    decimals: int


METRICS = {
    "fid-galip": Metric("FID with the network and scaling of GALIP and DF-GAN", "lower", 2),
    "clipsim": Metric("mean cosine between CLIP's embeddings of picture and caption", "higher", 4),
    "clipsim-galip": Metric("the same, through GALIP's washed-out CLIP input", "higher", 4),
    "clipsim-shuffled": Metric("clipsim against other captions: the level of chance", None, 4),
}
DEFAULT_METRICS = ("fid-galip", "clipsim")
PUBLISHED_SAMPLES = 30_000
