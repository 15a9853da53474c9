"""Real processes that skip the imports: each is forked from a server that has done them once."""

import multiprocessing
import os
import runpy
import socket
import sys
import tempfile
from pathlib import Path
from subprocess import CompletedProcess

import torch
from helpers import wait_until, words

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["cafegan.training.trainer", "cafegan.evaluation.job", "wandb"])


def fork(program, *arguments, log, out=None, **variables):
    """Start a script or a module. A variable that a library reads on import has no effect."""
    call = words(program, *arguments), os.environ | variables, out or log, log
    (process := SERVER.Process(target=_become, args=call)).start()
    return process


def status_of_fork(process, seconds=240):
    process.join(seconds)
    assert process.exitcode is not None, "timed out"
    return process.exitcode


def run_forked(program, *arguments, ranks=1, check=True, **variables):
    """Run it to its end. Several ranks get what torchrun would give them."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    group |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "OMP_NUM_THREADS": "1"}
    places = [group | {"RANK": str(n), "LOCAL_RANK": str(n)} for n in range(ranks)]
    with tempfile.TemporaryDirectory() as folder:
        out, log = Path(folder, "out"), Path(folder, "log")
        started = [
            fork(program, *arguments, log=log, out=out, **place | variables)
            for place in (places if ranks > 1 else [{}])
        ]
        try:
            wait_until(lambda: not any(process.is_alive() for process in started))
        finally:
            for process in started:
                process.kill()
        status = max(map(status_of_fork, started), key=abs)
        result = CompletedProcess(arguments, status, out.read_text(), log.read_text())
    assert not (check and status), result.stderr
    return result


def _become(argv, variables, out, log):
    os.setsid()
    os.environ.clear()
    os.environ.update(variables)
    if "OMP_NUM_THREADS" in variables:
        torch.set_num_threads(int(variables["OMP_NUM_THREADS"]))
    for stream, path in ((sys.stdout, out), (sys.stderr, log)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream.fileno())
    sys.argv = argv
    (runpy.run_path if argv[0].endswith(".py") else runpy.run_module)(argv[0], run_name="__main__")
