"""Tokens, in one folder that only their owner reads. Runs and jobs hold their files' names."""

import uuid
from pathlib import Path

import platformdirs


def folder() -> Path:
    return Path(platformdirs.user_state_dir("cafegan")) / "secrets"


def keep(secret: str) -> Path:
    """Its file. The name is random, so that no guess at the secret can be tested against it."""
    folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    for path in sorted(folder().iterdir()):
        if path.read_text("utf-8") == secret:
            return path
    (path := folder() / uuid.uuid4().hex).touch(mode=0o600)
    path.write_text(secret, "utf-8")
    return path


def recall(name: str) -> str | None:
    return path.read_text("utf-8") if (path := folder() / name).is_file() else None
