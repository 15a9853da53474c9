"""Finding the generator that a path means: a run, one checkpoint or an exported folder."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from cafegan.config.schema import ModelConfig
from cafegan.console import say
from cafegan.errors import UserError
from cafegan.runs import checkpoints
from cafegan.runs.checkpoints import GENERATOR_FILE, Checkpoint
from cafegan.runs.folder import RunFolder
from cafegan.storage import read_manifest

EXPORT_MANIFEST = "config.json"


class Description(BaseModel, frozen=True):
    """All that an exported model says of itself. It holds no path of the machine that made it."""

    recipe: str
    size: str
    step: int
    batch_size: int
    eval_samples: int
    data: str
    """The fingerprint of the train split."""
    model: ModelConfig


@dataclass(frozen=True)
class StoredModel:
    folder: Path
    description: Description

    @property
    def weights_file(self) -> Path:
        return self.folder / GENERATOR_FILE


def find_model(path: Path) -> StoredModel:
    path = path.expanduser()
    if RunFolder(path).exists():
        return _from_run(RunFolder(path))
    if (path / checkpoints.MANIFEST).is_file():
        if damage := Checkpoint(path).damage([GENERATOR_FILE]):
            raise UserError(f"The checkpoint {path} is damaged: {damage}. Choose another.")
        return _from_checkpoint(Checkpoint(path))
    if (path / EXPORT_MANIFEST).is_file():
        try:
            return StoredModel(path, Description(**read_manifest(path / EXPORT_MANIFEST, "model")))
        except ValidationError:
            raise UserError(f"{path / EXPORT_MANIFEST} is damaged. Export it again.") from None
    problem = "is not a model" if path.exists() else "does not exist"
    raise UserError(f"{path} {problem}. Give a run, one of its checkpoints or an exported folder.")


def _from_run(run: RunFolder) -> StoredModel:
    saved = run.checkpoints()
    best = checkpoints.best(saved)
    for checkpoint in [*([best[0]] if best else []), *reversed(saved)]:
        if damage := checkpoint.damage([GENERATOR_FILE]):
            say(f"The checkpoint {checkpoint.path} is damaged: {damage}.")
            continue
        if best and checkpoint == best[0] != saved[-1]:
            say(f"Using step {checkpoint.step}, which has the best FID. Newest: {saved[-1].path}")
        return _from_checkpoint(checkpoint)
    raise UserError(f"The run {run.path} has no usable checkpoint yet. Train it further first.")


def _from_checkpoint(checkpoint: Checkpoint) -> StoredModel:
    config = checkpoint.config.model_dump(include=set(Description.model_fields) - {"data"})
    description = Description(**config, step=checkpoint.step, data=checkpoint.manifest["data"])
    return StoredModel(checkpoint.path, description)
