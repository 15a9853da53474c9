"""The researcher's key: which contender made which picture."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError, model_validator

from cafegan.errors import UserError
from cafegan.storage import read_manifest, write_manifest

KEY_FILE = "key.json"


class Item(BaseModel, frozen=True):
    prompt: str
    makers: list[int]
    """The contender of each of the prompt's pictures, in the page's order."""


class Key(BaseModel, frozen=True):
    study: str
    question: str
    contenders: list[str]
    sources: list[str]
    seed: int
    side: int
    trials: int
    """How many pairs each participant is shown."""
    items: list[Item]

    @model_validator(mode="after")
    def _each_made_one(self) -> Self:
        if any(sorted(item.makers) != list(range(len(self.contenders))) for item in self.items):
            raise ValueError("each contender has one picture of each prompt")
        return self

    @classmethod
    def read(cls, path: Path) -> Self:
        """From the key's file, or the folder that holds it."""
        file = path / KEY_FILE if path.is_dir() else path
        cure = "Give the folder that `study build` wrote, before the answers."
        if not file.is_file():
            raise UserError(f"{file} does not exist. {cure}")
        try:
            return cls.model_validate(read_manifest(file, "study"))
        except ValidationError:
            raise UserError(f"{file} is not a study's whole key. {cure}") from None

    def write(self, folder: Path) -> None:
        write_manifest(folder / KEY_FILE, "study", self.model_dump())
