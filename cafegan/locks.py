"""Locks on files, also on the cluster filesystems that have no `flock`."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, SoftFileLease

KERNELS_ENOTSUPP = 524  # Cray's DVS lets it through.
NO_FLOCK = {errno.ENOLCK, errno.ENOTSUP, KERNELS_ENOTSUPP}
LEASE_SECONDS = 15.0


@contextmanager
def locked(path: Path, wait: bool = False) -> Iterator[None]:
    """Raises `filelock.Timeout` if another process has it. One that died has let go."""
    with ExitStack() as held:
        try:
            held.enter_context(FileLock(path, blocking=wait))
        except OSError as error:
            if error.errno not in NO_FLOCK:
                raise
            # Only by watching a lease run out can one tell that its holder has died.
            patience = -1 if wait else 1.2 * LEASE_SECONDS
            lease = path.with_name(f"{path.stem}-lease{path.suffix}")
            held.enter_context(SoftFileLease(lease, lease_duration=LEASE_SECONDS, timeout=patience))
        yield
