"""A grid's file: settings as in `--config`, where a list of values is tried one by one."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, Self, get_origin

import yaml

from cafegan.config.metrics import DEFAULT_METRICS, METRICS
from cafegan.config.resolve import PRESETS, preset_names
from cafegan.config.settings import FIELDS, Settings, read_yaml, yaml_entries, yaml_text
from cafegan.errors import UserError, unknown
from cafegan.reports.names import plain
from cafegan.reports.rows import label

MOST_ROWS = 1000
OURS = {"run": "--out", "seed": "--seeds", "seeds": "--seeds"}

Axes = dict[str, list[Any]]


@dataclass(frozen=True)
class Grid:
    name: str
    shared: Settings
    rows: dict[str, Settings]
    """What each row sets beyond that, by its label."""
    metrics: tuple[str, ...]

    @classmethod
    def read(cls, given: str) -> Self:
        """From a file, or the name of a paper's table."""
        path, tables = Path(given).expanduser(), preset_names("sweep")
        if given.lower() in tables and not path.is_file():
            path = PRESETS / "sweeps" / f"{given.lower()}.yaml"
        if not path.is_file():
            raise UserError(f"{given} is not a file. Give a YAML file, or {', '.join(tables)}.")
        found = _gather(read_yaml(path), path, ("rows", "metrics"))
        named = _named_rows(found.pop("rows")[0], path) if "rows" in found else {}
        metrics = _metrics(*found.pop("metrics")) if "metrics" in found else DEFAULT_METRICS
        axes = _axes(found)
        if not axes and not named:
            raise UserError(f"{path} sets nothing. Write a line such as `recipe: [galip, dfgan]`.")
        crossed = {name: values for name, values in axes.items() if len(values) > 1}
        shared = {name: values[0] for name, values in axes.items() if name not in crossed}
        return cls(path.stem, shared, _rows(named or {"": {}}, crossed, path), metrics)


def _gather(
    node: yaml.Node | None, path: Path, others: tuple[str, ...] = ()
) -> dict[str, tuple[yaml.Node, str]]:
    """Each setting's node and place, by its dotted name."""

    def walk(node: yaml.Node | None, prefix: str) -> Iterator[tuple[str, yaml.Node, str]]:
        for key, value, where in yaml_entries(node, path):
            name = prefix + key.lower().lstrip("-").replace("-", "_")
            if name in OURS:
                raise UserError(f"A grid cannot set '{name}'{where}. Give {OURS[name]} instead.")
            if name in FIELDS or name in others:
                yield name, value, where
            elif any(known.startswith(name + ".") for known in FIELDS):
                yield from walk(value, name + ".")
            else:
                raise unknown("setting", name, [*FIELDS, *others], where)

    found = {}
    for name, value, where in walk(node, ""):
        if name in found:
            raise UserError(f"'{name}' is set a second time{where}. Put its values in one list.")
        found[name] = value, where
    return found


def _axes(found: dict[str, tuple[yaml.Node, str]]) -> Axes:
    axes = {}
    for name, (node, where) in found.items():
        values = [_value(item, where) for item in _items(node, where)]
        # A setting that is itself a list is varied by a list of lists.
        is_list = get_origin(FIELDS[name].annotation) is tuple
        whole = is_list and not any(isinstance(value, list) for value in values)
        axes[name] = [values] if whole else values
    return axes


def _items(node: yaml.Node, where: str) -> list[yaml.Node]:
    if not isinstance(node, yaml.SequenceNode):
        return [node]
    if not node.value:
        raise UserError(f"The list{where} is empty. Give it a value, or take it out.")
    return list(node.value)


def _value(node: yaml.Node, where: str) -> list[str | None] | str | None:
    if isinstance(node, yaml.SequenceNode):
        return [yaml_text(item, where) for item in node.value]
    return yaml_text(node, where)


def _metrics(node: yaml.Node, where: str) -> tuple[str, ...]:
    names = [str(yaml_text(item, where)).lower() for item in _items(node, where)]
    for name in set(names) - METRICS.keys():
        raise unknown("metric", name, METRICS, where)
    return tuple(names)


def _named_rows(node: yaml.Node, path: Path) -> dict[str, Axes]:
    rows = {}
    for name, value, where in yaml_entries(node, path):
        if plain(name) in rows:
            raise UserError(f"The row '{name}' is named a second time{where}. Rename one.")
        rows[plain(name)] = _axes(_gather(value, path))
    return rows


def _rows(named: dict[str, Axes], crossed: Axes, path: Path) -> dict[str, Settings]:
    count = sum(prod(map(len, (own | crossed).values())) for own in named.values())
    if count > MOST_ROWS:
        raise UserError(f"{path} makes {count:,} rows, and the most is {MOST_ROWS:,}. Split it.")
    rows: dict[str, Settings] = {}
    for title, own in named.items():
        for name in own.keys() & crossed.keys():
            raise UserError(f"{path} varies '{name}', and its row '{title}' sets it. Keep one.")
        axes = own | crossed
        for values in product(*axes.values()):
            settings = dict(zip(axes, values, strict=True))
            varied = label({name: settings[name] for name in axes if len(axes[name]) > 1})
            text = plain(", ".join(filter(None, (title, varied))) or path.stem)
            if rows.setdefault(text, settings) is not settings:
                raise UserError(f"{path} makes the row '{text}' twice. List each value once.")
    return rows
