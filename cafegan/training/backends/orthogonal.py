"""Muon's treatment of a gradient (Jordan et al., 2024), here with no momentum."""

import torch.nn.functional as F
from torch import Tensor

ROUNDS, LINEAR, CUBIC, QUINTIC = 5, 3.4445, -4.775, 2.0315


def orthogonalised(kernel: Tensor) -> Tensor:
    """With all but its faintest singular values brought near 1, so that none rules the update.

    `torch.optim.Muon` takes only matrices, and works in bf16, which most CPUs must emulate.
    """
    wide = len(kernel) ** 2 <= kernel.numel()
    x = F.normalize(kernel.flatten(), dim=0).view(len(kernel), -1)
    x = x if wide else x.T
    for _ in range(ROUNDS):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=CUBIC, alpha=QUINTIC), x, beta=LINEAR)
    return (x if wide else x.T).reshape(kernel.shape)
