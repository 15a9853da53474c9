"""COCO 2014 and 2017, from the unpacked folders or the downloaded zips."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from cafegan.console import say
from cafegan.data.limits import UnusableError
from cafegan.data.photo import MISSING, Photo, read_file
from cafegan.data.sources.archives import open_zip, read_member
from cafegan.data.text import tidy
from cafegan.errors import UserError

YEARS = (2014, 2017)
PARTS = {"train": "train", "test": "val"}
# Where folders such as `val2017` and `annotations` lie within a source.
NESTINGS = (
    "",
    "images",
    "coco",
    "coco/images",
    "annotations_trainval2014",
    "annotations_trainval2017",
)

Reader = Callable[[], bytes]


def list_coco(sources: Sequence[Path], year: int | None) -> tuple[int, dict[str, list[Photo]]]:
    files = _Files(sources)
    years = [y for y in YEARS if any(files.captions(f"{part}{y}") for part in PARTS.values())]
    if year is None and len(years) > 1:
        raise UserError("Both COCO 2014 and 2017 are there. Give --year; the papers use 2014.")
    if not years or year not in (None, *years):
        raise UserError(
            f"There is no annotations/captions_val{year or 'YEAR'}.json in {sources[0]}. Add "
            "annotations_trainvalYEAR.zip, or give the folder that holds it."
        )
    year, splits = year or years[0], {}
    for split, part in PARTS.items():
        name = f"{part}{year}"
        if files.captions(name) and files.folder(name):
            splits[split] = _photos(files, name, with_boxes=split == "test")
        else:
            say(f"The photos or the captions of {name} are absent, so there is no {split} split.")
    if not splits:
        raise UserError(f"{sources[0]} has no train{year} or val{year} photos. Add their zips.")
    return year, splits


class _Files:
    """By their folder's name and their own, wherever that folder lies."""

    def __init__(self, sources: Sequence[Path]) -> None:
        for source in sources:
            if not source.exists():
                raise UserError(f"{source} does not exist. Give COCO's folder, or its zips.")
        self._roots = [source / nest for source in sources if source.is_dir() for nest in NESTINGS]
        self._zips = [source for source in sources if source.is_file()]
        self._zips += [path for root in self._roots for path in sorted(root.glob("*201[47].zip"))]
        self._folders: dict[str, dict[str, Reader]] = {}

    def folder(self, name: str) -> dict[str, Reader]:
        if name not in self._folders:
            # Windows unpacks `val2017.zip` into `val2017/val2017`.
            folders = [root / place for root in self._roots for place in (name, f"{name}/{name}")]
            paths = [path for folder in folders for path in folder.glob("*.*")]
            unpacked: dict[str, Reader] = {path.name: partial(read_file, path) for path in paths}
            self._folders[name] = dict(self._zipped(name)) | unpacked
        return self._folders[name]

    def captions(self, part: str) -> Reader | None:
        return self.folder("annotations").get(f"captions_{part}.json")

    @cached_property
    def _archives(self) -> list[ZipFile]:
        return list(map(open_zip, self._zips))

    def _zipped(self, folder: str) -> Iterator[tuple[str, Reader]]:
        for archive in self._archives:
            for member in archive.infolist():
                *parents, name = member.filename.split("/")
                if name and parents[-1:] == [folder] and parents[0] != "__MACOSX":
                    yield name, partial(read_member, archive, member)


def _photos(files: _Files, part: str, with_boxes: bool) -> list[Photo]:
    captions: dict[str, list[str]] = defaultdict(list)
    boxes: dict[str, list[tuple[float, ...]]] = defaultdict(list)
    with _annotations(files, f"captions_{part}.json") as content:
        names = {str(image["id"]): str(image["file_name"]) for image in content["images"]}
        for entry in content["annotations"]:
            captions[str(entry["image_id"])] += tidy([entry["caption"] or ""])
    if with_boxes and f"instances_{part}.json" in files.folder("annotations"):
        with _annotations(files, f"instances_{part}.json") as content:
            for entry in content["annotations"]:
                boxes[str(entry["image_id"])].append(tuple(map(float, entry["bbox"])))
    names |= {number: f"image {number}" for number in captions if number not in names}
    folder = files.folder(part)
    return [
        Photo(
            f"{part}/{name}",
            folder.get(name, bytes),
            tuple(captions[number]),
            boxes=tuple(boxes[number]),
            fault=None if name in folder else MISSING,
        )
        for name, number in sorted((name, number) for number, name in names.items())
    ]


@contextmanager
def _annotations(files: _Files, name: str) -> Iterator[Any]:
    try:
        # Outlines are most of the file, and are dropped as they are parsed.
        yield json.loads(files.folder("annotations")[name](), object_hook=_without_outlines)
    except (ValueError, KeyError, TypeError, RecursionError, UnusableError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"Cannot read {name} as COCO's ({problem}). Download it again.") from None


def _without_outlines(entry: dict[str, Any]) -> dict[str, Any]:
    entry.pop("segmentation", None)
    return entry
