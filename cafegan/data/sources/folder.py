"""A folder of pictures, with captions in side-car files or in metadata tables."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from cafegan.data.images import SUFFIXES
from cafegan.data.photo import MISSING, Photo, read_file
from cafegan.data.sources.rows import Columns, read_rows
from cafegan.data.sources.table import with_row
from cafegan.data.splits import WORDS
from cafegan.data.text import read_lines, tidy
from cafegan.errors import UserError

TABLES = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet")
SIDE_CARS = ("txt", "caption")
NOT_CAPTIONS = ("readme", "license", "licence", "credits", "notes")
OUR_OVERVIEWS = re.compile(r"(grid|interpolation)(-\d+)?\.(png|gif)")  # `sample` writes these.
NO_PICTURE = "a caption file with no readable picture"


def list_pictures(folder: Path) -> list[Photo]:
    """Every picture under a folder, by name. One without captions has empty `captions`."""
    found = [p for p in list_folder(folder, Columns()) if p.fault not in (MISSING, NO_PICTURE)]
    return [photo for photo in found if photo.captions or not OUR_OVERVIEWS.fullmatch(photo.name)]


def list_folder(folder: Path, columns: Columns) -> list[Photo]:
    """Also what the tables name and the folder lacks. Folders such as `test/` give splits."""
    if not folder.is_dir():
        raise UserError(f"The folder {folder} does not exist, or is a file. Check the path.")
    files = dict(_walk(folder, "", frozenset()))
    side_cars: dict[str, list[str]] = defaultdict(list)
    pictures = {}
    for name, path in sorted(files.items()):
        stem, _, suffix = name.rpartition(".")
        if suffix.lower() in SIDE_CARS:
            side_cars[stem].append(name)
        elif suffix.lower() in SUFFIXES:
            pictures[name] = Photo(name, partial(read_file, path), ())
    shared = posixpath.commonpath([posixpath.dirname(name) for name in pictures] or [""])
    pictures = {n: replace(photo, split=_split_of(n, shared)) for n, photo in pictures.items()}
    used = set()
    for name, photo in pictures.items():
        stem = name if name in side_cars else name.rpartition(".")[0]
        if stem in side_cars:
            used.add(stem)
            pictures[name] = _captioned(photo, [files[file] for file in side_cars[stem]])
    for stem in side_cars.keys() - used if used else ():
        if posixpath.basename(stem).lower() not in NOT_CAPTIONS:
            pictures[side_cars[stem][0]] = Photo(side_cars[stem][0], bytes, (), fault=NO_PICTURE)

    for table in sorted(name for name in files if posixpath.basename(name).lower() in TABLES):
        for row in read_rows(Path(files[table]), columns):
            if isinstance(row.image, bytes):
                raise UserError(f"{files[table]} holds pictures. Use `cafegan prepare table`.")
            name = _name_in(folder, posixpath.dirname(table), row.image) if row.image else row.where
            photo = pictures.get(name) or Photo(
                name,
                partial(read_file, folder / name),
                (),
                fault=None if name in files else MISSING,
            )
            pictures[name] = with_row(photo, row, None)
    if not pictures:
        raise UserError(f"{folder} holds no pictures. Check the path.")
    return [pictures[name] for name in sorted(pictures)]


def _captioned(photo: Photo, side_cars: list[str]) -> Photo:
    try:
        lines = tidy(line for file in side_cars for line in read_lines(Path(file)))
    except UserError:
        return replace(photo, fault="its caption file is not readable as UTF-8")
    return replace(photo, captions=lines)


def _split_of(name: str, shared: str) -> str | None:
    """By its top folder, or by the first below one that all pictures share, such as `images`."""
    for path in (name, name.removeprefix(f"{shared}/")):
        top, slash, _ = path.lower().partition("/")
        if slash and top in WORDS:
            return top
    return None


def _name_in(folder: Path, table_folder: str, written: str) -> str:
    name = posixpath.normpath(posixpath.join(table_folder, written.replace("\\", "/")))
    if name.startswith("/"):
        name = name.removeprefix(f"{folder.resolve()}/").removeprefix(f"{folder.absolute()}/")
    return unicodedata.normalize("NFC", name)


def _walk(folder: Path, prefix: str, parents: frozenset[Path]) -> Iterator[tuple[str, str]]:
    """Each file's name within the folder, with its accents in one form, and its path."""
    if (real := folder.resolve()) in parents:
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            name = prefix + unicodedata.normalize("NFC", entry.name)
            if entry.name.startswith(".") or entry.name == "__MACOSX":
                continue
            if entry.is_dir():
                yield from _walk(Path(entry.path), f"{name}/", parents | {real})
            else:
                yield name, entry.path
