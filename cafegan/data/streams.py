"""The bytes of a file here or on a server, read through dropped and stalled connections."""

import gzip
import io
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar, cast

from cafegan.config.data import is_url, without_query
from cafegan.console import warn
from cafegan.data import remote
from cafegan.errors import CafeganError, UserError

T = TypeVar("T")

CHUNK = 2**20
STAMPED_BYTES = 2**14
# About two minutes in all. A first contact gives up sooner, since the URL may be mistyped.
PAUSES = (0, 0.25, 0.5, 1, 2, 4, 8, 16, 30, 60)
FIRST_CONTACT = PAUSES[:5]
MOST_SECONDS_ASKED_TO_WAIT = 900.0  # Within the default --hang-seconds.


class Stamp(NamedTuple):
    """What can be learnt of a file without reading it through."""

    size: int | None
    revision: str
    seekable: bool


def retried(url: str, work: Callable[[], T], pauses: tuple[float, ...] = FIRST_CONTACT) -> T:
    left, patience = list(pauses), MOST_SECONDS_ASKED_TO_WAIT
    while True:
        try:
            return work()
        except CafeganError:
            raise
        except Exception as error:  # Each client has errors of its own, and so has its transport.
            busy = error if isinstance(error, remote.BusyError) else None
            if busy and 0 < busy.seconds <= patience:
                warn(f"The server of {without_query(url)} asks us to wait {busy.seconds:.0f} s.")
                patience -= busy.seconds
                time.sleep(busy.seconds)
            elif left:
                time.sleep(left.pop(0))
            else:
                raise CafeganError(
                    f"Cannot read {without_query(url)} after {len(pauses) + 1} tries "
                    f"({busy or type(error).__name__}). Check the URL, the server and the network."
                ) from None


def stamp_of(location: str) -> Stamp:
    if is_url(location):
        return retried(location, lambda: _remote_stamp(location))
    if not Path(location).is_file():
        raise remote.MissingError(f"{location} does not exist.")
    status = Path(location).stat()
    # Tools set the time of modification as they like. That of the last change is the system's own.
    return Stamp(status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}", True)


def _remote_stamp(url: str) -> Stamp:
    """Many servers make their ETag of a size and a date, so the first bytes count as well."""
    answer, head = remote.request(url, 0, STAMPED_BYTES), b""
    with closing(answer.body):
        while len(head) < STAMPED_BYTES and (chunk := answer.body.read(STAMPED_BYTES - len(head))):
            head += chunk
    return Stamp(answer.size, f"{answer.revision} {zlib.crc32(head)}", answer.partial)


def open_bytes(location: str, start: int = 0, stop: int | None = None) -> io.BufferedReader:
    if is_url(location):
        return io.BufferedReader(_Download(location, start, stop), 2**16)
    file = Path(location).open("rb")  # noqa: SIM115
    file.seek(start)
    return file


@contextmanager
def open_tar(location: str) -> Iterator[BinaryIO]:
    """A tar's own bytes. Names do not tell: `.tar` files are often gzipped."""
    with open_bytes(location) as file:
        if file.peek(2)[:2] != b"\x1f\x8b":
            yield file
            return
        try:
            with gzip.open(file) as unpacked:
                yield cast(BinaryIO, unpacked)
        except (EOFError, gzip.BadGzipFile, zlib.error):
            raise damaged(location) from None


def damaged(location: str) -> UserError:
    return UserError(f"The shard {without_query(location)} is cut short or damaged. Copy it again.")


def skip(stream: BinaryIO, count: int) -> None:
    while count > 0 and (chunk := stream.read(min(count, CHUNK))):
        count -= len(chunk)


class _Download(io.RawIOBase):
    """After a fault it asks for the rest, and only faults in a row count against it."""

    def __init__(self, url: str, start: int, stop: int | None) -> None:
        self._url, self._position, self._stop = url, start, stop
        self._body: BinaryIO | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = retried(self._url, lambda: self._next(len(buffer)), PAUSES)
        buffer[: len(chunk)] = chunk
        self._position += len(chunk)
        return len(chunk)

    def close(self) -> None:
        if self._body:
            self._body.close()
        super().close()

    def _next(self, most: int) -> bytes:
        if self._stop is not None and (most := min(most, self._stop - self._position)) <= 0:
            return b""
        try:
            if self._body is None:
                answer = remote.request(self._url, self._position, self._stop)
                self._body = answer.body
                ends = [end for end in (self._stop, answer.size) if end is not None]
                self._stop = min(ends, default=None)
                skip(answer.body, 0 if answer.partial else self._position)
            chunk = self._body.read(most)
            if not chunk and self._stop is not None and self._position < self._stop:
                raise ConnectionError
            return chunk
        except Exception:
            if self._body:
                self._body.close()
            self._body = None
            raise
