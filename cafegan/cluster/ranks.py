"""How a job's batch step starts its ranks."""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

# Slurm signals every process of a rank. A wrapper that died of it would cut the save short.
OUTLIVE_SIGNALS = ("sh", "-c", 'trap "" USR1 USR2 TERM; exec "$@"', "sh")


@dataclass(frozen=True)
class RankLaunch:
    local_ranks: int | None = None
    """Start this many here. None starts the job's tasks through srun."""
    srun_options: Sequence[str] = ()
    wrap: Sequence[str] = ()
    python: str | None = None

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        parser.add_argument("--local-ranks", type=int, help="Start this many, without srun.")
        for name, meaning in (
            ("--srun-option", "An option for srun, as in --srun-option=--cpu-bind=cores."),
            ("--wrap-word", "One word of a command that each rank runs under."),
        ):
            parser.add_argument(name, action="append", default=[], metavar="X", help=meaning)
        parser.add_argument("--python", help="The ranks' Python. The default is this one.")

    @classmethod
    def parsed(cls, given: Namespace) -> Self:
        return cls(given.local_ranks, given.srun_option, given.wrap_word, given.python)

    @property
    def flags(self) -> list[str]:
        """What `parsed` turns back into this."""
        flags = [f"--local-ranks={self.local_ranks}"] if self.local_ranks else []
        flags += [f"--srun-option={option}" for option in self.srun_options]
        flags += [f"--wrap-word={word}" for word in self.wrap]
        return flags + ([f"--python={self.python}"] if self.python else [])

    def command(self, work: Sequence[str], cpus: int | str | None = None) -> list[str]:
        rank = [self.python or sys.executable, "-u", "-P", "-m", "cafegan.cluster.task"]
        rank = [*OUTLIVE_SIGNALS, *self.wrap, *rank] if self.wrap else rank
        if self.local_ranks:
            return [*rank, "local", *work]
        cpus = cpus or os.environ.get("SLURM_CPUS_PER_TASK")
        options = [f"--cpus-per-task={cpus}"] if cpus else []  # Slurm 22.05 does not inherit it.
        options += ["--kill-on-bad-exit=1", "--wait=0", "--export=ALL", *self.srun_options]
        return ["srun", *options, *rank, "slurm", *work]
