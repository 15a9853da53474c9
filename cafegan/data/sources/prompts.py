"""A file of prompts."""

from pathlib import Path

from cafegan.data.limits import UnusableError
from cafegan.data.text import check_captions, read_lines, tidy
from cafegan.errors import UserError


def read_prompts(path: Path) -> list[str]:
    """One prompt a line. Empty lines are passed over."""
    prompts = tidy(read_lines(path))
    try:
        check_captions(prompts)
    except UnusableError as cause:
        raise UserError(f"{path} has {cause}. Write one prompt on each line.") from None
    return list(prompts)
