"""Where data comes from."""

from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator


def absolute_location(location: object) -> str:
    """The same data, named so that any working folder finds it."""
    return str(Path(str(location)).expanduser().resolve())


def location_name(location: object) -> str:
    """A short name for the data, fit for a folder."""
    return Path(absolute_location(location)).name


DataLocation = Annotated[str, BeforeValidator(absolute_location)]
