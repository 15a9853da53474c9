"""Checkpoints on disk: listing, verifying and choosing among them."""

import json
import re
from collections import defaultdict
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
    fingerprint,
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
RANKING_METRIC = "fid-galip"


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
        try:
            return validate(migrated(flatten(self.manifest["config"])))
        except UserError as error:
            raise UserError(
                f"{self.path} may be from a later release. Upgrade cafegan.\n{error}"
            ) from None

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
        "config": config.model_dump(mode="json"),
    }
    write_manifest(folder / MANIFEST, "checkpoint", manifest)


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"


def list_checkpoints(folder: Path) -> list[Checkpoint]:
    """Oldest first."""
    found = [Checkpoint(p) for p in folder.glob("step-*") if _step_in_name(p) is not None]
    return sorted(found, key=lambda checkpoint: checkpoint.step)


def best(checkpoints: Sequence[Checkpoint]) -> tuple[Checkpoint, float] | None:
    """The lowest FID among the checkpoints that were scored in the same way as the latest."""
    return next(iter(_best_by_protocol(checkpoints)), None)


def _best_by_protocol(checkpoints: Sequence[Checkpoint]) -> list[tuple[Checkpoint, float]]:
    """The latest protocol's comes first."""
    scored = defaultdict(list)
    for checkpoint in reversed(checkpoints):
        if scores := checkpoint.scores:
            score = scores["metrics"][RANKING_METRIC]
            scored[fingerprint(scores["protocols"])].append((checkpoint, score))
    return [min(reversed(pairs), key=lambda pair: pair[1]) for pairs in scored.values()]


def expendable(
    checkpoints: Sequence[Checkpoint], newest: int, milestones: int, total_steps: int
) -> list[Checkpoint]:
    """All but the newest, the best under each protocol, and the first at or past each milestone.

    A GAN can collapse with finite losses, and then the newest few are all useless.
    """
    kept = set(checkpoints[-newest:])
    kept.update(winner for winner, _ in _best_by_protocol(checkpoints))
    for number in range(1, milestones + 1):
        kept.update([c for c in checkpoints if c.step * milestones >= number * total_steps][:1])
    return [checkpoint for checkpoint in checkpoints if checkpoint not in kept]


def _step_in_name(path: Path) -> int | None:
    match = re.fullmatch(r"step-(\d+)", path.name)
    return int(match[1]) if match else None
