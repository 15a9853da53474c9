"""What a report knows of one run."""

from dataclasses import dataclass, field
from typing import Self

from cafegan.config.resolve import validate
from cafegan.config.settings import Settings, flatten
from cafegan.errors import UserError
from cafegan.runs.folder import RunFolder
from cafegan.runs.scores import Score, final_scores
from cafegan.runs.selection import Selection, select


@dataclass(frozen=True)
class Entry:
    name: str
    run: RunFolder
    state: str
    cause: str | None = None
    step: int = 0
    total_steps: int | None = None
    settings: Settings = field(default_factory=dict)
    """Empty if the run failed before it wrote them."""
    data_fingerprint: str | None = None
    scores: list[Score] = field(default_factory=list)
    selection: Selection | None = None

    @classmethod
    def read(cls, run: RunFolder, name: str) -> Self:
        """A damaged run is shown as such, and does not cost the report of the others."""
        if not run.exists():
            return cls(name, run, "not started")
        try:
            own, saved = run.state(), run.checkpoints()
            config = validate(stored) if (stored := run.settings()) else None
            selection = select(run)
            return cls(
                name=name,
                run=run,
                state=own["state"],
                cause=own.get("cause"),
                step=max(own.get("step", 0), saved[-1].step if saved else 0),
                total_steps=own.get("total_steps"),
                settings=flatten(config.public()) if config else {},
                data_fingerprint=saved[-1].manifest["data"] if saved else None,
                scores=final_scores(run, selection),
                selection=selection,
            )
        except UserError as error:
            return cls(name, run, "unreadable", str(error))

    @property
    def seed(self) -> int | None:
        return self.settings.get("seed")

    @property
    def standing(self) -> str:
        return "unscored" if self.state == "finished" and not self.scores else self.state
