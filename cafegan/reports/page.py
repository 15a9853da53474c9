"""The report: one page that needs no other file."""

import time
from collections.abc import Sequence
from pathlib import Path

from cafegan.config.settings import flag
from cafegan.reports import protocols
from cafegan.reports.charts import charts_of
from cafegan.reports.entries import Entry
from cafegan.reports.frames import WIDEST, Frame, frames_of
from cafegan.reports.markup import render
from cafegan.reports.names import plain, short_names
from cafegan.reports.rows import Row, differing, experiments, group, spelt
from cafegan.reports.sheets import SIGNATURE, Cell, Sheet, write_files
from cafegan.reports.summary import columns_of, run_sheet, summary
from cafegan.runs.folder import RunFolder
from cafegan.storage import write_text

# What all the runs share, and the least and the most that one of them gets.
POINTS = 8000, 100, 2500
FRAMES = 32, 2, 10
FULL_WIDTH_ROWS = 4


def refresh(run: RunFolder) -> None:
    """Write the run's own page anew."""
    entry = Entry.read(run, *short_names([run.path]))
    write_text(run.report_file, page(group([entry]), entry.name))


def write_report(rows: Sequence[Row], title: str, paths: Sequence[Path]) -> Sheet:
    """Write the page or its table to each path, by the suffix, and return the table."""
    table = summary(rows)
    write_files(paths, {".html": lambda: page(rows, title), **table.formats()})
    return table


def page(rows: Sequence[Row], title: str) -> str:
    entries = [entry for row in rows for entry in row.entries]
    return render(
        "report.html",
        signature=SIGNATURE,
        title=plain(title),
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
        plain=plain,
        rows=rows,
        table=summary(rows),
        runs=run_sheet(rows),
        protocols=_protocols(rows),
        settings=_settings(rows),
        charts=charts_of(entries, _share(POINTS, len(entries))),
        describe=protocols.describe,
        films=_films(rows),
    )


def _share(budget: tuple[int, int, int], among: int) -> int:
    total, least, most = budget
    return max(least, min(most, total // among))


def _films(rows: Sequence[Row]) -> list[tuple[int, Entry, list[Frame]]]:
    """The grids of each row's first run that has any."""
    width = WIDEST if len(rows) <= FULL_WIDTH_ROWS else WIDEST * 2 // 3
    films = []
    for number, row in enumerate(rows):
        for entry in row.entries:
            if frames := frames_of(entry.run, _share(FRAMES, len(rows)), width):
                films.append((number, entry, frames))
                break
    return films


def _protocols(rows: Sequence[Row]) -> Sheet:
    lines = [(c.title, c.metric.meaning, protocols.describe(c.protocol)) for c in columns_of(rows)]
    return Sheet(["score", "meaning", "protocol"], [list(map(Cell, line)) for line in lines])


def _settings(rows: Sequence[Row]) -> Sheet:
    """Those that differ among the rows come first, in bold."""
    known = [(row, e) for row in rows for e in [e for e in row.entries if e.settings][:1]]
    settings = experiments([entry for _, entry in known])
    varied = differing(settings)
    names = dict.fromkeys([*varied, *(name for own in settings for name in own)])
    lines = [
        [Cell(flag(name), name in varied), *(Cell(spelt(own[name])) for own in settings)]
        for name in names
    ]
    return Sheet(["setting", *(row.label for row, _ in known)], lines)
