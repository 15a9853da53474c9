"""A dataset and its splits: a folder that `prepare` wrote, or any WebDataset shards."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cafegan.config.data import absolute_location, inside, is_url, revealed, without_query
from cafegan.console import say
from cafegan.data import patterns
from cafegan.data.manifest import MANIFEST, UNFINISHED, Listed, Manifest
from cafegan.data.remote import MissingError
from cafegan.data.shards import Shard, find_shard
from cafegan.data.splits import splits_of_files
from cafegan.errors import UserError
from cafegan.storage import ForeignFileError, fingerprint
from cafegan.threads import map_in_threads

RESTORE = "Copy it again, or run the same `cafegan prepare` to restore it."


@dataclass(frozen=True)
class Split:
    name: str
    shards: tuple[Shard, ...]
    skipped: Counter[str]

    @property
    def samples(self) -> int:
        return sum(shard.samples for shard in self.shards)

    @property
    def fingerprint(self) -> str:
        """Follows the content, so a dataset may be moved or copied."""
        return fingerprint([shard.sha256 for shard in self.shards])


@dataclass(frozen=True)
class Dataset:
    name: str
    splits: dict[str, dict[str, Listed | None]]
    """Each split's shards by location, with what a manifest says of them."""

    @classmethod
    def open(cls, given: str | Path, bare: str = "train") -> Self:
        """`bare` names the split that shards without a manifest count as. Reads no shard."""
        location = revealed(absolute_location(given)).removesuffix(f"/{MANIFEST}")
        name = without_query(location)
        if not patterns.names_a_folder(location):
            return cls(name, _by_name(patterns.expand(location), bare))
        try:
            manifest = Manifest.read(location)
        except (MissingError, ForeignFileError):
            return cls(name, _by_name(_bare_folder(location), bare))
        entries = manifest.splits.items()
        return cls(name, {k: {inside(location, s.name): s for s in v.shards} for k, v in entries})

    def split(self, name: str, again: bool = False) -> Split:
        """Each shard is read through unless its stamp is known, or `again` asks for that."""
        if name not in self.splits:
            raise UserError(f"The dataset {self.name} has no {name} split. Give one that has.")
        listed = list(self.splits[name].items())
        found = list(map_in_threads(lambda pair: _find(*pair, again), listed, "Indexing shards"))
        skipped = sum((Counter(shard.skipped) for shard in found), Counter[str]())
        split = Split(name, tuple(shard for shard in found if shard.samples), skipped)
        causes = "; ".join(f"{count:,} with {cause}" for cause, count in skipped.most_common())
        if split.samples <= skipped.total():
            raise UserError(
                f"{self.name} has {split.samples:,} usable samples{causes and ', and '}{causes}. "
                "Each needs a picture, and a caption in KEY.txt or KEY.json."
            )
        if skipped:
            say(f"Left out of {self.name}: {causes}.")
        return split


def _find(location: str, listed: Listed | None, again: bool) -> Shard:
    try:
        shard = find_shard(location, again)
    except MissingError:
        cure = RESTORE if listed else "Restore it, or check the path."
        raise UserError(f"The shard {without_query(location)} does not exist. {cure}") from None
    if listed and (shard.sha256, shard.samples) != (listed.sha256, listed.samples):
        raise UserError(f"The shard {shard.name} has changed since `prepare`. {RESTORE}")
    return shard


def _bare_folder(folder: str) -> list[str]:
    if not is_url(folder) and not Path(folder).exists():
        raise UserError(f"The dataset {folder} does not exist. Make one with `cafegan prepare`.")
    if not is_url(folder) and (Path(folder) / UNFINISHED).exists():
        raise UserError(f"{folder} is only partly prepared. Run its `cafegan prepare` again.")
    if not (shards := patterns.shards_in(folder)):
        raise UserError(
            f"{without_query(folder)} has no {MANIFEST} of ours and no .tar shards. Make a dataset "
            "of its pictures with `cafegan prepare`."
        )
    return shards


def _by_name(locations: list[str], bare: str) -> dict[str, dict[str, Listed | None]]:
    """Shards such as `test-000.tar` or `val/0.tar` are never trained on beside others."""
    names = splits_of_files(list(map(without_query, locations)))
    splits: dict[str, dict[str, Listed | None]] = defaultdict(dict)
    for location, name in zip(locations, names, strict=True):
        splits[name or ("train" if any(names) else bare)][location] = None
    if len(splits) > 1:
        say(f"Shards by their names: {', '.join(f'{len(v):,} {k}' for k, v in splits.items())}.")
    return dict(splits)
