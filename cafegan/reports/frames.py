"""A few of a run's picture grids, evenly spread through time and small enough to embed."""

import base64
import io
import re
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from cafegan.runs.folder import RunFolder

WIDEST, JPEG_QUALITY = 1400, 80


class Frame(NamedTuple):
    step: int
    source: str


def data_url(jpeg: bytes) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()


def frames_of(run: RunFolder, most: int, width: int = WIDEST) -> list[Frame]:
    names = (re.fullmatch(r"step-(\d+)\.png", path.name) for path in run.sample_folder.glob("*"))
    grids = sorted((int(match[1]), run.sample_folder / match[0]) for match in names if match)
    # The stride only doubles, so a growing run keeps its choice, and the cache has the pictures.
    stride = 1
    while len(grids[:-1:stride]) >= most:
        stride *= 2
    frames = []
    for step, path in grids[:-1:stride] + grids[-1:]:
        try:
            frames.append(Frame(step, _embedded(path, path.stat().st_mtime_ns, width)))
        except (OSError, SyntaxError):  # Pillow's words for a damaged picture.
            continue
    return frames


@lru_cache(maxsize=32)
def _embedded(path: Path, written: int, width: int) -> str:
    buffer = io.BytesIO()
    with Image.open(path) as image:
        image.thumbnail((width, 2 * width))
        image.convert("RGB").save(buffer, "JPEG", quality=JPEG_QUALITY)
    return data_url(buffer.getvalue())
