"""From a config and a request to a queued job. All that can fail early fails here."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from cafegan.cluster import script
from cafegan.cluster.launcher import Launcher, fitted, next_job_folder
from cafegan.cluster.record import JobRecord
from cafegan.cluster.request import Request
from cafegan.config.schema import Config
from cafegan.config.settings import to_yaml
from cafegan.runs.checkpoints import Checkpoint
from cafegan.runs.folder import RunFolder
from cafegan.storage import write_text
from cafegan.training.inputs import (
    Inputs,
    check_batch,
    open_inputs,
    starting_checkpoint,
    starting_model,
)


@dataclass(frozen=True)
class Submission(Launcher):
    config: Config
    sweep: Path | None = None
    """The sweep for which the job also scores the run."""

    @classmethod
    def plan(cls, config: Config, request: Request, local: bool, dry_run: bool) -> "Submission":
        folder = next_job_folder(config.run)
        if not local:
            request = fitted(request, config.run.name, config.device != "cpu", dry_run)
        if request.gpus_per_node:
            config = config.on_gpus()
        check_batch(config, request.ranks)
        return cls(request, local, folder, config)

    @property
    def record(self) -> JobRecord:
        return JobRecord(RunFolder(self.config.run))

    @property
    def lines(self) -> list[str]:
        # -P keeps a checkout in the working folder from hiding the snapshot.
        command = [sys.executable, "-P", "-m", "cafegan", "supervise"]
        command += ["--config", str(self.folder / "config.yaml"), "--log", str(self.log)]
        command += ["--max-restarts", str(self.request.max_restarts)]
        command += ["--local-ranks", str(self.request.ranks)] if self.local else []
        command += ["--sweep", str(self.sweep)] if self.sweep else []
        lines = script.shell_lines(self.request, command, self.folder / "code")
        # A job that is submitted from inside an array inherits that array's variables.
        return lines if self.sweep else ["unset SLURM_ARRAY_TASK_ID", *lines]

    def start(self) -> None:
        self.require_slurm()
        self.record.refuse_if_live()
        with self.prepared(self.check()):
            self.launch()

    @contextmanager
    def prepared(self, inputs: Inputs) -> Iterator[None]:
        """Hold the run, with the job's folder written."""
        run = self.record.run
        with run.hold():
            self.record.refuse_if_live()
            begun = starting_checkpoint(self.config, inputs)
            self.write_folder()
            write_text(self.folder / "config.yaml", to_yaml(self.config))
            if not (begun and run.config_file.exists()):
                run.write_config(self.config)
            yield

    def check(self, metrics: Sequence[str] = (), weights: dict[str, str] | None = None) -> Inputs:
        """Compute nodes often have no network, and their time is dear."""
        inputs = open_inputs(self.config, self.request.ranks)

        import torch

        from cafegan.evaluation.judges import Judges
        from cafegan.training.origin import Origin
        from cafegan.training.setup import Setup

        config, cpu = self.config, torch.device("cpu")
        parent = Checkpoint(config.start_from) if config.start_from else None
        begun = self.record.run.newest_intact_checkpoint() or parent
        checked = replace(inputs, scored=inputs.scored or bool(metrics))
        Setup.load(config, checked, Origin.read(begun, starting_model(config, begun)), cpu)
        judges = Judges(cpu, weights)
        for metric in metrics:
            judges.of(metric)
        return inputs
