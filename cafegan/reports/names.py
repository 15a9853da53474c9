"""Names that came from a user, made fit to show."""

import os
import re
from collections.abc import Sequence
from pathlib import Path


def plain(text: str) -> str:
    """On one line, without control characters or bytes that UTF-8 cannot hold."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", " ".join(text.split()))


def short_names(paths: Sequence[Path]) -> list[str]:
    """Each path without the folders that they all share."""
    resolved = [path.expanduser().resolve() for path in paths]
    shared = os.path.commonpath([path.parent for path in resolved])
    return [plain(str(path.relative_to(shared))) for path in resolved]
