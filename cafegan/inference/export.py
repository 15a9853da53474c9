"""A generator as a folder that needs nothing from its run."""

import shutil
from pathlib import Path

from cafegan.errors import UserError
from cafegan.inference.stored import EXPORT_MANIFEST, StoredModel
from cafegan.runs.checkpoints import GENERATOR_FILE, Checkpoint
from cafegan.storage import atomic, write_manifest, write_text

CARD = """\
---
library_name: cafegan
pipeline_tag: text-to-image
---

# A {about.recipe} text-to-image generator

It draws {side} x {side} pictures. Its size is `{about.size}`, and it trained for {about.step:,}
steps of {about.batch_size} samples. The weights are the moving average of the trained generator.

```python
import cafegan

model = cafegan.load("path/to/this/folder")
images = model.generate(["your prompt"], seed=0)
```

The frozen CLIP, `{clip.name}` with the `{clip.pretrained}` weights of open_clip, is not in this
folder and is downloaded on first use.

## Scores

{scores}

## Limits

The model draws only what its training data showed, and shares the biases of that data and of
CLIP. The data's licence may limit its use.
"""


def export(model: StoredModel, out: Path) -> None:
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} is not empty. Choose a new --out, or delete it first.")
    with atomic(out.resolve()) as folder:
        folder.mkdir()
        shutil.copyfile(model.weights_file, folder / GENERATOR_FILE)
        write_manifest(folder / EXPORT_MANIFEST, "model", model.description.model_dump())
        write_text(folder / "README.md", _card(model))


def _card(model: StoredModel) -> str:
    about = model.description
    lines = ["Not scored during training. `cafegan evaluate` scores it."]
    if scores := Checkpoint(model.folder).scores:
        lines = [
            f"- {name}: {value:.2f} on {scores['samples']:,} samples"
            for name, value in scores["metrics"].items()
        ] + ["", *scores["notes"]]
    side = about.model.generator.resolutions[-1]
    return CARD.format(about=about, side=side, clip=about.model.clip, scores="\n".join(lines))
