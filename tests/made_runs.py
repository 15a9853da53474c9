"""Run folders that are written without training."""

from cafegan.config.resolve import resolve
from cafegan.runs.checkpoints import TENSOR_FILES, Checkpoint, checkpoint_name, seal
from cafegan.runs.folder import RunFolder
from cafegan.runs.scores import record_evaluation


def made_run(path, fid=None, state="finished", steps=10, content="a" * 64, **settings):
    config = resolve({"run": path, "data": "birds", "steps": steps, "precision": "bf16"} | settings)
    run = as_if_trained(config, content, state)
    if fid is not None:
        score(run, "fid-galip", fid)
    return run


def as_if_trained(config, data_fingerprint, state="finished"):
    run = RunFolder(config.run)
    run.create()
    run.write_config(config)
    run.set_state(state, step=config.steps, total_steps=config.steps)
    made_checkpoint(config, config.steps, data_fingerprint)
    return run


def made_checkpoint(config, step, data_fingerprint="a" * 64):
    folder = RunFolder(config.run).checkpoint_folder / checkpoint_name(step)
    folder.mkdir(parents=True)
    for name in TENSOR_FILES:
        (folder / name).write_text(f"{config.run} {step}")
    seal(folder, step, config, data_fingerprint)
    return Checkpoint(folder)


def score(run, name, value, samples=30_000, crop_size=256, content="b" * 64):
    real = {"split": "test", "content": content, "crop_size": crop_size}
    protocol = {"network": "inception", "samples": samples, "seed": 0, "real": real}
    result = {"metrics": {name: value}, "protocols": {name: protocol}, "notes": []}
    last = run.checkpoints()[-1]
    about = {"step": last.step, "content": last.weights_hash, "samples": samples}
    record_evaluation(run, result | about)
