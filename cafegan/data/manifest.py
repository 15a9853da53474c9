"""dataset.json: what `prepare` wrote."""

from typing import Annotated, Self

from pydantic import BaseModel, NonNegativeInt, PositiveInt, StringConstraints, ValidationError

from cafegan.config.data import inside, without_query
from cafegan.data.streams import open_bytes, stamp_of
from cafegan.errors import UserError
from cafegan.storage import parse_manifest

MANIFEST = "dataset.json"
UNFINISHED = ".preparing"


class Listed(BaseModel, frozen=True):
    name: Annotated[str, StringConstraints(pattern=r"^[\w-]+\.tar$")]
    samples: PositiveInt
    captions: PositiveInt
    bytes: PositiveInt
    sha256: str


class SplitEntry(BaseModel, frozen=True):
    samples: NonNegativeInt
    captions: NonNegativeInt
    shards: tuple[Listed, ...]


class Manifest(BaseModel, frozen=True):
    source: str
    listing: str
    """A hash of what the source listed, by which a second `prepare` knows its own work."""
    splits: dict[str, SplitEntry]
    skipped: dict[str, int]
    """How many items were left out, by cause."""
    metadata_removed: bool = False
    """From the photos' files. Version 1 kept it."""

    @classmethod
    def read(cls, folder: str) -> Self:
        """Raises MissingError if the folder has none."""
        stamp_of(location := inside(folder, MANIFEST))
        with open_bytes(location) as file:
            fields = parse_manifest(file.read(), "dataset", without_query(location))
        try:
            return cls(**fields)
        except ValidationError:
            raise UserError(f"{without_query(location)} is damaged. Prepare it again.") from None
