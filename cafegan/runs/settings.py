"""A command's settings, in the light of the run that it names."""

from pathlib import Path

from cafegan.config.resolve import differences, merge, resolve, validate
from cafegan.config.schema import Config
from cafegan.config.settings import Settings, flag, flatten
from cafegan.errors import UserError
from cafegan.runs.checkpoints import Checkpoint
from cafegan.runs.folder import RunFolder
from cafegan.runs.stored import Description, find_model

# These suit the machine that a run was on, so a fork does not inherit them.
OF_THE_MACHINE = {"device", "workers", "compile", "cuda_graph", "precision", "micro_batches"}
DESCRIBES_A_RUN = {"data", "recipe", "size", "init", "start_from"}
# A warm start can add these parts to a generator and leave its pictures as they were.
ADDABLE = ("project_text", "text_in_stem", "fusion_attention", "up_attention")


def settings_for_run(chosen: Settings) -> Config:
    """A run that has begun keeps its own settings, in place of the presets; so does a fork."""
    chosen = merge(chosen)
    if chosen.get("start_from") and not chosen.get("run"):
        raise UserError("--from starts a new run. Name its folder with --run.")
    if chosen.get("start_from") and chosen.get("init"):
        raise UserError("--from takes a whole state, and --init only weights. Give one of them.")
    run = RunFolder(Path(chosen["run"]).expanduser() if chosen.get("run") else _new(chosen).run)
    stored = run.settings()
    # Until its first checkpoint, a command that describes a whole run replaces the one before.
    if stored and (run.checkpoints() or not chosen.keys() & DESCRIBES_A_RUN):
        if chosen.get("precision") == "auto":  # It was decided at the first start, and holds.
            del chosen["precision"]
        return validate(merge(stored, chosen, {"run": run.path}))
    if chosen.get("start_from"):
        parent = Checkpoint(Path(chosen["start_from"]).expanduser()).config
        inherited = flatten(parent.model_dump(exclude={"init", *OF_THE_MACHINE}))
        return validate(merge(inherited, chosen))
    return _new({"data": stored.get("data")} | chosen)


def _new(chosen: Settings) -> Config:
    """With --init, the model's recipe, size and changes to them are the defaults."""
    if not chosen.get("init"):
        return resolve(chosen)
    about = find_model(chosen["init"]).description
    preset = {"recipe": about.recipe, "size": about.size}
    usual = flatten(resolve(preset | {"data": "."}).model.model_dump(), "model.")
    own = flatten(about.model.model_dump(), "model.")
    return resolve(merge(preset, {k: v for k, v in own.items() if v != usual[k]}, chosen))


def check_resume(config: Config, checkpoint: Checkpoint, data_change: str | None) -> None:
    """Refuse to continue a run as a different experiment."""
    if config.start_from not in (None, checkpoint.config.start_from):
        raise UserError(f"--from starts a new run, and {config.run} has begun. Name another --run.")
    if config.init not in (None, checkpoint.config.init):
        raise UserError(f"--init starts a new run, and {config.run} has begun. Name another --run.")
    changes = differences(checkpoint.config, config)
    if data_change:
        changes.insert(0, f"data differs: {data_change}")
    if changes:
        raise UserError(
            f"Cannot resume {config.run}: its {'; its '.join(changes[:3])}.\nKeep the run's "
            "settings, or choose another --run (with --from CHECKPOINT to keep its progress)."
        )


def check_fork(config: Config, checkpoint: Checkpoint) -> None:
    if changes := differences(checkpoint.config, config, ("recipe", "size", "model")):
        raise UserError(
            f"Cannot start from {checkpoint.path}: its {changes[0]}. A fork keeps the model."
        )
    if damage := checkpoint.damage():
        raise UserError(f"Cannot start from {checkpoint.path}: {damage}. Choose an earlier one.")


def check_init(config: Config, about: Description) -> None:
    """Refuse weights that would mean something else in this run's generator."""
    shaping = {"clip": {"name", "pretrained", "image_size"}, "text": {"encoder"}, "generator": True}
    theirs, ours = (flatten(m.model_dump(include=shaping)) for m in (about.model, config.model))  # type: ignore[arg-type]
    for name, value in theirs.items():
        added = name.removeprefix("generator.") in ADDABLE and ours[name]
        if value != ours[name] and not added and name != "generator.truncation":
            raise UserError(
                f"Cannot start from {config.init}: its {flag('model.' + name)} is {value}, not "
                f"{ours[name]}. Leave that setting, --recipe and --size to the model."
            )
