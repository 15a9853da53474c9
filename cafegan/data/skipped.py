"""What `prepare` leaves out: counted by cause, listed in a file, and limited."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from cafegan.errors import UserError
from cafegan.storage import remove, write_text

SKIPPED_FILE = "skipped.txt"
MOST_SKIPPED = 0.05


class Skipped:
    def __init__(self, out: Path, listed: int, most_share: float) -> None:
        self._file, self._listed, self._most_share = out / SKIPPED_FILE, listed, most_share
        self._items: list[tuple[str, str]] = []

    @property
    def counts(self) -> dict[str, int]:
        return dict(Counter(cause for _, cause in self._items).most_common())

    def add(self, items: Iterable[tuple[str, str]]) -> None:
        """Each a name and a cause. It stops the work as soon as there are too many."""
        self._items += items
        if len(self._items) > self._most_share * self._listed:
            self.write()
            cause = next(iter(self.counts))
            example = next(name for name, why in self._items if why == cause)
            raise UserError(
                f"{len(self._items):,} of {self._listed:,} items cannot be used, such as "
                f"{example!r}: {cause}.\nMend those in {self._file}, or allow more than "
                f"{self._most_share:.0%} with --most-skipped."
            )

    def write(self) -> None:
        remove(self._file)
        if self._items:
            write_text(
                self._file, "".join(f"{why}: {name!r}\n" for name, why in sorted(self._items))
            )
