"""Words for how the protocols of scores differ."""

from collections.abc import Sequence

from cafegan.runs.protocols import Protocol, identity, real_side, terms

__all__ = ["Protocol", "describe", "headings", "identity"]

# A heading has these even where no other column differs in them.
UNUSUAL = ("split", "captions", "truncation", "weights")


def headings(metric: str, protocols: Sequence[Protocol], name_data: bool = False) -> list[str]:
    """A title for each of one metric's distinct protocols, with what sets it apart."""
    words = [_words(protocol) for protocol in protocols]
    telling = [
        name
        for name in _words({})
        if name in UNUSUAL or (name_data and name == "data") or len({w[name] for w in words}) > 1
    ]
    titles = [[own[name] for name in telling if own[name]] for own in words]
    for title, protocol, alike in zip(titles, protocols, _alike(titles, protocols), strict=True):
        if len(alike) > 1:  # As with two datasets of one name.
            title.append(describe(protocol, alike))
    return [f"{metric} ({', '.join(title)})" if title else metric for title in titles]


def describe(protocol: Protocol, unlike: Sequence[Protocol] = ()) -> str:
    """Its terms, or only those in which it differs from any of `unlike`."""
    others = [terms(other) for other in unlike]
    return ", ".join(
        f"{name} {_brief(value)}"
        for name, value in terms(protocol).items()
        if not others or any(other.get(name) != value for other in others)
    )


def _words(protocol: Protocol) -> dict[str, str]:
    real, truncation = real_side(protocol), protocol.get("truncation", "")
    return {
        "data": protocol.get("data") or _brief(real.get("content", "")),
        "split": "" if real.get("split", "test") == "test" else f"{real['split']} split",
        "captions": f"captions of {protocol['captions_of']}" if "captions" in protocol else "",
        "crops": f"{real['crop_size']} px" if "crop_size" in real else "",
        "samples": f"{protocol.get('samples', 0):,} samples",
        "seed": f"seed {protocol.get('seed')}",
        "truncation": f"truncation {str(truncation).lower()}" if truncation != "" else "",
        "weights": protocol.get("weights", ""),
    }


def _alike(titles: Sequence[list[str]], protocols: Sequence[Protocol]) -> list[list[Protocol]]:
    pairs = list(zip(titles, protocols, strict=True))
    return [[protocol for other, protocol in pairs if other == title] for title in titles]


def _brief(value: object) -> str:
    is_hash = isinstance(value, str) and len(value) == 64 and value.isalnum()
    return str(value)[:8] if is_hash else str(value)
