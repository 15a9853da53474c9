"""A confidence interval for a share of votes, when participants and prompts both repeat."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from math import sqrt
from typing import NamedTuple

from scipy.special import stdtrit

CONFIDENCE = 0.95


class Vote(NamedTuple):
    participant: str
    prompt: int
    won: bool


def interval(votes: Sequence[Vote]) -> tuple[float, float]:
    """Wilson's interval, for the number of independent votes that these are worth.

    One person's votes are alike, and so are those on one prompt. The variance is therefore
    clustered both ways, and Student's t counts only the fewer of the people and the prompts.
    With a single participant or prompt, the interval holds for that one alone.
    """
    share = sum(vote.won for vote in votes) / len(votes)
    groupings = [vote.participant for vote in votes], [vote.prompt for vote in votes]
    repeated = [labels for labels in groupings if len(set(labels)) > 1]
    if not repeated:
        return 0.0, 1.0
    groups = min(len(set(labels)) for labels in repeated)
    if share in (0, 1):
        worth = float(groups)  # Unanimous votes cannot show how alike they are: assume wholly.
    else:
        alone = share * (1 - share) / len(votes)
        clustered = [_variance(votes, labels, share) for labels in repeated]
        worth = share * (1 - share) / (alone + sum(max(v - alone, 0) for v in clustered))
    pull = float(stdtrit(groups - 1, (1 + CONFIDENCE) / 2)) ** 2 / worth
    centre = (share + pull / 2) / (1 + pull)
    reach = sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return max(min(centre - reach, share), 0.0), min(max(centre + reach, share), 1.0)


def _variance(votes: Sequence[Vote], labels: Sequence[Hashable], share: float) -> float:
    residuals: dict[Hashable, float] = defaultdict(float)
    for vote, label in zip(votes, labels, strict=True):
        residuals[label] += vote.won - share
    correction = len(residuals) / (len(residuals) - 1)
    return correction * sum(r**2 for r in residuals.values()) / len(votes) ** 2
