"""From a folder, a glob or a brace pattern to the shards that it names."""

import re
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

from braceexpand import braceexpand

from cafegan.config.data import inside, is_url, without_query
from cafegan.data import remote
from cafegan.data.splits import WORDS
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
    entries = list(Path(folder).iterdir())
    splits = [entry for entry in entries if entry.name.lower() in WORDS and entry.is_dir()]
    return _visible_tars([str(x) for x in (*entries, *(x for s in splits for x in s.iterdir()))])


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
        plain = without_query(part).rpartition("]:")[2]  # An IPv6 host has brackets.
        wild = WILDCARD.search(plain) and (is_url(part) or not Path(part).exists())
        if not (matches := _matches(part) if wild else [part]):
            raise UserError(f"No .tar shard matches {part}. Check the pattern.")
        found += matches
    return list(dict.fromkeys(found))


def _matches(pattern: str) -> list[str]:
    if not is_url(pattern):
        root = next(folder for folder in Path(pattern).parents if folder.is_dir())
        return _visible_tars(list(map(str, root.glob(_globbed(Path(pattern).relative_to(root))))))
    listed = retried(pattern, lambda: remote.list_objects(WILDCARD.split(pattern)[0]))
    level = [url for url in listed if "**" in pattern or url.count("/") == pattern.count("/")]
    return _visible_tars([url for url in level if fnmatchcase(url, pattern)])


def _globbed(pattern: Path) -> str:
    """Python refuses `**` within a name, where a shell takes it for `*`."""
    return "/".join(part if part == "**" else re.sub(r"\*+", "*", part) for part in pattern.parts)


def _is_tar(name: str) -> bool:
    return name.lower().endswith(TAR_SUFFIXES)


def _visible_tars(names: list[str]) -> list[str]:
    return sorted(name for name in names if _is_tar(name) and name.rpartition("/")[2][0] != ".")
