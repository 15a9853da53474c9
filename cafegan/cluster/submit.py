"""From a config and a request to a queued job. All that can fail early fails here."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from cafegan.cluster.fitting import Gpus, fitted
from cafegan.cluster.launcher import Launcher, next_job_folder
from cafegan.cluster.record import JobRecord
from cafegan.cluster.request import Request
from cafegan.config.schema import Config
from cafegan.config.settings import to_yaml
from cafegan.errors import UserError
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
from cafegan.training.sharing import sharing


@dataclass(frozen=True)
class Submission(Launcher):
    config: Config
    sweep: Path | None = None
    """The sweep for which the job also scores the run."""

    @classmethod
    def plan(cls, config: Config, request: Request, local: bool, dry_run: bool) -> "Submission":
        folder = next_job_folder(config.run)
        if request.gpus_named == 0 and config.device == "auto":
            config = config.model_copy(update={"device": "cpu"})
        if request.gpus_named and config.device == "cpu":
            raise UserError(
                "The job asks for GPUs, but the run's --device is cpu, so they would lie idle. "
                "Give --device cuda, or --gpus-per-node 0."
            )
        if not local:
            gpus: Gpus = "needed" if config.needs_gpu or config.device == "cuda" else "welcome"
            gpus = "unused" if config.device == "cpu" else gpus
            request = fitted(request, config.run.name, gpus, dry_run)
        if request.gpus_per_node:
            config = config.on_gpus()
        check_batch(config, request.ranks)
        return cls(request, local, folder, config)

    @property
    def sharing(self) -> str:
        return sharing(self.config, self.request.ranks, on_gpus=bool(self.request.gpus_per_node))

    @property
    def record(self) -> JobRecord:
        return JobRecord(RunFolder(self.config.run))

    @property
    def lines(self) -> list[str]:
        command = ["-m", "cafegan", "supervise", *self.request.launch(self.local).flags]
        command += ["--config", str(self.folder / "config.yaml"), "--log", str(self.log)]
        command += ["--max-restarts", str(self.request.max_restarts)]
        command += ["--sweep", str(self.sweep)] if self.sweep else []
        return self.lines_for(command)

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
        from cafegan.training.machine import require_gpu
        from cafegan.training.origin import Origin
        from cafegan.training.setup import Setup

        config, cpu = self.config, torch.device("cpu")
        if self.local:
            require_gpu(config)
        parent = Checkpoint(config.start_from) if config.start_from else None
        begun = self.record.run.newest_intact_checkpoint() or parent
        checked = replace(inputs, scored=inputs.scored or bool(metrics))
        Setup.load(config, checked, Origin.read(begun, starting_model(config, begun)), cpu)
        judges = Judges(cpu, weights)
        for metric in metrics:
            judges.of(metric)
        return inputs
