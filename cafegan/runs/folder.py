"""A run's folder: its paths, its lock and its state."""

import os
import shutil
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from filelock import Timeout

from cafegan.config.migrate import migrated
from cafegan.config.schema import Config
from cafegan.config.settings import Settings, read_settings, to_yaml
from cafegan.console import say
from cafegan.errors import UserError
from cafegan.locks import locked
from cafegan.runs.checkpoints import (
    TENSOR_FILES,
    Checkpoint,
    checkpoint_name,
    list_checkpoints,
    seal,
)
from cafegan.runs.log import MetricsLog
from cafegan.storage import (
    atomic,
    fingerprint,
    read_manifest,
    remove_partials,
    write_manifest,
    write_text,
)

State = Literal["created", "starting", "running", "finished", "stopped", "failed"]


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def state_file(self) -> Path:
        return self.path / "run.json"

    @property
    def checkpoint_folder(self) -> Path:
        return self.path / "checkpoints"

    @property
    def sample_folder(self) -> Path:
        return self.path / "samples"

    @property
    def evaluation_folder(self) -> Path:
        return self.path / "evaluations"

    @property
    def report_file(self) -> Path:
        return self.path / "report.html"

    @property
    def shapes_folder(self) -> Path:
        return self.path / "shapes"

    @property
    def caption_folder(self) -> Path:
        return self.path / "captions"

    @property
    def log(self) -> MetricsLog:
        return MetricsLog(self.path / "metrics.jsonl")

    def exists(self) -> bool:
        return self.state_file.is_file()

    def checkpoints(self) -> list[Checkpoint]:
        return list_checkpoints(self.checkpoint_folder)

    def create(self) -> None:
        """Make the folder a run, unless that would overwrite somebody's own files."""
        if self.exists():
            return
        for path in (self.config_file, self.log.path, self.checkpoint_folder, self.sample_folder):
            if path.exists():
                raise UserError(
                    f"{self.path} is not a run, and its {path.name} would be overwritten. "
                    "Choose another --run."
                )
        first = {"id": uuid.uuid4().hex[:12], "place": _place(self.path), "state": "created"}
        write_manifest(self.state_file, "run", first)

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Be the run's one writer. The system lets go when the process dies, however it dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as held:
            try:
                held.enter_context(locked(self.path / ".lock"))
            except Timeout:
                state = self.state() if self.exists() else {}
                who = f" ({state['pid']} on {state['host']})" if "pid" in state else ""
                raise UserError(
                    f"Another live process{who} holds the run {self.path}. "
                    "Stop it first, or choose another --run."
                ) from None
            self.create()
            yield

    def state(self) -> dict[str, Any]:
        """A copied or moved run has an id of its own, and none of the original's processes."""
        state, here = read_manifest(self.state_file, "run"), _place(self.path)
        if "place" not in state:  # Version 1 had its path among the settings.
            written = read_settings(self.config_file) if self.config_file.exists() else {}
            state["place"] = _place(Path(written.get("run") or self.path))
        if state["place"] != here:
            state |= {"id": fingerprint([state["id"], here])[:12], "place": here}
            state |= {"state": "stopped"} if state["state"] in ("starting", "running") else {}
        return state

    def set_state(self, state: State, **fields: Any) -> None:
        writer = {"host": socket.gethostname(), "pid": os.getpid(), "updated": time.time()}
        merged = {**self.state(), "state": state, "cause": None, "final": False, **writer, **fields}
        write_manifest(self.state_file, "run", merged)

    def settings(self) -> Settings:
        """Empty until the run has written them."""
        written = self.exists() and self.config_file.exists()
        stored = read_settings(self.config_file) | {"run": self.path} if written else {}
        if stored and "batch_norm_group" not in stored:  # Version 1's group is its checkpoint's.
            whole = [c for c in self.checkpoints() if not c.damage(files=())]
            stored |= {"micro_batches": whole[-1].config.micro_batches} if whole else {}
        return migrated(stored)

    def write_config(self, config: Config) -> None:
        write_text(self.config_file, to_yaml(config, exclude={"run"}))

    def shards(self) -> dict[str, str]:
        """The hash of each shard that it trains on, by which a changed one can be named."""
        path = self.path / "shards.json"
        return dict(read_manifest(path, "run")["shards"]) if path.exists() else {}

    def write_shards(self, hashes: dict[str, str]) -> None:
        write_manifest(self.path / "shards.json", "run", {"shards": hashes})

    def newest_intact_checkpoint(self) -> Checkpoint | None:
        checkpoints = self.checkpoints()
        for checkpoint in reversed(checkpoints):
            damage = checkpoint.damage()
            if damage is None:
                return checkpoint
            say(f"The checkpoint {checkpoint.path} is damaged: {damage}.")
        if checkpoints:
            raise UserError(
                f"Every checkpoint in {self.checkpoint_folder} is damaged. Restore one from a "
                "copy, or choose another --run to start again."
            )
        return None

    def adopt(self, parent: Checkpoint, config: Config, data_fingerprint: str) -> Checkpoint:
        """Copy another run's checkpoint in, before that run can prune it."""
        self.write_config(config)
        path = self.checkpoint_folder / checkpoint_name(parent.step)
        with atomic(path) as folder:
            folder.mkdir()
            for name in TENSOR_FILES:
                shutil.copyfile(parent.path / name, folder / name)
            seal(folder, parent.step, config, data_fingerprint)
        return Checkpoint(path)

    def rewind(self, step: int) -> None:
        """Make way for the steps after `step`. Later checkpoints, being damaged, are set aside."""
        for folder in (self.checkpoint_folder, self.sample_folder):
            remove_partials(folder)
        for checkpoint in self.checkpoints():
            if checkpoint.step > step:
                aside = f"damaged-{checkpoint.path.name}-{uuid.uuid4().hex[:4]}"
                checkpoint.path.rename(self.checkpoint_folder / aside)
        self.log.rewind(step)


def _place(path: Path) -> str:
    return fingerprint(str(path.resolve()))[:12]
