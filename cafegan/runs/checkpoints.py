"""Checkpoints on disk: listing, verifying and deleting them."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from cafegan.config.migrate import migrated
from cafegan.config.resolve import validate
from cafegan.config.schema import Config
from cafegan.config.settings import flatten
from cafegan.errors import UserError
from cafegan.storage import (
    NewerFormatError,
    file_hash,
    partial_name,
    read_manifest,
    remove,
    write_manifest,
    write_text,
)

MANIFEST = "checkpoint.json"
GENERATOR_FILE = "generator.safetensors"
TRAINING_FILE = "training.safetensors"
TENSOR_FILES = (GENERATOR_FILE, TRAINING_FILE)
SCORES_FILE = "scores.json"
KEEP_FILE = "keep"


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @cached_property
    def manifest(self) -> dict[str, Any]:
        if not (self.path / MANIFEST).is_file():
            raise UserError(f"{self.path} has no {MANIFEST}. Give a run's checkpoints/step-N.")
        return read_manifest(self.path / MANIFEST, "checkpoint")

    @property
    def step(self) -> int:
        named = _step_in_name(self.path)
        return int(self.manifest["step"]) if named is None else named

    @property
    def config(self) -> Config:
        stored = self.manifest["config"]
        try:
            return validate(migrated(flatten(stored)) | {"run": self.path.parent.parent})
        except UserError as error:
            raise UserError(
                f"{self.path} may be from a later release. Upgrade cafegan.\n{error}"
            ) from None

    @property
    def weights_hash(self) -> str:
        return str(self.manifest["files"][GENERATOR_FILE])

    @property
    def is_kept(self) -> bool:
        return (self.path / KEEP_FILE).exists()

    def keep(self) -> None:
        """From now on, only the user removes it."""
        (self.path / KEEP_FILE).touch()

    def damage(self, files: Sequence[str] = TENSOR_FILES) -> str | None:
        """What is wrong with these files, if anything is."""
        try:
            hashes = self.manifest["files"]
        except NewerFormatError:
            raise
        except UserError:
            return f"{MANIFEST} is missing or unreadable"
        for name in files:
            if not (self.path / name).is_file():
                return f"{name} is missing"
            if file_hash(self.path / name) != hashes[name]:
                return f"{name} is cut short or changed"
        return None

    @property
    def scores(self) -> dict[str, Any] | None:
        try:
            return dict(json.loads((self.path / SCORES_FILE).read_bytes()))
        except (FileNotFoundError, ValueError):
            return None

    def write_scores(self, scores: dict[str, Any]) -> None:
        write_text(self.path / SCORES_FILE, json.dumps(scores, indent=2) + "\n")

    def delete(self) -> None:
        # Renamed first, so that a kill never leaves half of a checkpoint under its name.
        remove(self.path.rename(partial_name(self.path)))


def seal(folder: Path, step: int, config: Config, data_fingerprint: str) -> None:
    """Write the manifest that makes a folder of tensors a checkpoint."""
    manifest = {
        "step": step,
        "data": data_fingerprint,
        "files": {name: file_hash(folder / name) for name in TENSOR_FILES},
        "config": config.model_dump(mode="json", exclude={"run"}),
    }
    write_manifest(folder / MANIFEST, "checkpoint", manifest)


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"


def list_checkpoints(folder: Path) -> list[Checkpoint]:
    """Oldest first."""
    found = [Checkpoint(p) for p in folder.glob("step-*") if _step_in_name(p) is not None]
    return sorted(found, key=lambda checkpoint: checkpoint.step)


def _step_in_name(path: Path) -> int | None:
    match = re.fullmatch(r"step-(\d+)", path.name)
    return int(match[1]) if match else None
