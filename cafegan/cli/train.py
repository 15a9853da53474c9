"""Train a model. The same command again resumes it."""

from argparse import Namespace

from cafegan.cli.arguments import Parser, add_settings, chosen_settings
from cafegan.cluster.record import JobRecord
from cafegan.config.schema import Config
from cafegan.console import say
from cafegan.errors import CafeganError
from cafegan.runs.folder import RunFolder
from cafegan.runs.settings import settings_for_run
from cafegan.signals import stop_on_signals


def add_arguments(parser: Parser) -> None:
    add_settings(parser)


def run(arguments: Namespace) -> None:
    train_to_the_end(settings_for_run(chosen_settings(arguments)))


def train_to_the_end(config: Config) -> None:
    JobRecord(RunFolder(config.run)).refuse_if_live()
    if config.data is None:
        say("There is no --data, so this run trains on generated shapes.")
    with stop_on_signals() as stop:
        from cafegan.training.trainer import train

        outcome = train(config, stop)
    if not outcome.finished:
        raise CafeganError(f"Stopped and saved at step {outcome.step}. The same command resumes.")
    say(f"Finished at step {outcome.step}. The run is in {config.run}")
