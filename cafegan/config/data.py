"""Where data comes from: a path or a URL, of a folder, a shard or a pattern of shards."""

import re
from os.path import expanduser
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator

from cafegan.errors import UserError

SCHEMES = ("http", "https", "s3")


def is_url(location: str) -> bool:
    return location.partition("://")[0].lower() in SCHEMES and "://" in location


def absolute_location(location: object) -> str:
    """The same data, named so that any working folder finds it."""
    text = str(location)
    if is_url(text):
        if "@" in text.split("/")[2].partition("?")[0]:
            raise UserError("A password in a URL would be stored with the run. Put it in ~/.netrc.")
        return text
    if match := re.match(r"pipe:|\w+://", text):
        raise UserError(f"Data cannot come from '{match[0]}'. Give a path, http(s):// or s3://.")
    return str(Path(expanduser(text)).resolve())  # noqa: PTH111  Path raises for `~nobody`.


def without_query(location: str) -> str:
    """Fit to be shown or uploaded: a URL's query may hold a token."""
    return location.partition("?")[0] if location.lower().startswith("http") else location


def inside(folder: str, name: str) -> str:
    plain = without_query(folder)
    return f"{plain.rstrip('/')}/{name}{folder.removeprefix(plain)}"


def location_name(location: object) -> str:
    """A short name for the data, fit for a folder."""
    parts = without_query(absolute_location(location)).split("/")
    named = [part for part in parts if part and not re.search(r"[{}]|[*?](\.t[a-z.]+)?$", part)]
    return named[-1] if named else "data"


DataLocation = Annotated[str, BeforeValidator(absolute_location)]
