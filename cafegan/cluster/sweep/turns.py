"""A sweep's jobs on this machine, a few at a time."""

import subprocess
import time
from collections import deque
from collections.abc import Sequence

from cafegan.cluster.status import status_of
from cafegan.cluster.submit import Submission
from cafegan.cluster.sweep.folder import Goal
from cafegan.console import bar, say
from cafegan.signals import stop_on_signals


def take_turns(jobs: Sequence[tuple[Goal, Submission]], at_once: int) -> None:
    """Returns when all have ended, or when a signal has had the running ones saved."""
    waiting = deque(jobs)
    running: dict[subprocess.Popen[bytes], Submission] = {}
    with stop_on_signals() as stop, bar("Runs ended", len(jobs)) as shown:
        stop.work_to_save = True
        try:
            while (running or waiting) and not stop:
                while waiting and len(running) < at_once:
                    goal, job = waiting.popleft()
                    if not job.record.live_state():
                        number = len(jobs) - len(waiting)
                        say(f"Run {number} of {len(jobs)}: {goal.label}, seed {job.config.seed}")
                        running[job.start_here(sharing=min(at_once, len(jobs)))] = job
                time.sleep(1)
                for process in [process for process in running if process.poll() is not None]:
                    if (status := status_of(running.pop(process).config.run)).state == "failed":
                        say(str(status))
                statuses = [status_of(job.config.run) for job in running.values()]
                ended = len(jobs) - len(waiting) - len(running)
                shown.update(ended, "; ".join(f"{s.state} at step {s.step}" for s in statuses))
        finally:  # The jobs have sessions of their own, and would outlive a closed terminal.
            for process in running:
                process.terminate()
        if running:
            say("Saving, and stopping.")
        for process in running:
            process.wait()
