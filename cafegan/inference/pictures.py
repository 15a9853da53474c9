"""Pictures on disk: one PNG each, and a grid with the prompts drawn on."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from math import ceil
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from cafegan.storage import atomic

GRID_WIDTH, SMALLEST_CELL, GAP = 1400, 128, 8
FONT_SIZE, LINE_HEIGHT, LETTER_WIDTH, MOST_LINES = 14, 17, 7, 4
MOST_IN_GRID = 256
FRAME_MS = 100


def save_png(image: Image.Image, path: Path) -> None:
    with atomic(path) as partial:
        image.save(partial, "PNG")


def save_samples(
    images: Iterable[Image.Image], prompts: Sequence[str], count: int, out: Path
) -> Path:
    """Write a model's `count` pictures of each prompt as they come, and return the grid's path."""
    each = min(count, MOST_IN_GRID)
    labels, shown = prompts[: MOST_IN_GRID // each], []
    for position, image in enumerate(images):
        number, nth = divmod(position, count)
        words = "-".join(re.findall(r"[a-z0-9]+", prompts[number].lower()))[:80] or "prompt"
        save_png(image, path := out / f"{number:03d}-{words}-seed{image.info['seed']}.png")
        caption = " ".join(prompts[number].split()) + "\n"
        path.with_suffix(".txt").write_text(caption, "utf-8", "replace")
        if number < len(labels) and nth < each:
            shown.append(image)
    save_png(grid(shown, labels), out / "grid.png")
    return out / "grid.png"


def save_interpolation(frames: Sequence[Image.Image], out: Path, gif: bool) -> list[Path]:
    side = frames[0].width
    strip = Image.new("RGB", (side * len(frames), side))
    for number, frame in enumerate(frames):
        strip.paste(frame, (number * side, 0))
    save_png(strip, out / "interpolation.png")
    if not gif:
        return [out / "interpolation.png"]
    first, *rest = [*frames, *frames[-2:0:-1]]  # There and back, so that the loop has no jump.
    with atomic(out / "interpolation.gif") as partial:
        first.save(partial, "GIF", save_all=True, append_images=rest, duration=FRAME_MS, loop=0)
    return [out / "interpolation.png", out / "interpolation.gif"]


def grid(images: Sequence[Image.Image], prompts: Sequence[str]) -> Image.Image:
    """A panel for each prompt, with its pictures above it."""
    count = len(images) // len(prompts)
    cell = max(images[0].width, SMALLEST_CELL)
    across = min(count, max(1, GRID_WIDTH // cell))
    width, height = across * cell, ceil(count / across) * cell
    labels = [textwrap.wrap(p, width // LETTER_WIDTH, max_lines=MOST_LINES) for p in prompts]
    pitch = width + GAP, height + max(map(len, labels)) * LINE_HEIGHT + GAP
    columns = min(len(prompts), max(1, GRID_WIDTH // pitch[0]))
    size = GAP + columns * pitch[0], GAP + ceil(len(prompts) / columns) * pitch[1]

    page = Image.new("RGB", size, "#e4e4e8")
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(FONT_SIZE)
    for number, label in enumerate(labels):
        left, top = GAP + number % columns * pitch[0], GAP + number // columns * pitch[1]
        for nth, image in enumerate(images[number * count : (number + 1) * count]):
            corner = left + nth % across * cell, top + nth // across * cell
            page.paste(image.resize((cell, cell), Image.Resampling.BICUBIC), corner)
        for nth, line in enumerate(label):
            pen.text((left, top + height + nth * LINE_HEIGHT), line, "black", font)
    return page
