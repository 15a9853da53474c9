"""What makes one sample unusable, and the limits on its size."""

from cafegan.errors import UserError

MOST_PIXELS = 250_000_000
MOST_BYTES = 512 * 2**20
MOST_TEXT_BYTES = 16 * 2**20
MOST_CAPTION_LETTERS = 20_000
MOST_ASPECT = 100


class UnusableError(UserError):
    """A fault of one sample. Its text is the cause, by which such samples are counted."""


def check_bytes(size: int, most: int = MOST_BYTES) -> None:
    if size > most:
        raise UnusableError(f"past the limit of {most // 2**20} MiB")
