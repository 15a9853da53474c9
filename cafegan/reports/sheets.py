"""A table as plain text, Markdown, LaTeX and CSV. In each of them, text stays text."""

import csv
import io
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from cafegan.errors import UserError
from cafegan.reports.names import plain
from cafegan.scratch import write_output

SIGNATURE = "Written by cafegan"
LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a row, the `\\` before would take these as its own.
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "↓": r"$\downarrow$",
    "↑": r"$\uparrow$",
}

Record = Mapping[str, str | float | None]


@dataclass(frozen=True)
class Cell:
    text: str
    best: bool = False


@dataclass(frozen=True)
class Sheet:
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str] = ()
    records: Sequence[Record] = ()
    """The same facts for a program, with every digit."""

    def show(self) -> None:
        lines = self._lines(plain, "{}")
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        text, encoding = "\n".join([*table, "", *map(plain, self.notes)]), sys.stdout.encoding
        # Not every terminal's encoding has the arrows.
        print(text.encode(encoding, "replace").decode(encoding), flush=True)

    def markdown(self) -> str:
        head, *body = (f"| {' | '.join(line)} |" for line in self._lines(_markdown, "**{}**"))
        notes = [f"- {_markdown(note)}" for note in self.notes]
        rule = "|---" * len(self.header) + "|"
        return "\n".join([f"<!-- {SIGNATURE} -->", "", head, rule, *body, "", *notes, ""])

    def latex(self) -> str:
        head, *body = (" & ".join(line) + r" \\" for line in self._lines(_latex, r"\textbf{{{}}}"))
        opening = r"\begin{tabular}{l" + "c" * (len(self.header) - 1) + "}"
        table = [opening, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
        notes = [rf"\par{{\footnotesize {_latex(note)}\par}}" for note in self.notes]
        return "\n".join([rf"% {SIGNATURE}. It needs \usepackage{{booktabs}}.", *table, *notes, ""])

    def csv(self) -> str:
        buffer = io.StringIO()
        writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerow(self.records[0])
        writer.writerows(map(_inert, record.values()) for record in self.records)
        return buffer.getvalue()

    def formats(self) -> dict[str, Callable[[], str]]:
        return {".md": self.markdown, ".csv": self.csv, ".tex": self.latex}

    def _lines(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        rows = [list(map(Cell, self.header)), *self.rows]
        return [[(bold if c.best else "{}").format(escape(c.text)) for c in row] for row in rows]


def write_files(paths: Sequence[Path], formats: Mapping[str, Callable[[], str]]) -> None:
    """Write each in the format of its suffix. Only what cafegan wrote is ever replaced."""
    texts = {}
    for path in paths:
        if path.suffix.lower() not in formats:
            raise UserError(f"--out {path} has no known format. End it in {', '.join(formats)}.")
        texts[path] = formats[path.suffix.lower()]()
        if path.exists() and not _is_ours(path, texts[path]):
            raise UserError(f"{path} is not from this command. Choose another --out, or delete it.")
    for path, text in texts.items():
        write_output(path, text)


def _is_ours(path: Path, text: str) -> bool:
    """Each format's first line is fixed: a signature, or the CSV's header."""
    first_line = text.partition("\n")[0].encode()
    with path.open("rb") as file:
        return file.read(len(first_line)) in (first_line, b"")


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", plain(text))


def _latex(text: str) -> str:
    return re.sub(r"-(?=-)", "-{}", plain(text).translate(str.maketrans(LATEX)))


def _inert(value: str | float | None) -> str | float | None:
    """A spreadsheet runs a cell that starts like a formula, even in quotes."""
    if not isinstance(value, str):
        return value
    text = plain(value)
    return "'" + text if text.startswith(("=", "+", "-", "@")) else text
