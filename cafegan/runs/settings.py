"""A command's settings, in the light of the run that it names."""

from pathlib import Path

from cafegan.config.data import CROP_SIDE
from cafegan.config.migrate import migrated
from cafegan.config.resolve import differences, merge, preset_names, resolve, validate
from cafegan.config.schema import Config
from cafegan.config.settings import Settings, flag, flatten, read_settings
from cafegan.console import say
from cafegan.errors import UserError
from cafegan.runs.checkpoints import Checkpoint
from cafegan.runs.folder import RunFolder
from cafegan.runs.stored import Description, find_model

# These suit the machine that a run was on, so a fork does not inherit them.
OF_THE_MACHINE = {"device", "workers", "compile", "cuda_graph", "precision", "micro_batches"}
# The papers' ablation shows 256 px pictures to a CLIP of 224.
LEAST_SHARE_SEEN = 224 / 256
DESCRIBES_A_RUN = {"data", "recipe", "size", "init", "start_from"}
# A file with all of these was written by a run, and not by hand.
WHOLE = {"recipe", "size", "model.generator.channels", "loss.penalty_power", "optim.beta2"}
# A warm start can add these parts to a generator and leave its pictures as they were.
ADDABLE = ("project_text", "text_in_stem", "fusion_attention", "up_attention")


def with_file(path: Path, flags: Settings) -> Settings:
    """Flags win over a `--config` file, which may be the whole settings of an earlier run."""
    written, flags = merge(read_settings(path)), merge(flags)
    if not written.keys() >= WHOLE:
        return merge(written, flags)
    written, run = migrated(written), RunFolder(path.parent)
    if run.exists() and path.name == run.config_file.name:
        written["run"] = run.path  # Wherever it has been copied or moved to.
    if all(flags.get(name, written[name]) == written[name] for name in ("recipe", "size")):
        if path.parent.parent.name != "jobs":  # `submit` wrote those, from what it had checked.
            _check_label(path, written)
        return merge(written, flags)
    # The file spells out its own presets, which would bury the ones that the flags name.
    preset = {name: written.get(name) for name in ("recipe", "size", "data")}
    usual = flatten(resolve(preset).model_dump(mode="json"))
    whole = flatten(validate(written | {"run": "."}).model_dump(mode="json", exclude={"run"}))
    own = {name: value for name, value in whole.items() if value != usual[name]}
    if kept := [flag(name) for name in own if name not in flags]:
        say(f"The new presets apply, except where {path} left its own: {', '.join(kept)}.")
    return merge(preset, own, flags)


def _check_label(path: Path, written: Settings) -> None:
    """Editing only the recipe's name in such a file changes nothing that is trained."""
    config = validate(written | {"run": "."})

    def is_exactly(recipe: str) -> bool:
        preset = resolve({"recipe": recipe, "size": config.size, "data": config.data})
        return preset.model == config.model

    if config.recipe in preset_names("recipe") and not is_exactly(config.recipe):
        for other in filter(is_exactly, preset_names("recipe")):
            raise UserError(
                f"{path} says {config.recipe}, but spells out {other}'s model. Write {other} "
                f"there. To train {config.recipe}, add --recipe {config.recipe}."
            )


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
        config = validate(merge(stored, chosen, {"run": run.path}))
        return config if run.checkpoints() else _with_matching_sizes(config)
    if chosen.get("start_from"):
        parent = Checkpoint(Path(chosen["start_from"]).expanduser()).config
        inherited = flatten(parent.model_dump(exclude={"init", *OF_THE_MACHINE}))
        return validate(merge(inherited, chosen))
    return _with_matching_sizes(_new({"data": stored.get("data")} | chosen))


def _with_matching_sizes(config: Config) -> Config:
    """G, the real crops and D's input must hold the same detail. A begun run is left as it is."""
    model = config.model
    side, crop, seen = model.generator.side, model.crop_size, model.clip.image_size
    draws = f"G draws {side} px"
    if side > CROP_SIDE:
        raise UserError(
            f"{draws}, but a crop holds at most {CROP_SIDE} px of its photo's detail. "
            f"End --model.generator.resolutions at {CROP_SIDE} or less."
        )
    if crop < side:
        raise UserError(
            f"{draws}, but would train on {crop} px crops, enlarged. Give --model.crop-size {side}."
        )
    if model.discriminator.reads == "clip" and side * LEAST_SHARE_SEEN > seen:
        raise UserError(
            f"{draws}, but D would see it shrunk to {seen} px. Raise --model.clip.image-size to "
            "match, or choose another --size."
        )
    if model.discriminator.reads == "clip" and side < LEAST_SHARE_SEEN * min(crop, seen):
        raise UserError(
            f"{draws}, but D would see sharper photos, at {min(crop, seen)} px. "
            f"Give --model.crop-size {side}."
        )
    return config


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
