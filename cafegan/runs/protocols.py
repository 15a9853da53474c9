"""Which scores may be compared: those whose protocols have one identity."""

import json
from collections.abc import Mapping
from typing import Any

from cafegan.config.settings import flatten

# Names for people. The real photos and a network count by their content, wherever they lie.
LABELS = ("data", "captions_of", "weights")
# Version 1 repeated `real.crop_size` here, if the user had given it.
REPEATED = "crop_size"

Protocol = Mapping[str, Any]


def terms(protocol: Protocol) -> dict[str, Any]:
    """All that changes the score."""
    return {k: v for k, v in flatten(protocol).items() if k not in (*LABELS, REPEATED)}


def identity(protocol: Protocol) -> str:
    return json.dumps(terms(protocol), sort_keys=True)


def real_side(protocol: Protocol) -> Mapping[str, Any]:
    return protocol.get("real") or {}


def reference_in_words(protocol: Protocol) -> str:
    """Empty for a metric that reads no real photos and no dataset's captions."""
    if not (real := real_side(protocol)):
        return ""
    name = protocol.get("data") or str(real.get("content", "a file"))[:8]
    where = f"the {real['split']} split of {name}" if "split" in real else name
    return where + (f", in crops of {real['crop_size']} px" if "crop_size" in real else "")


def grouped_names(facts: Mapping[str, str | None]) -> dict[str, str]:
    """From each score's fact to each fact's scores, so that it is said once."""
    return {
        fact: ", ".join(name for name, own in facts.items() if own == fact)
        for fact in facts.values()
        if fact
    }
