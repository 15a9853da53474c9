"""The sets of pictures that are compared: a generator's, a folder's and a dataset's."""

import hashlib
import weakref
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from cafegan.config.data import CROP_SIDE
from cafegan.data.images import View, crop, decode, resize_for_storage
from cafegan.data.index import Index
from cafegan.data.leaks import photo_id
from cafegan.data.limits import UnusableError
from cafegan.data.order import Stream, chance, fixed_prompts
from cafegan.data.photo import Photo
from cafegan.data.sources.folder import list_pictures
from cafegan.errors import UserError
from cafegan.graphs import Replayed
from cafegan.metrics.features import Images
from cafegan.models.generator import Generator
from cafegan.models.noise import truncated
from cafegan.models.pixels import bounded, from_bytes
from cafegan.models.text import TextEncoder
from cafegan.storage import fingerprint
from cafegan.threads import map_in_threads

CAPTIONS_AHEAD = 256
MOST_REPEATS = 1000
# Pictures this large are scored as the papers' 224 px ones are: against crops of 256.
SMALLEST_FULL_SIDE = 224
JPEG_START = b"\xff\xd8"


class Pictures(Protocol):
    def __len__(self) -> int: ...

    def images(self, rows: range) -> Images: ...


class Real(Pictures, Protocol):
    @property
    def photo_ids(self) -> NDArray[np.uint64]: ...

    def describe(self) -> dict[str, Any]:
        """All that its features depend on, and nothing that moving it would change."""


class Captioned(Pictures, Protocol):
    def caption(self, row: int) -> str: ...

    def kind(self, row: int) -> Hashable:
        """Captions of pictures of one kind may describe each other, and so are no distractors."""

    def photo(self, row: int, index: Index) -> int:
        """The sample of `index` whose caption this is."""


class Embedded:
    """A set's captions, encoded a stretch at a time, so that memory does not grow with them."""

    def __init__(self, pictures: Captioned, encoder: TextEncoder) -> None:
        self.pictures, self.encoder = pictures, encoder
        self._rows, self._held = range(0), torch.empty(0)

    def __call__(self, rows: range) -> Tensor:
        if rows[0] not in self._rows or rows[-1] not in self._rows:
            ahead = min(rows.start + CAPTIONS_AHEAD, len(self.pictures))
            self._rows = range(rows.start, max(ahead, rows.stop))
            self._held = self.encoder.encode([self.pictures.caption(row) for row in self._rows])
        return self._held[rows.start - self._rows.start :][: len(rows)]


class Drawn:
    """A generator's pictures of a split's captions. Each depends only on the seed and its row."""

    def __init__(
        self,
        generator: Generator,
        encoder: TextEncoder,
        index: Index,
        count: int,
        seed: int,
        truncation: float | None,
        cuda_graph: bool,
    ) -> None:
        self.generator, self.index, self.count = generator, index, count
        self.seed, self.truncation = seed, truncation
        self._prompts = fixed_prompts(index.caption_counts, count, 0, seed)
        # A cycle would hold on to the graph's memory until the garbage collector came by.
        self.text = Embedded(weakref.proxy(self), encoder)
        self._draw = Replayed("The generator", generator, generator.stem.weight.device, cuda_graph)

    def __len__(self) -> int:
        return self.count

    def images(self, rows: range, take: int = 0) -> Images:
        width = self.generator.config.noise_width
        streams = (chance(Stream.SCORED_NOISE, self.seed, row, take) for row in rows)
        normal = np.stack([stream.standard_normal(width, np.float32) for stream in streams])
        noise = truncated(torch.from_numpy(normal), self.truncation)
        return bounded(self._draw(noise, self.text(rows))).unbind()

    def caption(self, row: int) -> str:
        return self.index.caption(self._prompts.samples[row], self._prompts.captions[row])

    def kind(self, row: int) -> Hashable:
        sample = self.photo(row, self.index)
        label = self.index.record(sample).get("class")
        return sample if label is None else str(label)

    def photo(self, row: int, index: Index) -> int:
        return int(self._prompts.samples[row])


class Repeats:
    """The first of a generator's captions again, with other noise."""

    def __init__(self, first: Drawn) -> None:
        self.first = first

    def __len__(self) -> int:
        return min(len(self.first), MOST_REPEATS)

    def images(self, rows: range) -> Images:
        return self.first.images(rows, take=1)


class _Listed(NamedTuple):
    sha256: str
    side: int
    """The shorter one."""
    is_jpeg: bool
    photo: Photo


class Folder:
    """The pictures under a folder, as they are. Each counts once, with its first caption."""

    def __init__(self, path: Path, count: int | None = None, seed: int = 0) -> None:
        self.path, photos = path, list_pictures(path)
        if len(photos) < max(2, count or 0):
            raise UserError(
                f"{path} holds {len(photos)} picture(s), and scoring needs {count or 2}. "
                "Add pictures, or check the path and --samples."
            )
        # In the order of their content, so that no score depends on a file's name.
        found = map_in_threads(self._listed, photos, "Reading pictures")
        listed = sorted(found, key=lambda each: (each.sha256, each.photo.captions))
        if count:
            chosen = chance(Stream.FIXED_PROMPTS, seed).permutation(len(listed))[:count]
            listed = [listed[number] for number in sorted(chosen)]
        self._photos = [each.photo for each in listed]
        self.photo_ids = np.fromiter((photo_id(each.sha256) for each in listed), np.uint64)
        self.sides = sorted(each.side for each in listed)
        stems = {str(Path(photo.name).with_suffix("")) for photo in photos}
        self.twins = sum(f"{stem}-2" in stems for stem in stems)
        self.jpegs = sum(each.is_jpeg for each in listed)

    def __len__(self) -> int:
        return len(self._photos)

    def images(self, rows: range) -> Images:
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            return [_tensor(image) for image in threads.map(self._decode, rows)]

    def caption(self, row: int) -> str:
        photo = self._photos[row]
        if not photo.captions:
            raise UserError(
                f"{self.path / photo.name} has no caption, and a metric needs it. Add a UTF-8 "
                ".txt beside each picture, or a metadata.csv; or leave that metric out."
            )
        return photo.captions[0]

    def kind(self, row: int) -> Hashable:
        return self.caption(row)

    def photo(self, row: int, index: Index) -> int:
        if (words := _plain(self.caption(row))) not in (known := _samples_by_caption(index)):
            raise UserError(
                f"The caption of {self.path / self._photos[row].name} is no photo's in the "
                f"{index.split.name} split, so lpips has nothing to compare. Check --data."
            )
        return known[words]

    def describe(self) -> dict[str, Any]:
        return {"content": fingerprint(self.photo_ids.tolist()), "photos": len(self)}

    def _listed(self, photo: Photo) -> _Listed:
        with self._reading(photo):
            image = decode(data := photo.read())
        is_jpeg = data.startswith(JPEG_START)
        return _Listed(hashlib.sha256(data).hexdigest(), min(image.size), is_jpeg, photo)

    def _decode(self, row: int) -> Image.Image:
        with self._reading(self._photos[row]):
            return decode(self._photos[row].read())

    @contextmanager
    def _reading(self, photo: Photo) -> Iterator[None]:
        try:
            yield
        except UnusableError as error:
            name = self.path / photo.name
            raise UserError(f"Cannot read {name} ({error}). Replace or remove it.") from None


def crop_side_for(side: int) -> int:
    """The real crops that pictures of this side are scored against, whatever drew them."""
    return side if side < SMALLEST_FULL_SIDE else CROP_SIDE


class Crops:
    """Squares of a split's photos. The first pass takes each photo's centre.

    The papers grew CUB's small test set with shifts and flips, and so do any later passes.
    """

    def __init__(self, index: Index, side: int, at_least: int = 1) -> None:
        self.index, self.side, self.photo_ids = index, side, index.photo_ids
        self.passes = ceil(at_least / len(index))

    def __len__(self) -> int:
        return self.passes * len(self.index)

    def describe(self) -> dict[str, Any]:
        split = self.index.split
        return {
            "split": split.name,
            "content": split.fingerprint,
            "photos": len(self.index),
            "crops": len(self),
            "crop_size": self.side,
        }

    def images(self, rows: Sequence[int]) -> Images:
        # A photo's crops are numbered together, so that it is decoded once for all of them.
        photos = dict.fromkeys(row // self.passes for row in rows)
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            decoded = dict(zip(photos, threads.map(self._photo, photos), strict=True))
        return [_tensor(crop(decoded[n // self.passes], self.side, self._view(n))) for n in rows]

    def _photo(self, sample: int) -> Image.Image:
        return resize_for_storage(self.index.picture(sample)[1])

    def _view(self, row: int) -> View:
        if row % self.passes == 0:
            return View()
        return View.drawn(chance(Stream.REFERENCE_VIEWS, 0, row).random(3))


def _tensor(image: Image.Image) -> Tensor:
    return from_bytes(torch.from_numpy(np.array(image)))


def _plain(caption: str) -> str:
    return " ".join(caption.casefold().split())


@lru_cache(maxsize=1)
def _samples_by_caption(index: Index) -> dict[str, int]:
    samples = reversed(range(len(index)))  # So that the first of two photos keeps a caption.
    return {_plain(caption): n for n in samples for caption in index.record(n)["captions"]}
