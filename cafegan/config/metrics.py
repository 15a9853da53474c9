"""The names of the metrics."""

METRICS = {
    "fid-galip": "FID with the network and the scaling of the GALIP and DF-GAN papers",
    "clipsim": "mean cosine between CLIP's embeddings of a picture and of its caption",
    "clipsim-galip": "the same, through GALIP's washed-out CLIP input",
    "clipsim-shuffled": "clipsim against other pictures' captions: the level of chance",
}
DEFAULT_METRICS = ("fid-galip", "clipsim")
PUBLISHED_SAMPLES = 30_000
