"""A generator as a folder that needs nothing from its run."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from cafegan.config.metrics import METRICS
from cafegan.errors import UserError
from cafegan.runs.checkpoints import GENERATOR_FILE, Checkpoint
from cafegan.runs.protocols import reference_in_words
from cafegan.runs.stored import EXPORT_MANIFEST, Description, StoredModel
from cafegan.scratch import output
from cafegan.storage import is_occupied, write_manifest, write_text

CARD = """\
---
library_name: cafegan
pipeline_tag: text-to-image
---

# A {about.recipe} text-to-image generator

It draws square pictures of {about.model.generator.side} px. Its size is `{about.size}`.
{history}

```python
import cafegan

model = cafegan.load("path/to/this/folder")
images = model.generate(["your prompt"], seed=0)
```

{encoder}

## Scores

{scores}

## Limits

The model draws only what its training data showed, and shares the biases of that data and of
its text encoder. The data's licence may limit its use.
"""
TRAINED = """\
It trained for {about.step:,} steps of {about.batch_size} samples. The weights are the moving
average of the trained generator. Their file also holds a short hash of each training photo, so that
the model is never scored on one."""
IMPORTED = "It was converted from a checkpoint of {about.imported_from}, whose licence applies."
CLIP = """\
The frozen CLIP, `{clip.name}` with the `{clip.pretrained}` weights of open_clip, is not in this
folder and is downloaded on first use."""
CHOSEN = "These are from training. Where they also chose this checkpoint, they flatter it."
DAMSM = "Its text encoder, DAMSM, is in the same file as the generator."


def export(model: StoredModel, out: Path) -> None:
    try:  # A checkpoint has been checked against its hash, and an export has none.
        safe_open(model.weights_file, "numpy")
    except (SafetensorError, FileNotFoundError):
        raise UserError(
            f"{model.weights_file} is missing or damaged. Replace it with a whole copy."
        ) from None
    with model_folder(out, model.description, Checkpoint(model.folder).scores) as folder:
        shutil.copyfile(model.weights_file, folder / GENERATOR_FILE)


@contextmanager
def model_folder(out: Path, about: Description, scores: dict[str, Any] | None) -> Iterator[Path]:
    """A folder to write weights in. It becomes `out`, with a config and a card, or vanishes."""
    if is_occupied(out):
        raise UserError(f"{out} is not empty. Choose a new --out, or delete it first.")
    out = out.resolve()
    if out == Path.cwd() or out.is_mount():  # The shell would be left in a deleted folder.
        raise UserError(f"The folder {out} is in use, and cannot be replaced. Name one inside it.")
    with output(out) as folder:
        folder.mkdir()
        yield folder
        write_manifest(folder / EXPORT_MANIFEST, "model", about.model_dump())
        write_text(folder / "README.md", _card(about, scores))


def _card(about: Description, scores: dict[str, Any] | None) -> str:
    lines = ["Not scored during training. `cafegan evaluate` scores it."]
    if scores:
        lines = [
            f"- {name}: {value:.{METRICS[name].decimals}f} on {scores['samples']:,} samples, "
            f"against {reference_in_words(scores['protocols'][name])}"
            for name, value in scores["metrics"].items()
        ] + ["", CHOSEN, *scores["notes"]]
    history = (IMPORTED if about.imported_from else TRAINED).format(about=about)
    encoder = CLIP if about.model.text.encoder == "clip" else DAMSM
    parts = {"history": history, "encoder": encoder.format(clip=about.model.clip)}
    return CARD.format(about=about, scores="\n".join(lines), **parts)
