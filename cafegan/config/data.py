"""Where data comes from: a path or a URL, of a folder, a shard or a pattern of shards."""

import re
from os.path import expanduser
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator

from cafegan import secrets
from cafegan.errors import UserError

SCHEMES = ("http", "https", "s3")
CROP_SIDE = 256
"""The detail that a crop of a stored photo holds, in pixels."""
STAND_IN = "?cafegan-secret="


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


def concealed(location: str) -> str:
    """Fit to be stored: a URL's query gives way to the name under which its owner keeps it."""
    plain = without_query(location)
    if plain == location or STAND_IN in location:
        return location
    return f"{plain}{STAND_IN}{secrets.keep(location).name}"


def revealed(location: str) -> str:
    plain, marked, name = location.partition(STAND_IN)
    if not marked:
        return location
    url = secrets.recall(name) if name.isalnum() else None
    # Somebody else's file must not send our token to a server of their choice.
    if url is None or without_query(url) != plain:
        raise UserError(
            f"The token for {plain} is not in {secrets.folder()}. Give the whole URL again."
        )
    return url


DataLocation = Annotated[str, BeforeValidator(lambda given: concealed(absolute_location(given)))]
