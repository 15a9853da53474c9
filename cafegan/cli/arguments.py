"""Argument parsing with short errors, and a flag for every setting."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, NoReturn, get_args, get_origin

from pydantic import TypeAdapter
from pydantic_core import PydanticUndefined

from cafegan.config.hub import absolute_location
from cafegan.config.metrics import METRICS, REPLACEABLE_WEIGHTS
from cafegan.config.resolve import merge
from cafegan.config.settings import FIELDS, Settings, flag
from cafegan.errors import UserError, unknown
from cafegan.runs.settings import with_file

# torchrun takes `--run` for a short form of its own `--run-path`.
OTHER_SPELLINGS = {"start_from": ["--from"], "run": ["--run-dir"]}


class Parser(argparse.ArgumentParser):
    leftovers: str | None = None
    """A list of words that may also come after flags, which argparse alone does not allow."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def parse_known_args(  # type: ignore[override]
        self, args: Sequence[str] | None = None, namespace: argparse.Namespace | None = None
    ) -> tuple[argparse.Namespace, list[str]]:
        words = [_with_hyphens(word) for word in (sys.argv[1:] if args is None else args)]
        if self.leftovers:
            self._refuse_further_values(words)
        parsed, rest = super().parse_known_args(words, namespace)
        for word in rest:
            if word.startswith("--"):
                raise unknown("setting", word.partition("=")[0], self._option_string_actions)
        assert parsed is not None
        if self.leftovers and not any(word.startswith("-") for word in rest):
            setattr(parsed, self.leftovers, [*getattr(parsed, self.leftovers), *rest])
            return parsed, []
        return parsed, rest

    def _refuse_further_values(self, words: list[str]) -> None:
        """In `--truncation 0.3 0.6`, the second number is not meant as a prompt."""
        for position, word in enumerate(takewhile(lambda word: word != "--", words)):
            name, equals, _ = word.partition("=")
            if action := self._option_string_actions.get(name):
                switch = action.nargs == 0
                after = position + (1 if switch or equals else 2)
                if after < len(words) and _could_be_a_value(words[after], action):
                    takes, cure = "one value", "Run the command once for each"
                    if switch:
                        takes, cure = "no value", "Leave that out"
                    raise UserError(
                        f"{name} takes {takes}, and {words[after]!r} looks like one more. {cure}, "
                        f"or put {self.leftovers} before the flags."
                    )


def _could_be_a_value(word: str, action: argparse.Action) -> bool:
    if action.type is Path:
        return os.path.isfile(word)  # noqa: PTH113  Path raises for a long prompt.
    if action.choices:
        return word in action.choices
    with suppress(ValueError, argparse.ArgumentTypeError):
        (action.type if callable(action.type) else yes_or_no)(word)
        return True
    return action.nargs != 0 and bool(re.fullmatch(r"[\d.,]+", word))


def yes_or_no(text: str) -> bool:
    return TypeAdapter(bool).validate_python(text)


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be {least} or more")
        return int(text)

    return integer


def add_model(parser: Parser) -> None:
    parser.add_argument("model", help="a run, a checkpoint, an export, or a hub's OWNER/NAME")


def add_truncation(parser: Parser) -> None:
    def scale(text: str) -> float | str | None:
        words = {"none": None, "auto": "auto"}
        return words[text.lower()] if text.lower() in words else float(text)

    parser.add_argument(
        "--truncation",
        type=scale,
        default="auto",
        metavar="X",
        help="noise of X times a normal cut off at ±2, or `none` [the model's own]",
    )


def add_metrics(parser: Parser, nargs: str = "+", **options: Any) -> None:
    parser.add_argument(
        "--metrics", nargs=nargs, type=str.lower, choices=METRICS, metavar="NAME", **options
    )


def add_weights(parser: Parser) -> None:
    names = ", ".join(REPLACEABLE_WEIGHTS)

    def replacement(text: str) -> tuple[str, str]:
        name, _, source = text.partition("=")
        if name.lower() not in REPLACEABLE_WEIGHTS or not source:
            raise argparse.ArgumentTypeError(f"give NAME=SOURCE, for {names}")
        return name.lower(), absolute_location(source)

    parser.add_argument(
        "--weights",
        nargs="+",
        action="extend",
        type=replacement,
        default=[],
        metavar="NAME=SOURCE",
        help=f"your own copy of a metric's network: {names}",
    )


def add_device(parser: Parser) -> None:
    parser.add_argument("--device", default="auto", choices=get_args(FIELDS["device"].annotation))


def add_cuda_graph(parser: Parser) -> None:
    parser.add_argument(
        "--cuda-graph",
        type=yes_or_no,
        nargs="?",
        const=True,
        default=True,
        metavar="X",
        help="try drawing from a CUDA graph [true]",
    )


def add_settings(parser: Parser, **group_options: Any) -> None:
    group = parser.add_argument_group(
        "settings",
        "Later wins: recipe, size, file, flags. Defaults shown are `paper` size's.",
        **group_options,
    )
    group.add_argument("--config", type=Path, metavar="FILE", help="Settings from a YAML file.")
    for name, field in FIELDS.items():
        options: dict[str, Any] = {}
        if get_origin(field.annotation) is tuple:
            options = {"nargs": "+"}
        elif bool in (field.annotation, *get_args(field.annotation)):
            options = {"nargs": "?", "const": "true"}
        has_default = field.default not in (None, PydanticUndefined)
        group.add_argument(
            flag(name),
            *OTHER_SPELLINGS.get(name, []),
            dest=name,
            default=argparse.SUPPRESS,
            metavar="X",
            help=f"{field.description} [{field.default}]" if has_default else field.description,
            **options,
        )


def chosen_settings(arguments: argparse.Namespace) -> Settings:
    """What the user gave, in a file and in flags."""
    flags = {name: value for name, value in vars(arguments).items() if name in FIELDS}
    return with_file(arguments.config, flags) if arguments.config else merge(flags)


def _with_hyphens(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if name.startswith("--") else word
