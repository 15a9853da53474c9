"""Where a study's pictures come from: models, and folders of captioned pictures."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from PIL import Image

import cafegan
from cafegan.data.images import decode
from cafegan.data.limits import UnusableError
from cafegan.data.sources.folder import list_pictures
from cafegan.errors import UserError
from cafegan.reports.names import plain
from cafegan.runs.stored import find_model, is_model


class Contender(Protocol):
    path: Path
    captions: Collection[str] | None
    """The prompts that it has pictures of. A model can draw any."""

    def pictures(self, prompts: Sequence[str]) -> Iterator[Image.Image]: ...


class ModelContender:
    def __init__(self, path: Path, seed: int, device: str) -> None:
        self.path, self.seed, self.device = path, seed, device
        self.captions: Collection[str] | None = None
        self._folder = find_model(path).folder

    def pictures(self, prompts: Sequence[str]) -> Iterator[Image.Image]:
        model = cafegan.load(self._folder, self.device)
        # With one seed for all prompts, a model's pictures would share a pose that gives it away.
        for number, prompt in enumerate(prompts):
            yield model.generate([prompt], self.seed + number)[0]


class FolderContender:
    def __init__(self, path: Path) -> None:
        self.path = path
        # Where several pictures have one caption, the first is taken.
        photos = reversed(list_pictures(path))
        self._photos = {plain(caption): photo for photo in photos for caption in photo.captions}
        self.captions: Collection[str] | None = self._photos
        if not self._photos:
            raise UserError(
                f"{path} is no model, and holds no captioned picture. Put each picture's prompt "
                "in a .txt file of the same name beside it."
            )

    def pictures(self, prompts: Sequence[str]) -> Iterator[Image.Image]:
        for photo in (self._photos[prompt] for prompt in prompts):
            try:
                yield decode(photo.read())
            except UnusableError as cause:
                file = self.path / photo.name
                raise UserError(f"Cannot use {file}: {cause}. Replace it.") from None


def open_contender(path: Path, seed: int, device: str) -> Contender:
    if path.is_dir() and not is_model(path):
        return FolderContender(path)
    return ModelContender(path, seed, device)
