"""The rows of a caption table: CSV, TSV, JSON Lines or Parquet. Every value stays text."""

import ast
import csv
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from cafegan.data.images import SUFFIXES
from cafegan.data.limits import MOST_TEXT_BYTES
from cafegan.data.text import read_lines, tidy
from cafegan.errors import UserError

DELIMITERS = ",\t;|"
LINES_ABOVE_HEADER = 50
USUAL_NAMES = {
    "image": {"filename", "filepath", "file", "path", "image", "imagepath", "imagename", "img"},
    "caption": {"text", "caption", "captions", "prompt"},
    "split": {"split"},
}
LESSER_CAPTION_NAMES = {"title", "description"}

# A caption past our own limit costs its row, where one past this would stop the table.
csv.field_size_limit(MOST_TEXT_BYTES)


@dataclass(frozen=True)
class Columns:
    """The names that the user gave. The usual names stand in for the others."""

    image: str | None = None
    caption: str | None = None
    split: str | None = None


class Row(NamedTuple):
    image: str | bytes
    """A path, or the picture itself."""
    captions: tuple[str, ...]
    split: str | None
    where: str


Cells = Iterator[tuple[str, dict[str, Any]]]  # Where each row is, and its values by their role.


def read_rows(path: Path, columns: Columns) -> Iterator[Row]:
    readers = {".csv": _delimited, ".tsv": _delimited, ".txt": _delimited, ".parquet": _parquet}
    readers |= {".jsonl": _json_lines, ".ndjson": _json_lines}
    if not path.is_file():
        raise UserError(f"The table {path} does not exist, or is a folder. Check the path.")
    if path.suffix.lower() not in readers:
        raise UserError(f"Cannot read {path}. Save it as .csv, .tsv, .jsonl or .parquet.")
    for where, cells in readers[path.suffix.lower()](path, columns):
        image, caption, split = map(cells.get, USUAL_NAMES)
        if isinstance(image, dict):  # As Hugging Face's datasets store a picture.
            image = image.get("bytes") or image.get("path")
        texts = [t for t in (caption if isinstance(caption, list) else [caption]) if t is not None]
        if not all(isinstance(text, str) for text in texts):
            raise UserError(f"{where}: the caption is not text. Check --caption-column.")
        if not isinstance(image, str | bytes | None):
            raise UserError(f"{where}: the picture is not a path. Check --image-column.")
        image, captions = image.strip() if isinstance(image, str) else image, tidy(texts)
        if image or captions:
            yield Row(image or "", captions, str(split or "") if "split" in cells else None, where)


def _plain(name: str) -> str:
    return re.sub(r"[\s_\ufeff-]", "", name).casefold()


def _candidates(header: Sequence[str], columns: Columns) -> dict[str, list[int]]:
    def among(names: Iterable[str]) -> list[int]:
        return [n for n, name in enumerate(header) if _plain(name) in names]

    found = {
        role: among({_plain(given)} if (given := getattr(columns, role)) else usual)
        for role, usual in USUAL_NAMES.items()
    }
    if not found["caption"] and not columns.caption:
        found["caption"] = among(LESSER_CAPTION_NAMES)
    return found


def _positions(header: tuple[str, ...], columns: Columns, path: Path) -> dict[str, int]:
    found = _candidates(header, columns)
    for role, positions in found.items():
        if len(positions) > 1:
            names = " and ".join(repr(header[n]) for n in positions)
            raise UserError(
                f"{path} has several {role} columns: {names}. "
                f"Choose one with --{role}-column, or rename the others."
            )
        if not positions and (role != "split" or columns.split):
            raise UserError(
                f"{path} has no {getattr(columns, role) or role} column among "
                f"{repr(list(header))[:200]}. Give it a header row, or set --{role}-column."
            )
    return {role: positions[0] for role, positions in found.items() if positions}


def _header(path: Path, columns: Columns) -> tuple[int, str, list[str]]:
    """The line and the delimiter that best give the wanted columns. Titles may lie above."""
    trials = [
        (number, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        for number, line in enumerate(islice(read_lines(path), LINES_ABOVE_HEADER), start=1)
        for delimiter in DELIMITERS
        if line.strip()
    ]
    if not trials:
        raise UserError(f"{path} is empty. Give it a header, and a row for each picture.")

    def fit(trial: tuple[int, str, list[str]]) -> tuple[int, int, int]:
        found = _candidates(trial[2], columns)
        return bool(found["image"]) + bool(found["caption"]), -trial[0], len(trial[2])

    return max(trials, key=fit)


def _delimited(path: Path, columns: Columns) -> Cells:
    line = 0
    try:
        line, delimiter, header = _header(path, columns)
        positions = _positions(tuple(header), columns, path)
        width = max(n for n, name in enumerate(header, start=1) if name.strip())
        widths: set[int] = set()
        above, quoted = line, delimiter != "\t" or _quotes_are_syntax(path)
        rows = csv.reader(
            islice(read_lines(path), above, None),
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,
        )
        for row in rows:
            if any(cell.strip() for cell in row[width:]):
                raise csv.Error(f"it has {len(row)} cells, and the header has {width}")
            if any(_holds_rows(cell, delimiter, positions["image"]) for cell in row):
                raise csv.Error("a quote opens here and runs on over other rows")
            if row != header:
                cells = {role: row[n] if n < len(row) else None for role, n in positions.items()}
                # A row that leaves out its last cells may have filled them from its caption.
                if cells["caption"] and len(widths := widths | {min(len(row), width)}) > 1:
                    raise csv.Error("it has more or fewer cells than the rows above")
                yield f"{path}, line {line + 1}", cells | {"caption": _listed(cells["caption"])}
            line = above + rows.line_num
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line + 1}: {error}. Put each caption that holds a delimiter or a quote "
            'in "quotes", and double the quotes inside it.'
        ) from None


def _holds_rows(cell: str, delimiter: str, image_column: int) -> bool:
    first, *later = (line.split(delimiter) for line in cell.split("\n"))
    names = [cells[image_column] for cells in later if len(cells) > max(1, image_column)]
    names += first[1:][-1:] if later and image_column else []
    return any(name.strip().rpartition(".")[2].lower() in SUFFIXES for name in names)


def _listed(cell: str | None) -> list[str] | str | None:
    """pandas saves a list of captions as Python prints it."""
    if cell and re.fullmatch(r"\[['\"].*['\"]\]", cell.strip(), re.DOTALL):
        with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
            # NumPy prints no commas, and Python would join such strings into one.
            tokens = re.findall(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", cell)
            if ast.literal_eval(cell.strip()):
                return [ast.literal_eval(token) for token in tokens]
    return cell


def _quotes_are_syntax(path: Path) -> bool:
    """Spreadsheets and pandas quote the cells of a TSV, and most scripts do not."""
    try:
        for _ in csv.reader(read_lines(path), delimiter="\t", strict=True):
            pass
    except csv.Error:
        return False
    return True


def _json_lines(path: Path, columns: Columns) -> Cells:
    keys = {_plain(key): key for _, row in _objects(path) for key in row}  # Any row may lack some.
    header = tuple(keys.values())
    names = {role: _plain(header[n]) for role, n in _positions(header, columns, path).items()}
    for where, row in _objects(path):
        values = {_plain(name): value for name, value in row.items()}
        yield where, {role: values.get(name) for role, name in names.items()}


def _objects(path: Path) -> Cells:
    for number, line in enumerate(read_lines(path), start=1):
        if not (text := line.strip().lstrip("\ufeff")):
            continue
        where = f"{path}, line {number}"
        try:
            row = json.loads(text, parse_int=str, parse_float=str, parse_constant=lambda _: None)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise UserError(
                f"{where} is not a JSON object. Write one on each line, with no array around them."
            )
        yield where, row


def _parquet(path: Path, columns: Columns) -> Cells:
    try:
        from pyarrow import ArrowException, parquet  # type: ignore[import-untyped]
    except ImportError:
        raise UserError("Reading Parquet needs pyarrow. Run: pip install pyarrow") from None
    try:
        with parquet.ParquetFile(path) as table:
            header = tuple(table.schema_arrow.names)
            names = {role: header[n] for role, n in _positions(header, columns, path).items()}
            batches = table.iter_batches(batch_size=256, columns=list(set(names.values())))
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, start=1):
                yield f"{path}, row {number}", {role: row[name] for role, name in names.items()}
    except (ArrowException, OSError):
        raise UserError(f"{path} is not Parquet, or is cut short. Copy it again.") from None
