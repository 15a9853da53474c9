"""Telling a model's name on the hub from a path."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator


def is_hub_name(model: object) -> bool:
    """Text of the form OWNER/NAME, unless OWNER is a folder here: then it is a mistyped path."""
    match = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", model) if isinstance(model, str) else None
    return match is not None and not Path(match[1]).exists()


def absolute_location(model: object) -> str:
    return str(model if is_hub_name(model) else Path(str(model)).expanduser().resolve())


ModelLocation = Annotated[str, BeforeValidator(absolute_location)]
