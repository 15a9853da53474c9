"""Refusing to score a model on photos that it trained on."""

import numpy as np
from numpy.typing import NDArray

from cafegan.errors import UserError

# Public splits share a stray duplicate or two, which no score can feel.
TOLERATED_SHARE = 0.001


def photo_id(sha256: str) -> int:
    """All that a model keeps of a photo: the first 8 bytes of its hash."""
    return int(sha256[:16], 16)


def check_unseen(
    trained_on: NDArray[np.uint64], scored_on: NDArray[np.uint64], cure: str
) -> list[str]:
    """A note on any overlap that is too small to refuse."""
    shared = int(np.isin(scored_on, trained_on).sum())
    overlap = f"{shared:,} of the {len(scored_on):,} photos to score on are training photos"
    if shared > TOLERATED_SHARE * len(scored_on):
        raise UserError(f"{overlap}, so the scores would flatter the model. {cure}")
    return [f"{overlap}."] if shared else []
