"""Decoding photos, and the field's crop: a square of 256/304 of the shorter side."""

import io
import warnings
from collections.abc import Iterable
from contextlib import suppress
from math import ceil
from typing import NamedTuple

import numpy as np
from PIL import (
    ExifTags,
    Image,
    ImageCms,
    ImageOps,
    ImageStat,
    PngImagePlugin,
    UnidentifiedImageError,
)

from cafegan.config.data import CROP_SIDE
from cafegan.data.limits import MOST_ASPECT, MOST_PIXELS, UnusableError

STORED_SIDE = 304
JPEG_QUALITY = 95
WHITE = 245  # Less the ringing of a JPEG.

# Pillow hands some other formats to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
SUFFIXES = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "gif", "bmp", "tif", "tiff", "ppm", "pgm", "avif"}
    | {"heic", "heif", "jxl"}  # These cannot be read, and should be reported and not overlooked.
)
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow's own limit is below what phones take. Its warnings are of size and of odd metadata.
Image.MAX_IMAGE_PIXELS = MOST_PIXELS
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # Editors keep long histories.
warnings.filterwarnings("ignore", module=r"PIL\.(Image|\w+ImagePlugin)$")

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


def decode(data: bytes, region: Box | None = None, least_side: int | None = None) -> Image.Image:
    """RGB and upright, as a viewer shows it. With `least_side`, a JPEG may come reduced."""
    too_large = UnusableError(f"past the limit of {MOST_PIXELS // 10**6} million pixels")
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MOST_PIXELS:
            raise too_large
        if max(image.size) > MOST_ASPECT * min(image.size):
            raise UnusableError(f"one side is over {MOST_ASPECT} times the other")
        if least_side:
            image.draft("RGB", (least_side, least_side))
        image.load()
        turn = UPRIGHT.get(orientation(image))
        image = _as_rgb(image)
    except (UnusableError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise UnusableError("not an image of a known format") from None
    except Exception:  # Each of Pillow's decoders has errors of its own.
        raise UnusableError("the image is damaged or cut short") from None
    if turn is not None:
        image = image.transpose(turn)
    return image.crop(clipped(region, image.size)) if region else image


def without_bars(image: Image.Image, aspect: float) -> Image.Image:
    """img2dataset pads photos to squares with white by default, and a GAN would learn the bars."""
    width, height = image.size
    left = max(0, ceil((width - round(height * aspect)) / 2))
    top = max(0, ceil((height - round(width / aspect)) / 2))
    if max(left, top) < 2 or min(width - 2 * left, height - 2 * top) < 1:
        return image
    if left > top:
        bars = (0, 0, left - 1, height), (width - left + 1, 0, width, height)
    else:
        bars = (0, 0, width, top - 1), (0, height - top + 1, width, height)
    if all(min(ImageStat.Stat(image.crop(bar)).mean) > WHITE for bar in bars):
        return image.crop((left, top, width - left, height - top))
    return image


def clipped(region: Box, size: tuple[int, int]) -> Box:
    left, top, right, bottom = region
    left, top, right, bottom = max(left, 0), max(top, 0), min(right, size[0]), min(bottom, size[1])
    sides = right - left, bottom - top
    if min(sides) <= 0 or max(sides) > MOST_ASPECT * min(sides):
        raise UnusableError("its box is empty or outside the photo")
    return left, top, right, bottom


def orientation(image: Image.Image) -> int:
    """EXIF's number for how it is turned, which is 1 if it is upright."""
    with suppress(Exception):  # A viewer shows a photo whose EXIF is broken.
        if (number := image.getexif().get(ExifTags.Base.Orientation)) in UPRIGHT:
            return int(number)
    return 1


def _as_rgb(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep greys to white, and ignores alpha and ink profiles."""
    if image.mode[0] in "IF":
        values = np.array(image, dtype=np.float32)  # It may be a gigabyte, so it changes in place.
        np.nan_to_num(values, copy=False)
        # Only 16-bit greys have an agreed range. The others take the first usual one that fits.
        tops = [65535] if ";16" in image.mode else [1, 255, 65535]
        white = next((top for top in tops if values.max() <= top), values.max())
        clear = values == image.info.get("transparency", np.nan)
        values *= 255
        values /= white
        values[clear] = 255
        image = Image.fromarray(values.round(out=values).clip(0, 255, out=values).astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):
            screen = ImageCms.createProfile("sRGB")
            shown = ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB")
            image = shown or image
    return image if image.mode == "RGB" else image.convert("RGB")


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
