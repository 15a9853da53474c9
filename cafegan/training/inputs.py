"""A run's data, opened and checked against its settings. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec

from cafegan.config.schema import Config
from cafegan.data.dataset import Dataset, Split
from cafegan.data.sources.shapes import list_shapes
from cafegan.data.writer import write_dataset
from cafegan.errors import UserError
from cafegan.runs.checkpoints import Checkpoint
from cafegan.runs.folder import RunFolder
from cafegan.runs.settings import check_fork, check_init, check_resume
from cafegan.runs.stored import StoredModel, find_model

HELD_OUT = "val", "test"


@dataclass(frozen=True)
class Inputs:
    train: Split
    test: Split | None
    """What training scores on: the val split if there is one, or else the test split."""
    total_steps: int
    scored: bool
    """Whether the run computes FID."""


def open_inputs(config: Config, ranks: int) -> Inputs:
    """Writes the shapes if the run has no data of its own, and nothing else."""
    check_batch(config, ranks)
    if config.backend == "deepspeed" and find_spec("deepspeed") is None:
        raise UserError("--backend deepspeed needs DeepSpeed. Run: pip install deepspeed ninja")
    shapes = RunFolder(config.run).shapes_folder
    if not config.data:
        write_dataset("shapes", list_shapes(), shapes)
    dataset = Dataset.open(config.data or shapes)
    train = dataset.split("train")
    if config.batch_size > train.samples:
        raise UserError(
            f"--batch-size {config.batch_size} is larger than the dataset, which has "
            f"{train.samples} train samples. Lower it, or add data."
        )
    test = held_out_split(config, dataset, ("test",) if config.select_on == "test" else HELD_OUT)
    total_steps = config.total_steps(train.samples)
    return Inputs(
        train, test, total_steps, test is not None and 0 < config.eval_every <= total_steps
    )


def held_out_split(config: Config, dataset: Dataset | None, names: Sequence[str]) -> Split | None:
    """The first of those splits that --eval-data has, or else the run's own `dataset`."""
    if config.eval_data:
        given = Dataset.open(config.eval_data, bare="test")
        return given.split(next((name for name in names if name in given.splits), "test"))
    dataset = dataset or Dataset.open(config.data or RunFolder(config.run).shapes_folder)
    return next((dataset.split(name) for name in names if name in dataset.splits), None)


def check_batch(config: Config, ranks: int) -> None:
    parts = config.micro_batches or 1
    unit = ranks * parts
    if config.batch_size % unit:
        micro = f" of {parts} micro-batches" if parts > 1 else ""
        raise UserError(
            f"--batch-size {config.batch_size} does not divide among {ranks} rank(s){micro}. "
            f"Make it a multiple of {unit}, or change the ranks or --micro-batches."
        )


def starting_checkpoint(config: Config, inputs: Inputs) -> Checkpoint | None:
    """The run's newest whole checkpoint. A new fork gets a copy of its parent's."""
    run = RunFolder(config.run)
    if checkpoint := run.newest_intact_checkpoint():
        same_data = checkpoint.manifest["data"] == inputs.train.fingerprint
        check_resume(config, checkpoint, None if same_data else _data_change(run, inputs.train))
        _check_length(checkpoint, inputs)
    elif config.start_from:
        parent = Checkpoint(config.start_from)
        check_fork(config, parent)
        _check_length(parent, inputs)
        checkpoint = run.adopt(parent, config, inputs.train.fingerprint)
    run.write_shards({shard.name: shard.sha256 for shard in inputs.train.shards})
    return checkpoint


def starting_model(config: Config, checkpoint: Checkpoint | None) -> StoredModel | None:
    """`--init`'s model, until the run has a checkpoint of its own."""
    if checkpoint or not config.init:
        return None
    model = find_model(config.init)
    check_init(config, model.description)
    return model


def _data_change(run: RunFolder, train: Split) -> str:
    before, now = run.shards(), {shard.name: shard.sha256 for shard in train.shards}
    old, new = set(before.values()), set(now.values())
    changes = [f"{name} is new or has changed" for name in now if now[name] not in old]
    changes += [f"{name} is missing" for name in before if before[name] not in new]
    return f"the shard {changes[0]}" if changes else "its shards are in another order"


def _check_length(checkpoint: Checkpoint, inputs: Inputs) -> None:
    if checkpoint.step > inputs.total_steps:
        raise UserError(
            f"{checkpoint.path} is already past the {inputs.total_steps} steps asked for. "
            f"Give --steps {checkpoint.step} or more."
        )
