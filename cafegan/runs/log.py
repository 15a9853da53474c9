"""metrics.jsonl: one object a line, and each step at most once."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cafegan.storage import sync, write_text

Row = dict[str, Any]


@dataclass(frozen=True)
class MetricsLog:
    path: Path

    def rows(self) -> list[Row]:
        return [row for line in self._lines() if (row := _parse(line))]

    def append(self, row: Mapping[str, float]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def amend(self, step: int, values: Mapping[str, float]) -> None:
        """Add values to the line of `step`, which is the newest step."""
        lines = self._lines()
        row = _parse(lines[-1]) if lines else None
        if row and row["step"] == step:
            lines.pop()
        else:
            row = {"step": step}
        self._replace([*lines, json.dumps({**row, **values})])

    def rewind(self, step: int) -> None:
        """Drop the lines after `step`, whose steps are about to be taken again."""
        lines = self._lines()
        while lines and not ((row := _parse(lines[-1])) and row["step"] <= step):
            lines.pop()
        self._replace(lines)

    def sync(self) -> None:
        sync(self.path)

    def _lines(self) -> list[str]:
        return self.path.read_text("utf-8", "replace").splitlines() if self.path.exists() else []

    def _replace(self, lines: list[str]) -> None:
        write_text(self.path, "".join(line + "\n" for line in lines))


def _parse(line: str) -> Row | None:
    try:
        return dict(json.loads(line))
    except ValueError:  # A kill or a full disk can cut a line short.
        return None
