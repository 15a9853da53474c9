"""Participants' answer files, as they come back: twice, unfinished, damaged or misdirected."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime, BaseModel, NonNegativeInt, ValidationError

from cafegan.errors import UserError
from cafegan.reports.study.key import Key
from cafegan.storage import NewerFormatError, read_manifest


class Answer(BaseModel, frozen=True):
    prompt: NonNegativeInt
    left: NonNegativeInt
    right: NonNegativeInt
    """Places among the prompt's pictures. Only the key says whose they are."""
    choice: Literal["left", "right"]


class Response(BaseModel, frozen=True):
    study: str
    participant: str
    saved: AwareDatetime
    answers: list[Answer]


@dataclass(frozen=True)
class Returns:
    responses: list[Response]
    """One for each participant."""
    left_out: dict[str, str]
    """Each other file, and why it does not count."""


class _UnusableError(Exception):
    """Why one file does not count. The others still do."""


def read_returns(key: Key, paths: Sequence[Path], complete_only: bool) -> Returns:
    usable, left_out = [], {}
    for file in {file.resolve(): file for file in _files(paths)}.values():
        try:
            if response := _read(key, file):
                usable.append((file, response))
        except _UnusableError as reason:
            left_out[str(file)] = str(reason)
    latest: dict[str, Path] = {}
    kept = []
    # An earlier file may be fuller, but it holds answers that were since taken back.
    usable.sort(key=lambda pair: (pair[1].saved, len(pair[1].answers)), reverse=True)
    for file, response in usable:
        if (last := latest.setdefault(response.participant, file)) != file:
            left_out[str(file)] = f"it is from the same participant as {last}, and is not newer"
        elif len(response.answers) < (key.trials if complete_only else 1):
            left_out[str(file)] = f"it has {len(response.answers)} of {key.trials} answers"
        else:
            kept.append(response)
    if not kept:
        why = "".join(f" {file}: {reason}." for file, reason in list(left_out.items())[:1])
        raise UserError(f"No answers to count.{why}\nGive the files that this study's page saved.")
    return Returns(kept, dict(sorted(left_out.items())))


def _files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist. Give answer files, or a folder of them.")
        # Mail programs append to a name, as in `answers.json.txt`.
        yield from sorted(filter(Path.is_file, path.rglob("*.json*"))) if path.is_dir() else [path]


def _read(key: Key, file: Path) -> Response | None:
    """None for the key itself, which may lie among the answers."""
    try:
        fields = read_manifest(file, "study")
        if fields == key.model_dump():
            return None
        if fields.get("study", key.study) != key.study:
            raise _UnusableError("it is from another study")
        response = Response.model_validate(fields)
    except NewerFormatError:
        raise _UnusableError("its format version is not this release's") from None
    except (UserError, ValidationError, RecursionError, OSError):
        raise _UnusableError("it is damaged, or is no answer file") from None
    answers = response.answers
    fits = all(
        a.prompt < len(key.items)
        and min(a.left, a.right) < max(a.left, a.right) < len(key.contenders)
        for a in answers
    )
    if not fits or not len({a.prompt for a in answers}) == len(answers) <= key.trials:
        raise _UnusableError("it is damaged: its answers do not fit the page")
    return response
