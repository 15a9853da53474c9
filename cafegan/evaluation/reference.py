"""The real side of each comparison, measured once and kept by its content and its network."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cafegan.data import cache
from cafegan.data.index import Index
from cafegan.errors import UserError
from cafegan.evaluation.passes import Passes, Rows, Sums
from cafegan.evaluation.pictures import Crops, Folder, Real
from cafegan.evaluation.statistics import Statistics
from cafegan.metrics.features import FeatureNetwork
from cafegan.storage import cache_path

LABEL = "Measuring real photos"


@dataclass(frozen=True)
class Reference:
    """A split's photos, unless a folder replaces them or, for one metric, a file of statistics."""

    index: Index | None
    crop_size: int
    folder: Folder | None = None
    file: Statistics | None = None

    def photos(self, metric: str, samples: int) -> Real:
        if self.folder is not None:
            return self.folder
        if self.index is None:
            raise UserError(f"{metric} needs real photos. Give --data or a --reference folder.")
        if len(self.index) < 2:
            raise UserError(f"Scoring needs 2 or more photos in the {self.index.split.name} split.")
        return Crops(self.index, self.crop_size, samples if metric == "fid-galip" else 1)

    def check_file(self, metric: str, network: FeatureNetwork) -> None:
        if (file := self.file) is None:
            return
        if file.metric != metric:
            raise UserError(
                f"The statistics are for {file.metric}, and cannot score {metric}. "
                f"Give --metrics {file.metric}, or statistics made for {metric}."
            )
        if file.network not in (None, network.identity) or len(file.gaussian.mean) != network.width:
            theirs = file.network or f"a network of {len(file.gaussian.mean)} features"
            raise UserError(
                f"The statistics come from {theirs}, and {metric} here uses {network.identity}. "
                "Give the same --weights, or other statistics."
            )

    def statistics(
        self, metric: str, network: FeatureNetwork, samples: int, passes: Passes
    ) -> Statistics:
        if self.file:
            return self.file
        photos, ranks = self.photos(metric, samples), passes.ranks
        key = [network.identity, photos.describe()]
        path = cache_path("statistics", key, ".npz")
        if kept := _kept(path, passes):
            return Statistics.read(path, data=kept)
        sums = Sums(network, ranks.device)
        if (features := _kept_features(cache_path("features", key, ".npy"), passes)) is not None:
            # In a pass's own batches, so that the sums round alike whatever the cache holds.
            first, last = (len(features) * (ranks.index + n) // ranks.count for n in (0, 1))
            for part in features[first:last].split(passes.batch_size):
                sums.moments.add(part)
        else:
            passes.run(photos, [sums], LABEL)
        gaussian = sums.moments.gaussian(ranks.sum)
        if gaussian.rows < 2:
            raise UserError(f"The real photos show no objects. Leave {metric} out of --metrics.")
        real = photos.describe() | ({"objects": gaussian.rows} if metric == "object-fid" else {})
        statistics = Statistics(gaussian, metric, network.identity, real)
        _keep(path, statistics.to_bytes())
        return statistics

    def features(self, metric: str, network: FeatureNetwork, passes: Passes) -> Tensor:
        photos = self.photos(metric, 1)
        path = cache_path("features", [network.identity, photos.describe()], ".npy")
        if (kept := _kept_features(path, passes)) is not None:
            return kept
        rows = Rows(len(photos), network.width, lambda seen: seen.features(network))
        passes.run(photos, [rows], LABEL)
        features = passes.ranks.sum(rows.values)
        np.save(file := io.BytesIO(), features.numpy())
        _keep(path, file.getvalue())
        return features


def _kept(path: Path, passes: Passes) -> bytes | None:
    """Only if every rank has it in hand, since all must take part in measuring."""
    data = cache.load(path)
    return None if passes.ranks.any(data is None)[0] else data


def _kept_features(path: Path, passes: Passes) -> Tensor | None:
    return torch.from_numpy(np.load(io.BytesIO(kept))) if (kept := _kept(path, passes)) else None


def _keep(path: Path, data: bytes) -> None:
    if cache.load(path) is None:  # Nodes may share no cache, so any rank may have to write.
        cache.keep(path, data)
