"""Writing a source's photos as WebDataset shards."""

import hashlib
import json
import os
import random
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from cafegan.console import track
from cafegan.data.dataset import MANIFEST, Dataset, Manifest, Shard, SplitEntry
from cafegan.data.images import decode, resize_for_storage, to_jpeg
from cafegan.data.limits import UnusableError
from cafegan.data.photo import Photo
from cafegan.errors import UserError
from cafegan.storage import atomic, file_hash, fingerprint, remove_partials, write_manifest

SAMPLES_PER_SHARD = 1000
UNFINISHED = ".preparing"


def write_dataset(
    source: str,
    splits: Mapping[str, Sequence[Photo]],
    out: Path,
    samples_per_shard: int = SAMPLES_PER_SHARD,
) -> Dataset:
    """Write the shards, and the manifest last. The same source gives the same bytes."""
    listing = fingerprint(
        {
            split: [(p.name, p.captions, p.label, p.boxes, p.region, p.revision) for p in photos]
            for split, photos in splits.items()
        }
    )
    if (out / MANIFEST).exists():
        existing = Dataset.open(out)
        if existing.manifest.listing != listing:
            raise UserError(f"{out} holds a different dataset. Choose another --out, or delete it.")
        if _is_whole(existing):
            return existing
    elif out.exists() and any(out.iterdir()) and not (out / UNFINISHED).exists():
        raise UserError(f"{out} holds other files. Choose a new or empty --out.")

    out.mkdir(parents=True, exist_ok=True)
    (out / UNFINISHED).touch()
    try:
        with FileLock(out / ".lock", blocking=False):
            remove_partials(out)
            entries = {
                split: _write_split(split, photos, out, samples_per_shard)
                for split, photos in splits.items()
                if photos
            }
            manifest = Manifest(source=source, listing=listing, splits=entries)
            write_manifest(out / MANIFEST, "dataset", manifest.model_dump())
    except Timeout:
        raise UserError(f"Another process is preparing {out}. Wait for it to end.") from None
    for marker in (UNFINISHED, ".lock"):
        (out / marker).unlink(missing_ok=True)
    return Dataset(out, manifest)


def _is_whole(dataset: Dataset) -> bool:
    shards = [shard for split in dataset.manifest.splits.values() for shard in split.shards]
    paths = [dataset.folder / shard.name for shard in shards]
    return all(p.is_file() and file_hash(p) == s.sha256 for p, s in zip(paths, shards, strict=True))


def _write_split(split: str, photos: Sequence[Photo], out: Path, per_shard: int) -> SplitEntry:
    # Sources come sorted by class, and readers shuffle only within a window.
    shuffled = random.Random(0).sample(photos, len(photos))
    shards = tuple(
        _write_shard(
            out / f"{split}-{start // per_shard:06d}.tar",
            shuffled[start : start + per_shard],
            split,
            start,
        )
        for start in track(range(0, len(photos), per_shard), f"Writing {split} shards")
    )
    captions = sum(shard.captions for shard in shards)
    return SplitEntry(samples=len(photos), captions=captions, shards=shards)


def _write_shard(path: Path, photos: Sequence[Photo], split: str, start: int) -> Shard:
    from webdataset import TarWriter  # It imports torch.

    with (
        atomic(path) as partial,
        partial.open("wb") as file,
        TarWriter(file, encoder=False, mtime=0) as tar,
        ThreadPoolExecutor(os.cpu_count()) as threads,
    ):
        samples = threads.map(lambda photo: _members(photo, split), photos)
        for number, members in enumerate(samples, start):
            # A key ends at its first dot, so photos' own names cannot serve.
            tar.write({"__key__": f"{split}-{number:09d}", **members})
    return Shard(
        name=path.name,
        samples=len(photos),
        captions=sum(len(photo.captions) for photo in photos),
        bytes=path.stat().st_size,
        sha256=file_hash(path),
    )


def _members(photo: Photo, split: str) -> dict[str, bytes]:
    try:
        data = photo.read()
        image = decode(data)
    except (OSError, UnusableError) as cause:
        raise UserError(f"Cannot read the photo {photo.name} ({cause}). Replace it.") from None
    left, top, right, bottom = photo.region or (0, 0, *image.size)
    region = max(left, 0), max(top, 0), min(right, image.width), min(bottom, image.height)
    if region[0] >= region[2] or region[1] >= region[3]:
        raise UserError(f"The box of {photo.name} is empty or outside the photo. Correct the box.")
    record: dict[str, Any] = {
        "name": photo.name,
        "captions": photo.captions,
        "class": photo.label,
        "photo_sha256": hashlib.sha256(data).hexdigest(),
    }
    if split == "train":
        data = to_jpeg(resize_for_storage(image.crop(region)))
    else:
        # Encoding a photo again would move FID, so it keeps its bytes and is cropped when read.
        record |= {"boxes": photo.boxes, "region": region}
    return {"jpg": data, "txt": photo.captions[0].encode(), "json": json.dumps(record).encode()}
