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
        rows = []
        for line in self.path.read_bytes().splitlines() if self.path.exists() else []:
            try:
                rows.append(json.loads(line))
            except ValueError:  # A kill or a full disk can cut a line short.
                continue
        return rows

    def append(self, row: Mapping[str, float]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def amend(self, step: int, values: Mapping[str, float]) -> None:
        """Add values to the line of `step`, which is the newest step."""
        rows = self.rows()
        line = rows.pop() if rows and rows[-1]["step"] == step else {"step": step}
        self._replace([*rows, {**line, **values}])

    def rewind(self, step: int) -> None:
        """Drop the lines after `step`, whose steps are about to be taken again."""
        self._replace([row for row in self.rows() if row["step"] <= step])

    def sync(self) -> None:
        sync(self.path)

    def _replace(self, rows: list[Row]) -> None:
        write_text(self.path, "".join(json.dumps(row) + "\n" for row in rows))
