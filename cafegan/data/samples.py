"""Finding the captioned pictures in a WebDataset tar, ours or another tool's."""

import hashlib
import json
import posixpath
import tarfile
import zlib
from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple, cast

from pydantic import BaseModel, Field, ValidationError

from cafegan.config.data import without_query
from cafegan.data.images import SUFFIXES
from cafegan.data.leaks import photo_id
from cafegan.data.limits import MOST_BYTES, MOST_TEXT_BYTES, UnusableError, check_bytes
from cafegan.data.streams import CHUNK, damaged
from cafegan.data.text import check_captions, tidy
from cafegan.errors import UserError

# Every other member is passed over unread. Some hold pickles.
TEXT_SUFFIXES = ("txt", "text", "caption", "json", "cls")
# What may stand between a key and a suffix, as in `a.image.png`.
PICTURE_ROLES, TEXT_ROLES = ("", "image", "img", "rgb"), ("", "caption", "text", "prompt")


class Picture(NamedTuple):
    offset: int
    size: int
    crc: int
    photo: int


class Sample(NamedTuple):
    picture: Picture
    record: dict[str, Any]
    """`name`, `captions` and `class`; from our shards also `boxes` and `region`."""
    aspect: float
    """Width over height before img2dataset made it square, or 0."""


@dataclass(frozen=True)
class Contents:
    samples: list[Sample]
    skipped: Counter[str]
    sha256: str
    bytes: int


class _OurRecord(BaseModel):
    photo_sha256: str = Field(pattern="^[0-9a-f]{64}$")
    name: str
    captions: list[str] = Field(min_length=1)
    label: str | None = Field(alias="class")
    boxes: list[list[float]] = []
    region: tuple[int, int, int, int] | None = None


Members = dict[str, Picture | bytes]


def read_contents(stream: BinaryIO, location: str) -> Contents:
    measured = _Measured(stream)
    samples: list[Sample] = []
    skipped: Counter[str] = Counter()
    for key, members in _grouped(_members(measured, location)):
        try:
            samples.append(_sample(key, members))
        except UnusableError as cause:
            skipped[str(cause)] += 1
    return Contents(samples, skipped, measured.hash.hexdigest(), measured.length)


class _Measured:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self.hash = stream, hashlib.sha256()
        self.length = self.length_without_padding = 0

    def read(self, size: int) -> bytes:
        chunk = self._stream.read(size)
        self.hash.update(chunk)
        if filled := len(chunk.rstrip(b"\0")):
            self.length_without_padding = self.length + filled
        self.length += len(chunk)
        return chunk


def _members(stream: _Measured, location: str) -> Members:
    members: Members = {}
    shown, began = without_query(location), False
    try:
        with tarfile.open(fileobj=cast(BinaryIO, stream), mode="r|", bufsize=2**16) as tar:
            began = True
            for member in tar:
                name = member.name
                suffix = name.rpartition(".")[2].lower()
                limit = MOST_TEXT_BYTES if suffix in TEXT_SUFFIXES else MOST_BYTES
                check_bytes(member.size, limit)
                wanted = "." in name and (suffix in SUFFIXES or suffix in TEXT_SUFFIXES)
                hidden = posixpath.basename(name).startswith(".")
                if wanted and not hidden and member.islnk() and member.linkname in members:
                    members[name] = members[member.linkname]
                if not wanted or hidden or not member.isfile() or member.issparse():
                    continue
                if name in members:
                    raise UserError(f"{shown} holds {name!r} twice. Give each sample its own key.")
                data = cast(BinaryIO, tar.extractfile(member)).read()
                members[name] = _picture(member, data) if suffix in SUFFIXES else data
    except UnusableError as cause:
        raise UserError(f"{name!r} in {shown} is {cause}. Take it out of the shard.") from None
    except tarfile.TarError:
        if began or stream.length < tarfile.BLOCKSIZE:
            raise damaged(location) from None
        raise UserError(
            f"{shown} is not a tar archive. Give WebDataset shards, or use `cafegan prepare`."
        ) from None
    while stream.read(CHUNK):
        pass
    # tarfile takes a missing or unreadable header for the end. A whole tar ends in zeros.
    if stream.length < tar.offset + tarfile.BLOCKSIZE or stream.length_without_padding > tar.offset:
        raise damaged(location)
    return members


def _picture(member: tarfile.TarInfo, data: bytes) -> Picture:
    photo = photo_id(hashlib.sha256(data).hexdigest())
    return Picture(member.offset_data, member.size, zlib.crc32(data), photo)


def _grouped(members: Members) -> Iterator[tuple[str, Members]]:
    """A key ends at its first dot, unless that would merge `a.1.jpg` with `a.2.jpg`."""
    groups: dict[str, dict[str, Members]] = defaultdict(lambda: defaultdict(dict))
    for name, member in members.items():
        folder, slash, base = name.rpartition("/")
        first, *between, suffix = base.split(".")
        groups[folder + slash + first][".".join(between)][suffix.lower()] = member
    for key, parts in groups.items():
        pictured = [middle for middle, own in parts.items() if own.keys() & SUFFIXES]
        main = next((middle for middle in PICTURE_ROLES if middle in pictured), None)
        if main is None and len(pictured) == 1 and not parts[pictured[0]].keys() - SUFFIXES:
            main = pictured[0]
        if main is not None:
            texts = [parts.pop(middle, {}) for middle in TEXT_ROLES if middle != main]
            yield key, dict(ChainMap(parts.pop(main), *texts))
        for middle, own in parts.items():
            # Beside a main picture, halves such as `a.mask.png` and `a.url.txt` are its extras.
            if main is None or (middle in pictured and own.keys() - SUFFIXES):
                yield f"{key}.{middle}".rstrip("."), own


def _sample(key: str, members: Members) -> Sample:
    pictures = {suffix: part for suffix, part in members.items() if isinstance(part, Picture)}
    if not pictures:
        raise UnusableError("no picture")
    picture = pictures.get("jpg") or pictures[min(pictures)]
    try:
        texts = {s: m.decode("utf-8-sig") for s, m in members.items() if isinstance(m, bytes)}
    except UnicodeDecodeError:
        raise UnusableError("text that is not UTF-8") from None
    about = {}
    with suppress(ValueError, TypeError, RecursionError):
        about = dict(json.loads(texts.get("json", "{}")))
    if "photo_sha256" in about:
        with suppress(ValidationError):
            photo = photo_id(_OurRecord.model_validate(about, strict=False).photo_sha256)
            return Sample(picture._replace(photo=photo), about, 0)
    captions = _captions(texts, about)
    if not captions and "json" in texts and not about:
        raise UnusableError("empty or broken JSON")
    check_captions(captions)
    record = {"name": key, "captions": captions, "class": texts.get("cls", "").strip() or None}
    sides = about.get("original_width"), about.get("original_height")
    known = all(isinstance(side, int) and 0 < side < 2**31 for side in sides)
    return Sample(picture, record, cast(int, sides[0]) / cast(int, sides[1]) if known else 0)


def _captions(texts: dict[str, str], about: dict[str, Any]) -> tuple[str, ...]:
    listed: Any = next(
        (about[name] for name in ("captions", "caption", "text") if about.get(name)), []
    )
    in_json = tidy(
        t for t in (listed if isinstance(listed, list) else [listed]) if isinstance(t, str)
    )
    text = next((texts[suffix] for suffix in TEXT_SUFFIXES[:3] if suffix in texts), "")
    # The JSON tells one caption with line breaks from several, and may hold more than the first.
    return in_json if set(tidy([text])) <= set(in_json) else tidy(text.splitlines())
