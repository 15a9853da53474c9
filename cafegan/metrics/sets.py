"""Metrics that need every sample's features, and not only their moments."""

import torch
import torch.nn.functional as F
from torch import Tensor

KID_SUBSETS, KID_SUBSET_SIZE = 100, 1000
NEIGHBOURS = 3
ROWS_AT_ONCE = 2000


def kernel_distance(generated: Tensor, real: Tensor, seed: int) -> float:
    from torch_fidelity.metric_kid import KEY_METRIC_KID_MEAN, kid_features_to_metric

    size = min(KID_SUBSET_SIZE, len(generated), len(real))
    subsets = 1 if size == len(generated) == len(real) else KID_SUBSETS  # Or all would be alike.
    options = {"kid_subsets": subsets, "kid_subset_size": size, "rng_seed": seed % 2**32}
    result = kid_features_to_metric(generated.double(), real.double(), verbose=False, **options)
    return float(result[KEY_METRIC_KID_MEAN])


def precision_and_recall(generated: Tensor, real: Tensor) -> tuple[float, float]:
    from torch_fidelity.metric_prc import calculate_precision_recall_part

    precision, recall = calculate_precision_recall_part(generated, real, NEIGHBOURS, ROWS_AT_ONCE)
    return precision, recall


def diversity(features: Tensor, groups: Tensor) -> float:
    """The mean cosine distance between two members of a group, averaged over the groups."""
    sizes = torch.bincount(groups)
    sums = torch.zeros(len(sizes), features.shape[1], dtype=torch.float64)
    sums.index_add_(0, groups, F.normalize(features.double()))
    # The square of a sum of unit vectors holds each pair's cosine twice, and a 1 for each vector.
    cosines = (sums.square().sum(dim=1) - sizes) / (sizes * (sizes - 1))
    return float(1 - cosines[sizes > 1].mean())
