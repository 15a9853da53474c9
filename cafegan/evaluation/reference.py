"""The real side of each comparison, measured once and kept by its content and its network."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cafegan.data.index import Index
from cafegan.errors import UserError
from cafegan.evaluation.passes import Passes, Rows, Sums
from cafegan.evaluation.pictures import Crops, Folder, Real
from cafegan.evaluation.statistics import Statistics
from cafegan.metrics.features import FeatureNetwork
from cafegan.metrics.frechet import Moments
from cafegan.storage import atomic, cache_path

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
        if _everywhere(path.exists(), passes):
            return Statistics.read(path)
        if _everywhere(cache_path("features", key, ".npy").exists(), passes):
            moments = Moments(network.width, torch.device("cpu"))
            for part in self.features(metric, network, passes).split(1000):
                moments.add(part)
            gaussian = moments.gaussian()
        else:
            passes.run(photos, [sums := Sums(network, ranks.device)], LABEL)
            gaussian = sums.moments.gaussian(ranks.sum)
        if gaussian.rows < 2:
            raise UserError(f"The real photos show no objects. Leave {metric} out of --metrics.")
        real = photos.describe() | ({"objects": gaussian.rows} if metric == "object-fid" else {})
        statistics = Statistics(gaussian, metric, network.identity, real)
        if not path.exists():  # Nodes may share no cache, so any rank may have to write.
            statistics.write(path)
        return statistics

    def features(self, metric: str, network: FeatureNetwork, passes: Passes) -> Tensor:
        photos = self.photos(metric, 1)
        path = cache_path("features", [network.identity, photos.describe()], ".npy")
        if _everywhere(path.exists(), passes):
            return torch.from_numpy(np.load(path))
        rows = Rows(len(photos), network.width, lambda seen: seen.features(network))
        passes.run(photos, [rows], LABEL)
        features = passes.ranks.sum(rows.values)
        if not path.exists():
            with atomic(path) as partial, partial.open("wb") as file:
                np.save(file, features.numpy())
        return features


def _everywhere(true_here: bool, passes: Passes) -> bool:
    return not passes.ranks.any(not true_here)[0]
