"""Downloads as they come: zips that are read in place, and archives that must be unpacked."""

import tarfile
import zipfile
import zlib
from pathlib import Path

from cafegan.console import say
from cafegan.data.limits import MOST_BYTES, UnusableError, check_bytes
from cafegan.errors import UserError

BROKEN = (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, RuntimeError)
MOST_UNPACKED_BYTES = 8e9


def open_zip(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except BROKEN:
        raise _broken(path) from None


def read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, most: int = MOST_BYTES) -> bytes:
    check_bytes(member.file_size, most)
    try:
        return archive.read(member)
    except BROKEN:
        raise UnusableError("damaged in its archive") from None


def unpack(path: Path, into: Path, suffixes: tuple[str, ...]) -> None:
    """Only the plain files with these suffixes, and never outside `into`."""
    say(f"Unpacking {path}")
    total = 0

    def wanted(name: str, size: int) -> bool:
        nonlocal total
        total += size * (keep := name.lower().endswith(suffixes) and "__MACOSX" not in name)
        if total > MOST_UNPACKED_BYTES:
            raise UserError(
                f"{path} holds over {MOST_UNPACKED_BYTES / 1e9:.0f} GB. Check the file."
            )
        return keep

    try:
        if path.suffix.lower() == ".zip":
            with open_zip(path) as archive:
                members = [m for m in archive.infolist() if wanted(m.filename, m.file_size)]
                archive.extractall(into, members)
        else:
            with tarfile.open(path, "r|*") as tar:
                for member in tar:
                    if member.isfile() and wanted(member.name, member.size):
                        # `extract` has no safe filter before Python 3.11.4.
                        parts = [p for p in member.name.split("/") if p not in ("", ".", "..")]
                        (target := into.joinpath(*parts)).parent.mkdir(parents=True, exist_ok=True)
                        target.write_bytes(tar.extractfile(member).read())  # type: ignore[union-attr]
    except BROKEN:
        raise _broken(path) from None


def _broken(path: Path) -> UserError:
    return UserError(f"{path} is cut short, or is not an archive. Download it again.")
