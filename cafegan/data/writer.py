"""Writing a source's photos as WebDataset shards."""

import hashlib
import json
import random
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from filelock import Timeout
from pydantic import BaseModel, ValidationError

from cafegan.data.images import STORED_SIDE, clipped, decode, resize_for_storage, to_jpeg
from cafegan.data.limits import MOST_TEXT_BYTES, UnusableError, check_bytes
from cafegan.data.manifest import MANIFEST, UNFINISHED, Listed, Manifest, SplitEntry
from cafegan.data.photo import Photo
from cafegan.data.private import without_metadata
from cafegan.data.skipped import MOST_SKIPPED, Skipped
from cafegan.errors import UserError
from cafegan.locks import locked
from cafegan.storage import atomic, file_hash, remove, remove_partials, write_manifest, write_text
from cafegan.threads import map_in_threads

SAMPLES_PER_SHARD = 1000
OUR_SHARDS = [f"{split}-{'[0-9]' * 6}.tar" for split in ("train", "test", "val")]

Splits = Mapping[str, Sequence[Photo]]


class _Planned(NamedTuple):
    name: str
    split: str
    first_key: int
    photos: Sequence[Photo]


class _Written(BaseModel):
    listing: str
    metadata_removed: bool = False
    shard: Listed | None
    """None if every one of its photos was skipped."""
    skipped: list[tuple[str, str]]


def write_dataset(
    source: str,
    splits: Splits,
    out: Path,
    samples_per_shard: int = SAMPLES_PER_SHARD,
    most_skipped: float = MOST_SKIPPED,
) -> Manifest:
    """Write the shards, and the manifest last. The same source gives the same bytes."""
    listing = _listing(splits, samples_per_shard)
    check_out(out)
    bare = True
    if (out / MANIFEST).exists():
        existing = Manifest.read(str(out))
        if existing.listing != listing:
            raise UserError(f"{out} holds a different dataset. Choose another --out, or delete it.")
        whole = all(_is_whole(out, s) for split in existing.splits.values() for s in split.shards)
        if whole and not (out / UNFINISHED).exists():
            return existing
        bare = existing.metadata_removed  # Its runs resume only on the very same bytes.

    with _held(out) as notes:
        photos = [photo for split in splits.values() for photo in split]
        skipped = Skipped(out, len(photos), most_skipped)
        skipped.add([(photo.name, photo.fault) for photo in photos if photo.fault])
        plans = list(_plans(splits, samples_per_shard))
        shards: dict[str, list[Listed]] = {split: [] for split in splits}
        with closing(_write_shards(plans, out, notes, listing, bare)) as written:
            for plan, result in zip(plans, written, strict=True):
                skipped.add(result.skipped)
                shards[plan.split] += filter(None, [result.shard])
        entries = {split: _entry(listed) for split, listed in shards.items() if listed}
        if not entries:
            raise UserError("The source has no usable photo. Check its path and its captions.")
        kept = {shard.name for listed in shards.values() for shard in listed}
        for stale in [p for pattern in OUR_SHARDS for p in out.glob(pattern) if p.name not in kept]:
            stale.unlink()  # From an unfinished try with another source.
        skipped.write()
        manifest = Manifest(
            source=source,
            listing=listing,
            splits=entries,
            skipped=skipped.counts,
            metadata_removed=bare,
        )
        write_manifest(out / MANIFEST, "dataset", manifest.model_dump())
    remove(notes)
    return manifest


def check_out(out: Path) -> None:
    ours = (out / MANIFEST).exists() or (out / UNFINISHED).exists()
    if out.exists() and not ours and any(out.iterdir()):
        raise UserError(f"{out} holds other files. Choose a new or empty --out.")


@contextmanager
def _held(out: Path) -> Iterator[Path]:
    notes = out / UNFINISHED
    notes.mkdir(parents=True, exist_ok=True)
    try:
        with locked(notes / "lock"):
            remove_partials(out)
            yield notes
    except Timeout:
        raise UserError(f"Another process is preparing {out}. Wait for it to end.") from None


def _listing(splits: Splits, samples_per_shard: int) -> str:
    digest = hashlib.sha256(str(samples_per_shard).encode())
    for split, photos in splits.items():
        for p in photos:
            facts = split, p.name, p.captions, p.label, p.boxes, p.region, p.revision, p.fault
            digest.update(json.dumps(facts).encode())
    return digest.hexdigest()


def _plans(splits: Splits, per_shard: int) -> Iterator[_Planned]:
    for split, photos in splits.items():
        # Sources come sorted by class, and readers shuffle only within a window.
        usable = [photo for photo in photos if not photo.fault]
        shuffled = random.Random(0).sample(usable, len(usable))
        for number, start in enumerate(range(0, len(usable), per_shard)):
            yield _Planned(
                f"{split}-{number:06d}.tar", split, start, shuffled[start : start + per_shard]
            )


def _is_whole(out: Path, shard: Listed | None) -> bool:
    return not shard or (
        (out / shard.name).is_file() and file_hash(out / shard.name) == shard.sha256
    )


def _entry(shards: list[Listed]) -> SplitEntry:
    samples, captions = (
        sum(getattr(s, count) for s in shards) for count in ("samples", "captions")
    )
    return SplitEntry(samples=samples, captions=captions, shards=tuple(shards))


def _write_shards(
    plans: list[_Planned], out: Path, notes: Path, listing: str, bare: bool
) -> Generator[_Written]:
    """Each plan's result in turn. Those that an interrupted try finished are kept."""
    done = {}
    for note in notes.glob("*.tar.json"):
        with suppress(ValidationError):
            earlier = _Written.model_validate_json(note.read_bytes())
            alike = (earlier.listing, earlier.metadata_removed) == (listing, bare)
            if alike and _is_whole(out, earlier.shard):
                done[note.stem] = earlier
    waiting = [(p, plan.split) for plan in plans if plan.name not in done for p in plan.photos]
    samples = map_in_threads(lambda item: _members(*item, bare), waiting, "Writing shards")
    with closing(samples):
        for plan in plans:
            if plan.name not in done:
                shard, skipped = _write_shard(out, plan, islice(samples, len(plan.photos)))
                done[plan.name] = _Written(
                    listing=listing, metadata_removed=bare, shard=shard, skipped=skipped
                )
                write_text(notes / f"{plan.name}.json", json.dumps(done[plan.name].model_dump()))
            yield done[plan.name]


def _write_shard(
    out: Path, plan: _Planned, samples: Iterator[dict[str, bytes] | str]
) -> tuple[Listed | None, list[tuple[str, str]]]:
    from webdataset import TarWriter  # It imports torch.

    path, skipped, counts = out / plan.name, [], Counter[str]()
    with (
        atomic(path) as partial,
        partial.open("wb") as file,
        TarWriter(file, encoder=False, mtime=0) as tar,
    ):
        for key, (photo, members) in enumerate(zip(plan.photos, samples, strict=True)):
            if isinstance(members, str):
                skipped.append((photo.name, members))
                continue
            # A key ends at its first dot, so photos' own names cannot serve.
            tar.write({"__key__": f"{plan.split}-{plan.first_key + key:09d}", **members})
            counts.update(samples=1, captions=len(photo.captions))
    if not counts:
        return None, skipped
    return Listed(
        name=path.name, **counts, bytes=path.stat().st_size, sha256=file_hash(path)
    ), skipped


def _members(photo: Photo, split: str, bare: bool) -> dict[str, bytes] | str:
    """A sample's files, or why there are none. `bare` leaves the photo's metadata out."""
    try:
        data = photo.read()
        # A JPEG decodes much faster at a reduced scale, which a box's pixels would not fit.
        image = decode(data, least_side=None if photo.region else 2 * STORED_SIDE)
        region = clipped(photo.region, image.size) if photo.region else None
        record: dict[str, Any] = {
            "name": photo.name,
            "captions": photo.captions,
            "class": photo.label,
            "photo_sha256": photo.revision or hashlib.sha256(data).hexdigest(),
        }
        if split == "train":
            if bare:
                image.info.clear()  # Pillow would carry a comment over.
            image = image.crop(region) if region else image
            small = 2 * min(image.size) < STORED_SIDE
            data = to_jpeg(image if small else resize_for_storage(image))
        else:
            # Resampling would move FID, so it keeps its pixels and is cropped when read.
            record |= {"boxes": photo.boxes, "region": region}
            data = without_metadata(data) if bare else data
        about = json.dumps(record).encode()
        check_bytes(len(about), MOST_TEXT_BYTES)  # Or the shard would not open.
    except UnusableError as cause:
        return str(cause)
    except MemoryError:  # Skipping it would make the dataset depend on the machine.
        raise UserError(
            f"There is too little memory for {photo.name!r}. Shrink it, or allow more memory."
        ) from None
    return {"jpg": data, "txt": photo.captions[0].encode(), "json": about}
