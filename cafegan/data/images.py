"""Decoding photos, and the field's crop: a square of 256/304 of the shorter side."""

import io
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from cafegan.data.limits import MOST_ASPECT, MOST_PIXELS, PastLimitError, UnusableError

STORED_SIDE, CROP_SIDE = 304, 256
JPEG_QUALITY = 95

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


class Decoded(NamedTuple):
    image: Image.Image
    """RGB and upright, as a viewer shows it."""
    size: tuple[int, int]
    """The upright size at full scale."""
    plain: bool
    """Whether the file is an RGB JPEG that needs no turning."""


def load(data: bytes, least_side: int | None = None, colour: bool = True) -> Decoded:
    """With `least_side`, a JPEG may come at a reduced scale, which is much faster."""
    too_large = PastLimitError(f"past the limit of {MOST_PIXELS // 10**6} million pixels")
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
        size = image.size
        if image.width * image.height > MOST_PIXELS:
            raise too_large
        if max(size) > MOST_ASPECT * min(size):
            raise UnusableError(f"one side is over {MOST_ASPECT} times the other")
        plain = (image.format, image.mode) == ("JPEG", "RGB")
        if least_side:
            image.draft("RGB" if colour else "L", (least_side, least_side))
        image.load()
        turn = _turn(image)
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
    if (image.width > image.height) != (size[0] > size[1]) and image.width != image.height:
        size = size[1], size[0]
    return Decoded(image, size, plain and turn is None)


def decode(data: bytes, region: Box | None = None) -> Image.Image:
    image = load(data).image
    return image.crop(region) if region else image


def decode_for_crop(data: bytes, side: int, region: Box | None = None) -> Image.Image:
    """Decode a training image, at a reduced scale if the crop is much smaller."""
    if region:
        return decode(data, region)
    return load(data, round(side * STORED_SIDE / CROP_SIDE)).image


def clipped(region: Box | None, size: tuple[int, int]) -> Box:
    left, top, right, bottom = region or (0, 0, *size)
    left, top, right, bottom = max(left, 0), max(top, 0), min(right, size[0]), min(bottom, size[1])
    sides = right - left, bottom - top
    if min(sides) <= 0 or max(sides) > MOST_ASPECT * min(sides):
        raise UnusableError("its box is empty or outside the photo")
    return left, top, right, bottom


def _turn(image: Image.Image) -> Image.Transpose | None:
    with suppress(Exception):  # A viewer shows a photo whose EXIF is broken.
        return UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _as_rgb(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep greys to white, and ignores alpha and ink profiles."""
    if image.mode[0] in "IF":
        levels = np.asarray(image, dtype=np.float32) * (255 if image.mode == "F" else 1 / 257)
        image = Image.fromarray(np.nan_to_num(levels).round().clip(0, 255).astype(np.uint8))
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
