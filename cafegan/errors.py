"""Failures that are reported in a line or two, with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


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
