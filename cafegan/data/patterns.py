"""From a folder, a glob or a brace pattern to the shards that it names."""

import glob
import re
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

from braceexpand import braceexpand

from cafegan.config.data import inside, is_url, without_query
from cafegan.data import remote
from cafegan.data.streams import retried
from cafegan.errors import UserError

MOST_SHARDS = 200_000
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
WILDCARD = re.compile(r"[*?\[]")


def names_a_folder(location: str) -> bool:
    if not is_url(location) and Path(location).exists():
        return Path(location).is_dir()
    plain = without_query(location)
    return not (_is_tar(plain) or WILDCARD.search(plain.rpartition("/")[2]) or "{" in plain)


def shards_in(folder: str) -> list[str]:
    if is_url(folder):
        return _matches(inside(folder, "*"))
    return _visible_tars(list(map(str, Path(folder).iterdir())))


def expand(pattern: str) -> list[str]:
    if not is_url(pattern) and Path(pattern).is_file():
        return [pattern]
    # The library lays out every range before it yields a first name.
    ranges = re.findall(r"\{(-?\d+)\.\.(-?\d+)", pattern)
    vast = any(abs(int(last) - int(first)) >= MOST_SHARDS for first, last in ranges)
    try:
        parts = [] if vast else list(islice(braceexpand(pattern, escape=False), MOST_SHARDS + 1))
    except ValueError:
        raise UserError(f"The braces of {without_query(pattern)} do not pair. Mend them.") from None
    if vast or len(parts) > MOST_SHARDS:
        raise UserError(f"The pattern names over {MOST_SHARDS:,} shards. Name fewer.")
    found = []
    for part in parts:
        wild = WILDCARD.search(without_query(part).rpartition("]:")[2])  # An IPv6 host has [].
        if not (matches := _matches(part) if wild else [part]):
            raise UserError(f"No .tar shard matches {part}. Check the pattern.")
        found += matches
    return list(dict.fromkeys(found))


def _matches(pattern: str) -> list[str]:
    if not is_url(pattern):
        return _visible_tars(glob.glob(pattern, recursive=True))  # noqa: PTH207
    listed = retried(pattern, lambda: remote.list_objects(WILDCARD.split(pattern)[0]))
    level = [url for url in listed if "**" in pattern or url.count("/") == pattern.count("/")]
    return _visible_tars([url for url in level if fnmatchcase(url, pattern)])


def _is_tar(name: str) -> bool:
    return name.lower().endswith(TAR_SUFFIXES)


def _visible_tars(names: list[str]) -> list[str]:
    return sorted(name for name in names if _is_tar(name) and name.rpartition("/")[2][0] != ".")
