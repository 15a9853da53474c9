"""Runs that differ only in their seed form a row, named by what sets it apart."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from cafegan.config.data import location_name, without_query
from cafegan.config.resolve import resolve
from cafegan.config.settings import Settings, flag, flatten
from cafegan.errors import UserError
from cafegan.reports.entries import Entry

# These say where and how a run is carried out, and not what is trained. All others count.
INCIDENTAL = {"run", "seed", "device", "compile", "backend", "zero_stage", "workers", "wandb"}
INCIDENTAL |= {"hang_seconds", "log_every", "sample_every", "eval_every", "eval_samples"}
INCIDENTAL |= {"eval_data", "checkpoint_every", "checkpoint_minutes", "keep_checkpoints"}
INCIDENTAL |= {"milestones", "micro_batches", "cuda_graph", "sample_prompts"}
PRESET_CHOICES = ("recipe", "size", "data")


@dataclass(frozen=True)
class Row:
    label: str
    entries: Sequence[Entry]


def group(entries: Sequence[Entry]) -> list[Row]:
    known = [entry for entry in entries if entry.settings]
    groups: dict[str, list[tuple[Entry, Settings]]] = defaultdict(list)
    for entry, settings in zip(known, experiments(known), strict=True):
        groups[repr(settings)].append((entry, settings))
    firsts = [members[0] for members in groups.values()]
    # A recipe's name stands for all that its preset changes.
    telling = [
        name
        for name in differing([settings for _, settings in firsts])
        if name in PRESET_CHOICES or any(_departs(entry, own, name) for entry, own in firsts)
    ]
    rows = [
        Row(label({n: own[n] for n in telling or ["recipe"]}), [entry for entry, _ in members])
        for members, (_, own) in zip(groups.values(), firsts, strict=True)
    ]
    return rows + [Row(entry.name, [entry]) for entry in entries if not entry.settings]


def experiments(entries: Sequence[Entry]) -> list[Settings]:
    """The settings that count, with the data named by its content and not by its place."""
    found = [
        {n: value for n, value in e.settings.items() if n.partition(".")[0] not in INCIDENTAL}
        for e in entries
    ]
    for settings, data in zip(found, _data_names(entries), strict=True):
        settings["data"] = data
    for entry, settings in zip(entries, found, strict=True):
        if entry.data_fingerprint is None:
            _settle(settings, found)
    return found


def differing(settings: Sequence[Settings]) -> list[str]:
    first = settings[0] if settings else {}
    return [name for name in first if any(other[name] != first[name] for other in settings)]


def label(settings: Settings) -> str:
    return ", ".join(
        spelt(value) if name in ("recipe", "size") else f"{flag(name)[2:]}={spelt(value)}"
        for name, value in settings.items()
    )


def spelt(value: Any) -> str:
    """A value as it is typed after a flag."""
    if isinstance(value, list | tuple):
        return " ".join(map(spelt, value))
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return without_query(str(value))


def _settle(settings: Settings, others: Sequence[Settings]) -> None:
    """A run that has not begun is taken to decide its precision as its siblings did."""
    for other in others:
        differences = differing([settings, other])
        if differences == ["precision"] and settings["precision"] == "auto":
            settings.update(other)
            return


def _data_names(entries: Sequence[Entry]) -> list[str]:
    content_at = {e.settings["data"]: e.data_fingerprint for e in entries if e.data_fingerprint}
    names: dict[str | None, str] = {}
    found = []
    for entry in entries:
        place = entry.settings["data"]
        content = entry.data_fingerprint or content_at.get(place, place)
        if content not in names:
            name = location_name(place) if place else "shapes"
            names[content] = f"{name} ({len(names) + 1})" if name in names.values() else name
        found.append(names[content])
    return found


def _departs(entry: Entry, own: Settings, name: str) -> bool:
    preset = _preset(*(entry.settings[choice] for choice in PRESET_CHOICES))
    return name not in preset or bool(preset[name] != own[name])


@lru_cache
def _preset(*choices: str | None) -> Settings:
    try:
        config = resolve(dict(zip(PRESET_CHOICES, choices, strict=True)))
    except UserError:  # The recipe is not one of this release.
        return {}
    return flatten(config.model_dump(mode="json"))
