"""Weights & Biases. It never prompts, and no fault of its own stops training."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from PIL import Image

from cafegan.config.schema import Config
from cafegan.console import say

SECONDS_TO_CONNECT = 15
SECONDS_TO_FINISH = 20


class Tracker:
    def __init__(self, config: Config, run_id: str, enabled: bool) -> None:
        self._run: Any = None
        if enabled and "disabled" not in (config.wandb.mode, os.environ.get("WANDB_MODE")):
            with self._harmless():
                self._run = _start(config, run_id)

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        # W&B's own step may never go back, and a resumed run's does.
        if self._run:
            with self._harmless():
                self._run.log({**values, "global_step": step})

    def log_pictures(
        self, step: int, pictures: Sequence[Image.Image], captions: Sequence[str]
    ) -> None:
        if self._run:
            with self._harmless():
                import wandb

                pairs = zip(pictures, captions, strict=True)
                self.log(step, {"samples": [wandb.Image(p, caption=c) for p, c in pairs]})

    @contextmanager
    def finishing(self) -> Iterator[None]:
        exit_code = 1
        try:
            yield
            exit_code = 0
        finally:
            if self._run:
                with self._harmless():
                    self._run.finish(exit_code=exit_code)

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            say(f"W&B failed ({error}). Training goes on, and metrics.jsonl has every figure.")


def _start(config: Config, run_id: str) -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_SILENT", "true")
    import wandb

    def init(mode: Any) -> Any:
        run = wandb.init(
            mode=mode,
            id=run_id,
            resume="allow",  # Offline too, or a resumed run's parts would not join up.
            name=config.run.name,
            project=config.wandb.project or os.environ.get("WANDB_PROJECT", "cafegan"),
            entity=config.wandb.entity,
            dir=config.run,
            settings=wandb.Settings(
                console="off",
                x_disable_meta=True,  # It has the command line, and so any token in a URL.
                init_timeout=SECONDS_TO_CONNECT,
                finish_timeout=SECONDS_TO_FINISH,
            ),
        )
        run.config.update(config.public(), allow_val_change=True)
        run.define_metric("*", step_metric="global_step")
        return run

    wants_online = "offline" not in (config.wandb.mode, os.environ.get("WANDB_MODE"))
    if wants_online and wandb.login(prompt=False, verify=False):
        try:
            run = init("online")
        except wandb.Error as error:
            say(f"W&B did not accept the run ({str(error).splitlines()[0]}).")
            wandb.teardown()
        else:
            say(f"W&B: {run.url}")
            return run
    say(f"W&B is offline. To upload later: wandb sync {config.run}/wandb/offline-run-*")
    return init("offline")
