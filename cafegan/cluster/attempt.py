"""One launch of a job's ranks, watched until they end."""

import os
import re
import select
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import psutil

from cafegan.cluster import environment
from cafegan.cluster.ranks import RankLaunch
from cafegan.console import SECONDS_BETWEEN_PLAIN_LINES
from cafegan.errors import ERROR_PREFIX
from cafegan.signals import StopRequest

SECONDS_TO_DIE = 30
OUT_OF_MEMORY = re.compile(rb"oom.kill|Out Of Memory|[Ee]xceeded (job |step )?memory limit")
MORE_MEMORY = "Ask for more with --mem, or give fewer --workers."


class Attempt:
    def __init__(self, work: Sequence[str], launch: RankLaunch) -> None:
        self.launch, self.hung = launch, False
        self._tail: deque[bytes] = deque(maxlen=64)
        self._output, pipe = os.pipe()
        # A new port each time: the last attempt's may still be held.
        shared, count = (
            environment.for_srun() | {"MASTER_PORT": str(_free_port())},
            launch.local_ranks,
        )
        variables = [shared]
        if count:
            size = {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
            shared |= {"MASTER_ADDR": "127.0.0.1", **size}
            variables = [shared | {"RANK": str(n), "LOCAL_RANK": str(n)} for n in range(count)]
        call = launch.command(work)
        self._processes = [
            subprocess.Popen(call, env=env, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe)
            for env in variables
        ]
        os.close(pipe)

    def watch(self, stop: StopRequest, hang_seconds: float) -> list[int]:
        """Pass on the ranks' output and any request to stop, and return their exit statuses.

        A working job prints its progress, so silence means a hang even when there is one rank.
        """
        heard_at, told = time.monotonic(), False
        while None in (statuses := [process.poll() for process in self._processes]):
            if self._relay(timeout=0.2):
                heard_at = time.monotonic()
            if stop and not told:
                told = True
                self._signal(signal.SIGUSR2)
            self.hung = time.monotonic() - heard_at > hang_seconds + SECONDS_BETWEEN_PLAIN_LINES
            if self.hung or any(statuses):
                self._kill()
                break
        while self._relay(timeout=0):
            pass
        os.close(self._output)
        return [status for status in statuses if status is not None]

    @property
    def ran_out_of_memory(self) -> bool:
        return bool(OUT_OF_MEMORY.search(b"".join(self._tail)))

    def cause(self, statuses: list[int]) -> str:
        """Why the ranks ended, in the most telling words that there are."""
        lines = b"".join(self._tail).decode(errors="replace").splitlines()
        if self.ran_out_of_memory:
            return f"Slurm killed the ranks for the memory that they used. {MORE_MEMORY}"
        if ours := [line for line in lines if line.startswith(ERROR_PREFIX)]:
            return ours[0].removeprefix(ERROR_PREFIX)
        if self.hung:
            return "The ranks hung, and printed nothing for longer than --hang-seconds."
        if {-signal.SIGKILL, 128 + signal.SIGKILL} & set(statuses):
            return f"A rank was killed, most often for lack of memory. {MORE_MEMORY}"
        errors = [line for line in lines if "Error" in line or "error:" in line]
        return errors[0].strip()[:300] if errors else f"The ranks ended with status {statuses}."

    def _relay(self, timeout: float) -> bool:
        if not select.select([self._output], [], [], timeout)[0]:
            return False
        if not (chunk := os.read(self._output, 65536)):
            time.sleep(timeout)
            return False
        self._tail.append(chunk)
        with suppress(OSError):  # A full disk must not end the watch.
            os.write(sys.stderr.fileno(), chunk)
        return True

    def _signal(self, number: signal.Signals) -> None:
        for process in self._processes:
            if process.poll() is None:
                if self.launch.local_ranks and self.launch.wrap:  # It may not pass signals on.
                    with suppress(psutil.Error):
                        for child in psutil.Process(process.pid).children(recursive=True):
                            child.send_signal(number)
                process.send_signal(number)

    def _kill(self) -> None:
        # srun kills its tasks at its second SIGTERM. Killing srun itself would orphan them.
        deadline = time.monotonic() + SECONDS_TO_DIE
        while time.monotonic() < deadline and any(p.poll() is None for p in self._processes):
            self._signal(signal.SIGKILL if self.launch.local_ranks else signal.SIGTERM)
            self._relay(timeout=0.5)
        self._signal(signal.SIGKILL)


def _free_port() -> int:
    with socket.create_server(("", 0)) as server:
        return int(server.getsockname()[1])
