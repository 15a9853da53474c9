"""Files that appear whole or not at all, and the manifests that give each format its version."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs

from cafegan.errors import UserError

FORMAT_VERSIONS = {
    "dataset": 2,
    "run": 1,
    "job": 1,
    "checkpoint": 2,
    "model": 2,
    "evaluation": 1,
    "statistics": 1,
    "study": 1,
    "sweep": 1,
}
PARTIAL = ".partial"
GIGABYTES_AT_HOME = 5
"""The most that shards take of a cache in the home folder, and the most that captions take."""


def cache_folder(kind: str) -> Path:
    return Path(os.environ.get("CAFEGAN_CACHE") or platformdirs.user_cache_dir("cafegan")) / kind


def cache_is_at_home() -> bool:
    """Home folders often have a small quota, which the disk's free space does not show."""
    chosen = os.environ.get("CAFEGAN_CACHE")
    return not chosen and cache_folder("").resolve().is_relative_to(Path.home().resolve())


def cache_path(kind: str, key: object, suffix: str) -> Path:
    """Where a result that can be computed again is kept. `key` holds all that it depends on."""
    return cache_folder(kind) / f"{fingerprint(key)}{suffix}"


def read_span(path: Path | str, offset: int, size: int) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(descriptor, size, offset)
    finally:
        os.close(descriptor)


def fingerprint(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_partials(folder: Path) -> None:
    """Clear what a killed writer left. Only the folder's one writer may call this."""
    for path in folder.glob(f".*{PARTIAL}"):
        remove(path)


@contextmanager
def atomic(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Give a temporary name for a file or folder, which becomes `path` once it is safe on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_name((scratch or path.parent) / path.name)
    try:
        yield partial
        for written in (*partial.glob("*"), partial):
            sync(written)
        partial.replace(path)
        sync(path.parent)
    finally:
        remove(partial)


def is_occupied(folder: Path) -> bool:
    return folder.exists() and (not folder.is_dir() or any(folder.iterdir()))


def check_new(path: Path, folder: bool = False) -> None:
    """Before long work whose result goes to `path`. A `folder` may exist, if it is empty."""
    if is_occupied(path) if folder else path.exists():
        raise UserError(f"{path} exists, and would be overwritten. Choose another path.")
    parent = next(parent for parent in path.resolve().parents if parent.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise UserError(f"Cannot write {path} in {parent}. Choose another path.")


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def manifest_text(kind: str, fields: Mapping[str, Any]) -> str:
    header = {"format": f"cafegan-{kind}", "version": FORMAT_VERSIONS[kind]}
    return json.dumps({**header, **fields}, indent=2) + "\n"


def write_manifest(path: Path, kind: str, fields: Mapping[str, Any]) -> None:
    write_text(path, manifest_text(kind, fields))


class ForeignFileError(UserError):
    """The file is another program's."""


class NewerFormatError(UserError):
    """The file is whole, but a later release wrote it."""


def read_manifest(path: Path, kind: str) -> dict[str, Any]:
    return parse_manifest(path.read_bytes(), kind, path)


def parse_manifest(text: bytes, kind: str, path: Path | str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from None
    return check_manifest(fields, kind, path)


def check_manifest(fields: Any, kind: str, path: Path | str) -> dict[str, Any]:
    if not isinstance(fields, dict) or fields.pop("format", None) != f"cafegan-{kind}":
        raise ForeignFileError(f"{path} is not from a cafegan {kind}. Check the path.")
    version = fields.pop("version", None)
    if version not in range(1, FORMAT_VERSIONS[kind] + 1):
        raise NewerFormatError(
            f"{path} has format version {version}, and this release reads up to version "
            f"{FORMAT_VERSIONS[kind]}. Upgrade cafegan."
        )
    return fields
