"""A prepared dataset's manifest."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, NonNegativeInt, PositiveInt, StringConstraints, ValidationError

from cafegan.errors import UserError
from cafegan.storage import fingerprint, read_manifest

MANIFEST = "dataset.json"


class Shard(BaseModel, frozen=True):
    name: Annotated[str, StringConstraints(pattern=r"^[\w-]+\.tar$")]
    samples: PositiveInt
    captions: PositiveInt
    bytes: PositiveInt
    sha256: str


class SplitEntry(BaseModel, frozen=True):
    samples: NonNegativeInt
    captions: NonNegativeInt
    shards: tuple[Shard, ...]


class Manifest(BaseModel, frozen=True):
    source: str
    listing: str
    """A hash of what the source listed, by which a second `prepare` knows its own work."""
    splits: dict[str, SplitEntry]


@dataclass(frozen=True)
class Split:
    folder: Path
    name: str
    shards: tuple[Shard, ...]

    @property
    def samples(self) -> int:
        return sum(shard.samples for shard in self.shards)

    @property
    def fingerprint(self) -> str:
        """Follows the content, so a dataset may be moved or copied."""
        return fingerprint([shard.sha256 for shard in self.shards])


@dataclass(frozen=True)
class Dataset:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, location: str | Path, bare: str = "train") -> "Dataset":
        """`bare` names the split that shards without a manifest count as."""
        folder = Path(location)
        if not (folder / MANIFEST).is_file():
            problem = f"has no {MANIFEST}" if folder.exists() else "does not exist"
            raise UserError(
                f"The dataset {folder} {problem}. Give the folder that `cafegan prepare` wrote."
            )
        try:
            return cls(folder, Manifest(**read_manifest(folder / MANIFEST, "dataset")))
        except ValidationError:
            raise UserError(f"{folder / MANIFEST} is damaged. Prepare the dataset again.") from None

    def has(self, split: str) -> bool:
        return split in self.manifest.splits

    def split(self, name: str) -> Split:
        if not self.has(name):
            raise UserError(f"The dataset {self.folder} has no {name} split. Give one that has.")
        return Split(self.folder, name, self.manifest.splits[name].shards)
