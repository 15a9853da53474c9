"""Failures that are reported in a line or two, with no traceback."""

import errno
import sys
from collections.abc import Callable, Iterable
from difflib import get_close_matches

ERROR_PREFIX = "cafegan: "


class CafeganError(Exception):
    """A failure whose message names its cause and its cure."""

    exit_status = 1


class UserError(CafeganError):
    """Something that the user gave is missing or wrong."""

    exit_status = 2


class DivergedError(CafeganError):
    """Training is no longer finite. Starting it again would only repeat that."""


def unknown(kind: str, name: str, known: Iterable[str], where: str = "") -> UserError:
    """The error for a misspelt name, with the nearest right one."""
    names = list(known)
    # `lr-g` should find `optim.lr-g`, though most of the letters differ.
    nearest = [n for n in names if n.endswith("." + name.lstrip("-"))]
    nearest = nearest or get_close_matches(name, names, n=1, cutoff=0)
    return UserError(f"Unknown {kind} '{name}'{where}. Did you mean '{nearest[0]}'?")


def exit_status_of(work: Callable[[], object]) -> int:
    """Run a command's work, and print any failure that is not a fault in the code."""
    try:
        work()
        return 0
    except CafeganError as error:
        message, status = str(error), error.exit_status
    except (PermissionError, NotADirectoryError, IsADirectoryError, FileExistsError) as error:
        message = f"Cannot use {error.filename}: {error.strerror}. Choose another path."
        status = UserError.exit_status
    except OSError as error:
        cure = "Check the disk's free space and the path."
        if error.errno == errno.EDQUOT:
            cure = "Free some of your quota, or move --run, CAFEGAN_CACHE or HF_HOME elsewhere."
        message, status = f"{error}. {cure}", 1
    except KeyboardInterrupt:
        message, status = "Interrupted.", 1
    sys.stderr.write(f"{ERROR_PREFIX}{message}\n")
    return status
