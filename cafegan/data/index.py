"""Random access to a split's samples."""

import json
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cafegan.config.data import CROP_SIDE
from cafegan.console import warn
from cafegan.data import cache, shard_cache
from cafegan.data.dataset import Split
from cafegan.data.images import STORED_SIDE, decode, without_bars
from cafegan.data.limits import UnusableError
from cafegan.errors import UserError

MOST_BAD_IN_A_ROW = 20


class Index:
    """Samples are numbered through the shards, in the split's order."""

    def __init__(self, split: Split) -> None:
        self.split = split
        self.shard_sizes = np.array([shard.samples for shard in split.shards])
        self.shard_starts = np.cumsum(self.shard_sizes) - self.shard_sizes
        self._rows = np.concatenate([shard.rows() for shard in split.shards])
        self._records_files = [shard.records_file for shard in split.shards]
        self._reported: set[int] = set()
        self.caption_counts: NDArray[np.int32] = self._rows["captions"]
        self.photo_ids: NDArray[np.uint64] = self._rows["photo"]
        """The first 8 bytes of each source photo's SHA-256."""

    def __len__(self) -> int:
        return len(self._rows)

    def shard_of(self, sample: int) -> int:
        return int(np.searchsorted(self.shard_starts, sample, side="right")) - 1

    def image(self, sample: int) -> bytes:
        row, shard = self._rows[sample], self.split.shards[self.shard_of(sample)]
        return shard_cache.read(shard, int(row["offset"]), int(row["size"]), int(row["crc"]))

    def picture(self, sample: int, crop_side: int | None = None) -> tuple[int, Image.Image]:
        """What models see of a sample, at a reduced scale if that serves crops of `crop_side`.

        If it cannot be decoded, the next sample that can stands in. Its number comes first.
        """
        for nth in range(MOST_BAD_IN_A_ROW):
            number = (sample + nth) % len(self)
            try:
                return number, self._decode(number, crop_side)
            except UnusableError as cause:
                if number not in self._reported:
                    self._reported.add(number)
                    where = self.split.shards[self.shard_of(number)].name
                    name = self.record(number)["name"]
                    warn(f"Cannot use {name!r} in {where}: {cause}. The next sample replaces it.")
        shard = self.split.shards[self.shard_of(sample)]
        raise UserError(f"{nth + 1} pictures in a row of {shard.name} are unusable. Replace it.")

    def record(self, sample: int) -> dict[str, Any]:
        row, shard = self._rows[sample], self.shard_of(sample)
        offset, size = int(row["record_offset"]), int(row["record_size"])
        line = cache.span(self._records_files[shard], offset, size)
        if zlib.crc32(line) != row["record_crc"]:
            line = self.split.shards[shard].records()[offset : offset + size]
        return dict(json.loads(line))

    def caption(self, sample: int, number: int) -> str:
        return str(self.record(sample)["captions"][number])

    def shard_captions(self, shard: int) -> list[str]:
        records = map(json.loads, self.split.shards[shard].records().splitlines())
        return [caption for record in records for caption in record["captions"]]

    def _decode(self, sample: int, crop_side: int | None) -> Image.Image:
        row, data = self._rows[sample], self.image(sample)
        if any(region := row["region"].tolist()):
            return decode(data, region)
        aspect = float(row["aspect"]) or 1
        least = crop_side and round(crop_side * STORED_SIDE / CROP_SIDE * max(aspect, 1 / aspect))
        image = decode(data, least_side=least)
        return without_bars(image, aspect) if row["aspect"] else image
