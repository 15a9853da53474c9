"""The `cafegan` command."""

from collections.abc import Sequence
from importlib import import_module
from pkgutil import iter_modules

from cafegan import __version__, cli
from cafegan.allocator import collect_garbage_seldom, keep_freed_memory
from cafegan.cli.arguments import Parser
from cafegan.errors import exit_status_of


def build_parser() -> Parser:
    parser = Parser(prog="cafegan", description="Train and use text-to-image GANs.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in iter_modules(cli.__path__):
        command = import_module(f"{cli.__name__}.{module.name}")
        if not hasattr(command, "add_arguments"):
            continue
        name = module.name.rstrip("_")  # `import` is a keyword.
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.set_defaults(command=command.run)
        command.add_arguments(subparser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return 0 for success, 2 for a user's mistake and 1 for anything else."""

    def run() -> None:
        arguments = build_parser().parse_args(argv)
        keep_freed_memory()
        collect_garbage_seldom()
        arguments.command(arguments)

    return exit_status_of(run)
