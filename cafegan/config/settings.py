"""Settings as a flat mapping from dotted names to values: the form of files and of flags."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from cafegan.config.schema import Config
from cafegan.errors import UserError, unknown

Settings = dict[str, Any]


def _fields(section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from _fields(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


FIELDS = dict(_fields(Config))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Settings:
    flat: Settings = {}
    for name, value in nested.items():
        is_section = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{name}.") if is_section else {prefix + name: value}
    return flat


def nest(settings: Settings) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for dotted, value in settings.items():
        *sections, name = dotted.split(".")
        section = nested
        for part in sections:
            section = section.setdefault(part, {})
        section[name] = value
    return nested


def to_yaml(config: Config, exclude: set[str] | None = None) -> str:
    settings = config.model_dump(mode="json", exclude=exclude)
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def read_settings(
    path: Path, names: Collection[str] = tuple(FIELDS), mappings: Collection[str] = ()
) -> Settings:
    """Read a YAML file. Values stay text for the schema to type, so `2e-4` and `007` survive.

    Those of `names` that are in `mappings` take keys of the user's own.
    """
    settings: Settings = {}

    def collect(node: yaml.Node | None, prefix: str) -> None:
        for key, value, where in yaml_entries(node, path):
            name = prefix + key.lower().replace("-", "_")
            if name in settings:
                raise UserError(f"'{name}' is set a second time{where}. Keep one of the two.")
            if name in mappings:
                settings[name] = {k: yaml_text(v, at) for k, v, at in yaml_entries(value, path)}
            elif name in names and isinstance(value, yaml.SequenceNode):
                settings[name] = [yaml_text(item, where) for item in value.value]
            elif name in names:
                settings[name] = yaml_text(value, where)
            elif any(known.startswith(name + ".") for known in names):
                collect(value, name + ".")
            else:
                raise unknown("setting", name, names, where)

    collect(read_yaml(path), "")
    return settings


def read_yaml(path: Path) -> yaml.Node | None:
    try:
        return yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def yaml_entries(node: yaml.Node | None, path: Path) -> list[tuple[str, yaml.Node, str]]:
    """A mapping's keys and values, and where each one is."""
    if node is None or _is_null(node):
        return []
    if not isinstance(node, yaml.MappingNode):
        line = node.start_mark.line + 1
        raise UserError(f"{path}, line {line}: expected settings in the form `name: value`.")
    return [(str(k.value), v, f" in {path}, line {k.start_mark.line + 1}") for k, v in node.value]


def _is_null(node: yaml.Node) -> bool:
    return bool(node.tag == "tag:yaml.org,2002:null")


def yaml_text(node: yaml.Node, where: str) -> str | None:
    if not isinstance(node, yaml.ScalarNode):
        raise UserError(f"The setting{where} takes a plain value, or a list of plain values.")
    return None if _is_null(node) else str(node.value)
