"""The `cafegan` command."""

from collections.abc import Sequence

from cafegan import __version__
from cafegan.allocator import keep_freed_memory
from cafegan.cli import demo, evaluate, export, prepare, sample, status, submit, supervise, train
from cafegan.cli.arguments import Parser
from cafegan.errors import exit_status_of

COMMANDS = (demo, prepare, train, sample, evaluate, export, submit, status, supervise)


def build_parser() -> Parser:
    parser = Parser(prog="cafegan", description="Train and use text-to-image GANs.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.set_defaults(command=command.run)
        command.add_arguments(subparser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return 0 for success, 2 for a user's mistake and 1 for anything else."""

    def run() -> None:
        arguments = build_parser().parse_args(argv)
        keep_freed_memory()
        arguments.command(arguments)

    return exit_status_of(run)
