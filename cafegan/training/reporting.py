"""Keeping a run's report.html fresh."""

from cafegan.console import say
from cafegan.reports.page import refresh
from cafegan.runs.folder import RunFolder


def refresh_report(run: RunFolder) -> None:
    try:
        refresh(run)
    except Exception as error:  # No fault of a page's is worth a run.
        say(f"Could not write {run.report_file} ({error}). The run is unharmed.")
