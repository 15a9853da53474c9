"""Decoding photos, and the field's crop: a square of 256/304 of the shorter side."""

import io
from collections.abc import Iterable
from typing import NamedTuple

from PIL import Image, ImageOps

STORED_SIDE, CROP_SIDE = 304, 256
JPEG_QUALITY = 95

Box = tuple[int, int, int, int]  # Left, top, right, bottom.


class View(NamedTuple):
    """Where a crop lies within the room that it has, from 0 to 1, and whether it is mirrored."""

    x: float = 0.5
    y: float = 0.5
    flip: bool = False

    @classmethod
    def drawn(cls, uniform: Iterable[float]) -> "View":
        """The view that three uniform random numbers choose."""
        x, y, coin = uniform
        return cls(x, y, coin < 0.5)


def decode(data: bytes, region: Box | None = None) -> Image.Image:
    image = Image.open(io.BytesIO(data))
    ImageOps.exif_transpose(image, in_place=True)
    rgb = image if image.mode == "RGB" else image.convert("RGB")
    return rgb.crop(region) if region else rgb


def decode_for_crop(data: bytes, side: int) -> Image.Image:
    """Decode a stored training image, at a reduced scale if the crop is much smaller."""
    image = Image.open(io.BytesIO(data))
    needed = round(side * STORED_SIDE / CROP_SIDE)
    image.draft("RGB", (needed, needed))
    return image.convert("RGB")


def resize_for_storage(image: Image.Image) -> Image.Image:
    scale = STORED_SIDE / min(image.size)
    size = round(image.width * scale), round(image.height * scale)
    return image.resize(size, Image.Resampling.BILINEAR)


def to_jpeg(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=JPEG_QUALITY, subsampling=0)
    return buffer.getvalue()


def crop(image: Image.Image, side: int, view: View) -> Image.Image:
    window = round(min(image.size) * CROP_SIDE / STORED_SIDE)
    # Whole pixels, so that a crop which needs no resizing is not blurred.
    left = int(view.x * (image.width - window + 1))
    top = int(view.y * (image.height - window + 1))
    box = left, top, left + window, top + window
    square = image.resize((side, side), Image.Resampling.BILINEAR, box)
    return ImageOps.mirror(square) if view.flip else square
