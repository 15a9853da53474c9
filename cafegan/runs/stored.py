"""Finding the generator that a name means: a run, a checkpoint, an export or a hub's model."""

import json
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from cafegan.config.hub import is_hub_name
from cafegan.config.migrate import with_old_colours
from cafegan.config.schema import Config, ModelConfig
from cafegan.config.settings import flatten, nest
from cafegan.console import say
from cafegan.errors import UserError
from cafegan.runs import checkpoints
from cafegan.runs.checkpoints import GENERATOR_FILE, Checkpoint
from cafegan.runs.folder import RunFolder
from cafegan.runs.selection import select
from cafegan.storage import read_manifest

EXPORT_MANIFEST = "config.json"
DISCRIMINATOR_FILE = "discriminator.safetensors"


class Description(BaseModel, frozen=True):
    """All that an exported model says of itself. It holds no path of the machine that made it."""

    recipe: str
    size: str
    step: int = 0
    batch_size: int
    eval_samples: int
    imported_from: str | None = None
    model: ModelConfig

    @classmethod
    def of(cls, config: Config, **facts: Any) -> Self:
        files = {"model": {"text": {"weights", "vocabulary"}}}
        return cls(**config.model_dump(include=set(cls.model_fields), exclude=files), **facts)


@dataclass(frozen=True)
class StoredModel:
    folder: Path
    description: Description

    @property
    def weights_file(self) -> Path:
        return self.folder / GENERATOR_FILE


def is_model(path: Path) -> bool:
    markers = (checkpoints.MANIFEST, GENERATOR_FILE)
    return RunFolder(path).exists() or any((path / name).is_file() for name in markers)


def find_model(model: str | PathLike[str]) -> StoredModel:
    path = _download(str(model)) if is_hub_name(model) else Path(model).expanduser()
    if RunFolder(path).exists():
        return _from_run(RunFolder(path))
    if (path / checkpoints.MANIFEST).is_file():
        if damage := Checkpoint(path).damage([GENERATOR_FILE]):
            raise UserError(f"The checkpoint {path} is damaged: {damage}. Choose another.")
        return _from_checkpoint(Checkpoint(path))
    if (path / EXPORT_MANIFEST).is_file():
        try:
            return StoredModel(path, _description(path / EXPORT_MANIFEST))
        except ValidationError:
            raise UserError(f"{path / EXPORT_MANIFEST} is damaged. Export it again.") from None
    if path.suffix in (".pth", ".pt") and path.is_file():
        raise UserError(f"{path} may be from the public code. Convert it with `cafegan import`.")
    problem = "is not a model" if path.exists() else "does not exist"
    raise UserError(f"{path} {problem}. Give a run, one of its checkpoints or an exported folder.")


def _description(file: Path) -> Description:
    fields = flatten(read_manifest(file, "model"))
    first_version = json.loads(file.read_bytes())["version"] == 1
    return Description(**nest(with_old_colours(fields) if first_version else fields))


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    files = [EXPORT_MANIFEST, GENERATOR_FILE, DISCRIMINATOR_FILE]
    try:
        return Path(snapshot_download(name, allow_patterns=files))
    except Exception as error:  # The hub's client raises its own errors and those of its transport.
        raise UserError(
            f"{name} does not exist here, and could not be downloaded from the model hub "
            f"({type(error).__name__}). Check the path or the name."
        ) from None


def _from_run(run: RunFolder) -> StoredModel:
    saved = run.checkpoints()
    chosen = select(run)
    for checkpoint in dict.fromkeys([*([chosen.checkpoint] if chosen else []), *reversed(saved)]):
        if damage := checkpoint.damage([GENERATOR_FILE]):
            say(f"The checkpoint {checkpoint.path} is damaged: {damage}.")
            continue
        if chosen and checkpoint == chosen.checkpoint != saved[-1]:
            say(
                f"Using step {checkpoint.step}, which has the best {chosen.metric} on the "
                f"{chosen.split} split. Newest: {saved[-1].path}"
            )
        return _from_checkpoint(checkpoint)
    raise UserError(f"The run {run.path} has no usable checkpoint yet. Train it further first.")


def _from_checkpoint(checkpoint: Checkpoint) -> StoredModel:
    return StoredModel(checkpoint.path, Description.of(checkpoint.config, step=checkpoint.step))
