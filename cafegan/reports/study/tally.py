"""From answers and the key to how often each contender was preferred."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import combinations

from cafegan.reports.sheets import Cell, Sheet
from cafegan.reports.study.answers import Returns
from cafegan.reports.study.interval import CONFIDENCE, Vote, interval
from cafegan.reports.study.key import Key


@dataclass(frozen=True)
class Preference:
    contender: str
    against: str
    preferred: float
    low: float
    high: float
    votes: int
    participants: int
    prompts: int


def preferences(key: Key, returns: Returns) -> list[Preference]:
    """For each pair that was shown, and then for each contender against all the others."""
    votes: dict[tuple[int, int], list[Vote]] = defaultdict(list)
    for response in returns.responses:
        for answer in response.answers:
            makers = key.items[answer.prompt].makers
            left, right = makers[answer.left], makers[answer.right]
            for pair, side in (((left, right), "left"), ((right, left), "right")):
                votes[pair].append(Vote(response.participant, answer.prompt, answer.choice == side))
    names, numbers = key.contenders, range(len(key.contenders))
    matches = [(names[a], names[b], votes[a, b]) for a, b in combinations(numbers, 2)]
    if len(names) > 2:
        matches += [
            (names[a], "all others", [vote for b in numbers for vote in votes[a, b]])
            for a in numbers
        ]
    return [_preference(*match) for match in matches if match[2]]


def tally(key: Key, returns: Returns) -> Sheet:
    found = preferences(key, returns)
    header = ["contender", "against", "preferred", f"{CONFIDENCE:.0%} interval"]
    return Sheet(
        header=[*header, "votes", "participants", "prompts"],
        rows=[
            [
                *map(Cell, (p.contender, p.against, f"{p.preferred:.1%}")),
                Cell(f"{p.low:.1%} to {p.high:.1%}"),
                *(Cell(f"{count:,}") for count in (p.votes, p.participants, p.prompts)),
            ]
            for p in found
        ],
        notes=list(_notes(key, returns, found)),
        records=list(map(asdict, found)),
    )


def _preference(contender: str, against: str, votes: Sequence[Vote]) -> Preference:
    participants, prompts, wins = zip(*votes, strict=True)
    counts = len(votes), len(set(participants)), len(set(prompts))
    return Preference(contender, against, sum(wins) / len(votes), *interval(votes), *counts)


def _notes(key: Key, returns: Returns, found: Sequence[Preference]) -> Iterator[str]:
    responses = returns.responses
    yield f"{len(responses)} participant(s) were asked: {key.question}"
    yield "The intervals allow for repeated participants and prompts. 50% is no preference."
    if any(min(p.participants, p.prompts) == 1 for p in found):
        yield "A row with one participant or one prompt says nothing about any other."
    if unfinished := sum(len(response.answers) < key.trials for response in responses):
        yield f"{unfinished} participant(s) did not finish. The answers that they gave count."
    if returns.left_out:
        yield f"{len(returns.left_out)} file(s) were left out."
    choices = [answer.choice for response in responses for answer in response.answers]
    first = choices.count("left") / len(choices)
    yield f"The left picture, which is the upper on a phone, got {first:.0%} of the votes."
