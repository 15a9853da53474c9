"""From presets and the user's settings to one checked `Config`."""

from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic import ValidationError

from cafegan.config.data import location_name
from cafegan.config.schema import EXPERIMENT, Config
from cafegan.config.settings import FIELDS, Settings, flag, flatten, nest, read_settings
from cafegan.errors import UserError, unknown

PRESETS = Path(__file__).parent / "presets"
DEMO_RUN = Path("runs/demo")


def preset_names(kind: str) -> list[str]:
    return sorted(path.stem for path in (PRESETS / f"{kind}s").glob("*.yaml"))


def merge(*layers: Settings) -> Settings:
    """Later layers win. A run has one length, so `steps` and `epochs` replace each other."""
    merged: Settings = {}
    for layer in layers:
        tidy = {name: _tidy(name, value) for name, value in layer.items()}
        if tidy.get("steps") is not None or tidy.get("epochs") is not None:
            merged |= {"steps": None, "epochs": None}
        merged |= tidy
    return merged


def with_presets(chosen: Settings) -> Settings:
    """The recipe, the size, what the recipe needs at that size, and then what the user chose."""
    chosen = merge(chosen)
    data = chosen.get("data")
    recipe = chosen.get("recipe") or "cafegan"
    size = chosen.get("size") or ("paper" if data else "tiny")
    layers = [_preset("recipe", recipe), _preset("size", size)]
    if data:
        run = Path("runs") / f"{location_name(data)}-{recipe}-{size}"
    elif size == "tiny":
        run = DEMO_RUN if recipe == "cafegan" else Path(f"{DEMO_RUN}-{recipe}")
        layers.append(read_settings(PRESETS / "demo.yaml"))
    else:
        raise UserError(f"--size {size} needs --data. Make a dataset with `cafegan prepare`.")
    if (own := PRESETS / "recipes" / size / f"{recipe}.yaml").is_file():
        layers.append(read_settings(own))
    return merge(*layers, {"recipe": recipe, "size": size, "run": run}, chosen)


def validate(settings: Settings) -> Config:
    for name in settings.keys() - FIELDS.keys():
        raise unknown("setting", name, FIELDS)
    try:
        return Config.model_validate(nest(settings))
    except ValidationError as errors:
        error = errors.errors()[0]
    name = ".".join(part for part in error["loc"] if isinstance(part, str))
    reason = error["msg"].removeprefix("Value error, ")
    if name in FIELDS:
        raise UserError(f"{flag(name)} cannot be {error['input']!r}. {reason}.")
    raise UserError(f"Settings{f' of {name}' if name else ''} conflict: {reason}.")


def resolve(chosen: Settings) -> Config:
    """The config of a new run."""
    return validate(with_presets(chosen))


def differences(before: Config, after: Config, sections: tuple[str, ...] = EXPERIMENT) -> list[str]:
    old, new = (flatten(c.model_dump(mode="json", include=set(sections))) for c in (before, after))
    return [
        f"{flag(name)} is {old[name]}, not {new[name]}" for name in old if old[name] != new[name]
    ]


def _preset(kind: str, name: object) -> Settings:
    if name not in preset_names(kind):
        raise unknown(kind, str(name), preset_names(kind))
    own = read_settings(PRESETS / f"{kind}s" / f"{name}.yaml", (*FIELDS, "parts"))
    return merge(*[_preset("part", part) for part in own.pop("parts", ())], own)


def _tidy(name: str, value: object) -> object:
    """Let words be typed in any case, and `none` stand for no value."""
    if not isinstance(value, str) or name not in FIELDS:
        return value
    kind = FIELDS[name].annotation
    if value.lower() == "none" and type(None) in get_args(kind):
        return None
    return value.lower() if get_origin(kind) is Literal or name in ("recipe", "size") else value
