"""CUB-200-2011, with Reed et al.'s captions and the field's split by species."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from cafegan.data.images import Box
from cafegan.data.photo import Photo, read_file
from cafegan.data.sources.archives import unpack
from cafegan.data.text import read_lines, tidy
from cafegan.errors import UserError

T = TypeVar("T")

# CUB's own train_test_split.txt is for classifiers, and would leak test species into training.
TEST_SPECIES = frozenset(
    {1, 4, 6, 8, 9, 14, 23, 29, 31, 33, 34, 35, 36, 37, 38, 43, 49, 51, 53, 66, 72, 79, 83, 84, 86}
    | {91, 95, 96, 98, 101, 102, 103, 112, 114, 119, 121, 130, 135, 138, 147, 156, 163, 165, 166}
    | {180, 183, 185, 186, 187, 197}
)
PHOTO_ARCHIVES = ("CUB_200_2011.tgz", "CUB_200_2011.tar.gz", "CUB_200_2011.tar", "CUB_200_2011.zip")
CAPTION_FOLDERS = ("text", "text_c10", "birds/text", "cvpr2016_cub/text_c10", "")
CAPTION_ARCHIVES = ("text.zip", "birds/text.zip", "birds.zip", "cvpr2016_cub.tar.gz")


def list_cub(
    source: Path, captions: Path | None, scratch: Path, for_tuning: bool = False
) -> dict[str, list[Photo]]:
    """Archives are unpacked into `scratch`, which must outlast the photos."""
    root = _first_with("images.txt", source / "CUB_200_2011", source)
    if root is None and (archive := _first_file(source, *(source / n for n in PHOTO_ARCHIVES))):
        unpack(archive, scratch, (".txt", ".jpg"))
        root = _first_with("images.txt", scratch / "CUB_200_2011", scratch)
    if root is None:
        raise UserError(
            f"There is no CUB_200_2011/images.txt in {source}. "
            "Give CUB_200_2011.tgz, or the folder that holds it."
        )
    splits = split_names(root, for_tuning)
    captions = _caption_folder(
        [captions] if captions else [root, source, source.resolve().parent], scratch
    )
    boxes = _table(root / "bounding_boxes.txt", _box)
    return {
        split: [_photo(root, captions, name, _row(boxes, n, root)) for n, name in names.items()]
        for split, names in splits.items()
    }


def split_names(root: Path, for_tuning: bool = False) -> dict[str, dict[int, str]]:
    """Each split's photo names, by their numbers in CUB's tables."""
    splits: dict[str, dict[int, str]] = {"train": {}, "test": {}}
    for number, (species, name) in sorted(_table(root / "images.txt", _species_and_name).items()):
        if not for_tuning:
            splits["test" if species in TEST_SPECIES else "train"][number] = name
        elif species not in TEST_SPECIES:
            splits["test" if species % 4 == 0 else "train"][number] = name
    if not any(splits.values()):
        raise UserError(f"{root / 'images.txt'} lists no photos. Unpack CUB_200_2011.tgz again.")
    return splits


def bird_square(box: tuple[float, ...]) -> Box:
    """The field's crop: around the box's centre, with a radius of 0.75 of its longer side."""
    left, top, width, height = (int(value) for value in box)
    radius = int(0.75 * max(width, height))
    x, y = left + width // 2, top + height // 2
    return x - radius, y - radius, x + radius, y + radius


def _photo(root: Path, captions: Path, name: str, box: tuple[float, ...]) -> Photo:
    path, caption_file = root / "images" / name, (captions / name).with_suffix(".txt")
    lines = read_lines(caption_file) if caption_file.exists() else ()
    return Photo(
        name,
        partial(read_file, path),
        # Some captions hold replacement characters where spaces were.
        captions=tidy(line.replace("\ufffd", " ") for line in lines),
        label=path.parent.name,
        boxes=(box,),
        region=bird_square(box),
    )


def _caption_folder(places: list[Path], scratch: Path) -> Path:
    folders = [place / name for place in places for name in CAPTION_FOLDERS]
    if folder := _first_with("[0-9][0-9][0-9].*/*.txt", *folders):
        return folder
    archives = [place / name for place in places for name in CAPTION_ARCHIVES]
    if archive := _first_file(*archives, *(places if len(places) == 1 else ())):
        # AttnGAN's birds.zip holds a text.zip.
        unpack(archive, unpacked := scratch / "captions", (".txt", "text.zip"))
        return _caption_folder([unpacked], unpacked)
    raise UserError(
        "There is no text/ or text_c10/ folder of captions, or archive of one. They are a separate "
        "download (see docs/data.md): put it beside CUB_200_2011, or give --captions."
    )


def _first_file(*paths: Path) -> Path | None:
    return next((path for path in paths if path.is_file()), None)


def _first_with(pattern: str, *folders: Path) -> Path | None:
    return next((folder for folder in folders if any(folder.glob(pattern))), None)


def _table(path: Path, parse: Callable[[str], T]) -> dict[int, T]:
    rows: dict[int, T] = {}
    for line_number, line in enumerate(read_lines(path), start=1):
        if not line.strip():
            continue
        try:
            number, rest = line.strip().split(maxsplit=1)
            if int(number) in rows:
                raise ValueError
            rows[int(number)] = parse(rest)
        except ValueError:
            raise UserError(
                f"{path}, line {line_number}: {line.strip()[:60]!r} is not a row of CUB's table, "
                "or repeats one. Restore the file from CUB_200_2011.tgz."
            ) from None
    return rows


def _row(boxes: dict[int, T], number: int, root: Path) -> T:
    if number not in boxes:
        raise UserError(
            f"{root / 'bounding_boxes.txt'} has no row for photo {number}. "
            "Restore the file from CUB_200_2011.tgz."
        )
    return boxes[number]


def _species_and_name(text: str) -> tuple[int, str]:
    folder, filename = text.replace("\\", "/").split("/")
    return int(folder.partition(".")[0]), f"{folder}/{filename}"


def _box(text: str) -> tuple[float, ...]:
    box = tuple(float(value) for value in text.split())
    if len(box) != 4 or not all(map(math.isfinite, box)):
        raise ValueError
    return box
