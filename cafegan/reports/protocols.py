"""Which scores may be compared, and words for how the others differ."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from cafegan.config.settings import flatten

# Each model is scored against crops of its own size, so this may differ within a comparison.
CROP_SIZE = "real.crop_size"

Protocol = Mapping[str, Any]


def identity(protocol: Protocol) -> str:
    """Equal for scores that can be compared."""
    terms = {name: value for name, value in flatten(protocol).items() if name != CROP_SIZE}
    return json.dumps(terms, sort_keys=True)


def crop_size(protocol: Protocol) -> int | None:
    return flatten(protocol).get(CROP_SIZE)


def describe(protocol: Protocol, unlike: Sequence[Protocol] = ()) -> str:
    """Its terms, or only those in which it differs from any of `unlike`."""
    others = [flatten(other) for other in unlike]
    return ", ".join(
        f"{name} {_brief(value)}"
        for name, value in flatten(protocol).items()
        if name != CROP_SIZE and (not others or any(other.get(name) != value for other in others))
    )


def _brief(value: object) -> str:
    is_hash = isinstance(value, str) and len(value) == 64 and value.isalnum()
    return str(value)[:8] if is_hash else str(value)
