"""Taking from a photo's file all that is not its picture: places, dates, names and thumbnails."""

import hashlib
import io
import re
import struct
from collections.abc import Iterator
from contextlib import suppress

from PIL import ExifTags, Image

from cafegan.data.images import decode, orientation
from cafegan.data.limits import UnusableError, check_bytes

JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
APP0, APP1, APP2, APP14, START_OF_SCAN, END_OF_IMAGE = 0xE0, 0xE1, 0xE2, 0xEE, 0xDA, 0xD9
PNG_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
WEBP_CHUNKS = (b"VP8X", b"ALPH", b"VP8 ", b"VP8L")
WEBP_ALPHA_FLAG = 0x10


def without_metadata(data: bytes) -> bytes:
    """A file that decodes to the very same pixels. Encoding a JPEG again would move FID."""
    with suppress(UnusableError, struct.error, IndexError):
        bare = _bare(data)
        if bare and (bare == data or _pixels(bare) == _pixels(data)):
            return bare
    image = decode(data)
    image.info.clear()
    image.save(lossless := io.BytesIO(), "PNG")
    check_bytes(lossless.tell())
    return lossless.getvalue()


def _pixels(data: bytes) -> tuple[tuple[int, int], bytes]:
    image = decode(data)
    return image.size, hashlib.sha256(image.tobytes()).digest()


def _bare(data: bytes) -> bytes | None:
    """The parts that are known to be the picture, in the formats that are simple to take apart."""
    if data.startswith(b"\xff\xd8"):
        return b"".join(_jpeg_parts(data))
    if data.startswith(b"\x89PNG"):
        return b"".join(_png_parts(data))
    if data.startswith(b"RIFF"):
        body = b"WEBP" + b"".join(_webp_parts(data))
        return b"RIFF" + struct.pack("<I", len(body)) + body
    return None


def _jpeg_parts(data: bytes) -> Iterator[bytes]:
    """Up to the first picture's end. Phones put previews, depth maps and films after it."""
    image = Image.open(io.BytesIO(data))
    yield data[:2]
    if (turn := orientation(image)) != 1:
        (exif := Image.Exif())[ExifTags.Base.Orientation] = turn
        yield _segment(APP1, exif.tobytes())
    end, scanning = 2, False
    while marker := JPEG_MARKER.search(data, end):
        if scanning:
            yield data[end : marker.start()]
        if (kind := marker[0][1]) == END_OF_IMAGE:
            yield marker[0]
            return
        end = marker.end() + struct.unpack_from(">H", data, marker.end())[0]
        body, scanning = data[marker.end() + 2 : end], kind == START_OF_SCAN
        # These three say what the numbers mean. `decode` uses a colour profile only for inks.
        if kind == APP0 and body.startswith(b"JFIF\0"):
            yield _segment(kind, body[:12] + bytes(2))  # A thumbnail of 0 by 0.
        elif kind == APP14 and body.startswith(b"Adobe"):
            yield _segment(kind, body[:12])
        elif kind < APP0 or (kind == APP2 and body.startswith(b"ICC_") and image.mode == "CMYK"):
            yield _segment(kind, body)


def _segment(kind: int, body: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, kind, len(body) + 2) + body


def _png_parts(data: bytes) -> Iterator[bytes]:
    yield data[: (start := 8)]
    kind = b""
    while kind != b"IEND":
        size, kind = struct.unpack_from(">I4s", data, start)
        if kind in PNG_CHUNKS:
            yield data[start : start + size + 12]
        start += size + 12


def _webp_parts(data: bytes) -> Iterator[bytes]:
    start = 12
    while start < 8 + struct.unpack_from("<I", data, 4)[0]:
        kind, size = struct.unpack_from("<4sI", data, start)
        chunk = bytearray(data[start : start + 8 + size + size % 2])
        start += len(chunk)
        if kind == b"VP8X":  # Its other flags announce what is left out.
            chunk[8] &= WEBP_ALPHA_FLAG
        if kind in WEBP_CHUNKS:
            yield bytes(chunk)
