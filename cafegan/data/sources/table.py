"""Tables with a row for each caption, which name their pictures or hold them."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from cafegan.data.limits import check_bytes
from cafegan.data.photo import Photo, read_file
from cafegan.data.sources.rows import Columns, Row, read_rows
from cafegan.data.splits import WORDS, splits_of_files
from cafegan.errors import UserError
from cafegan.storage import read_span


def list_tables(
    tables: Sequence[Path], columns: Columns, images: Path | None, scratch: Path
) -> list[Photo]:
    """Pictures that a table holds wait in `scratch`, since all of them may not fit in memory."""
    photos: dict[object, Photo] = {}
    with (scratch / "pictures").open("wb") as spool:
        for table, split in zip(tables, splits_of_files(list(map(str, tables))), strict=True):
            for number, row in enumerate(read_rows(table, columns), start=1):
                name = f"{table.name}, row {number}"
                key: object = table, number
                if isinstance(row.image, bytes):
                    read = partial(_spooled, spool.name, spool.tell(), spool.write(row.image))
                elif re.match(r"\w+://", row.image):
                    raise UserError(
                        f"{row.where}: the picture is a URL. Download them with img2dataset, and "
                        "give its shards as --data."
                    )
                else:
                    name = posixpath.normpath(row.image.replace("\\", "/")) if row.image else name
                    key = path = _existing((images or table.parent) / name)
                    read = partial(read_file, path)
                photos[key] = with_row(photos.get(key) or Photo(name, read, ()), row, split)
    return list(photos.values())


def with_row(photo: Photo, row: Row, usual_split: str | None) -> Photo:
    """Several rows may describe one picture."""
    split = (row.split or "").strip().lower() or usual_split
    if photo.split and split and WORDS.get(split, split) != WORDS.get(photo.split, photo.split):
        raise UserError(
            f"{row.where}: {photo.name} is in both {photo.split} and {split}. Keep each picture "
            "in one split."
        )
    added = tuple(caption for caption in row.captions if caption not in photo.captions)
    return replace(photo, captions=photo.captions + added, split=split or photo.split)


def _existing(path: Path) -> str:
    """macOS and other systems spell a name's accents in different forms."""
    if str(path).isascii():
        return str(path)
    forms = [str(path), *(unicodedata.normalize(form, str(path)) for form in ("NFC", "NFD"))]
    return next((form for form in forms if os.path.exists(form)), forms[0])  # noqa: PTH110


def _spooled(file: str, offset: int, size: int) -> bytes:
    check_bytes(size)
    return read_span(file, offset, size)
