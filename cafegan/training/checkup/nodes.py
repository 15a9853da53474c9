"""What each node must have: a device, the weights, the data, and a disk that it can use."""

import os
import shutil
import socket
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from filelock import Timeout

from cafegan.config.schema import Config
from cafegan.data.index import Index
from cafegan.devices import cores_per_rank, memory_bytes
from cafegan.errors import CafeganError, UserError
from cafegan.locks import locked
from cafegan.ranks import Ranks
from cafegan.storage import cache_folder, write_text
from cafegan.training.inputs import open_inputs
from cafegan.training.weights import load_weights

LEAST_FREE_BYTES = 1e9


@dataclass(frozen=True)
class Finding:
    check: str
    where: str
    passed: bool
    text: str


def finding(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, node_name(), True, check())
    except (CafeganError, OSError) as error:
        return Finding(name, node_name(), False, " ".join(str(error).split()))


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def merged(ranks: Ranks, own: list[Finding]) -> list[Finding]:
    """Every rank's findings, with one line for the nodes that found the same."""
    nodes: dict[Finding, set[str]] = defaultdict(set)
    for same_check in zip(*ranks.gather(own), strict=True):
        for found in same_check:
            nodes[replace(found, where="")].add(found.where)
    return [replace(found, where=", ".join(sorted(names))) for found, names in nodes.items()]


def check_nodes(config: Config, ranks: Ranks) -> list[Finding]:
    """`config.run` is a scratch folder that rank 0 has made."""
    checks: dict[str, Callable[[], str]] = {
        "device": lambda: _device(ranks.device),
        "disk": lambda: _disk(config.run, ranks.index),
        "weights": lambda: _weights(config),
        "data": lambda: _data(config, ranks.count),
    }

    def findings() -> list[Finding]:
        return [finding(name, check) for name, check in checks.items()]

    # Rank 0 goes first, since it may download and index, which the others then find done.
    mains = ranks.on_main(findings, slow=True)
    return merged(ranks, mains if ranks.is_main else findings())


def _device(device: torch.device) -> str:
    sizes = f"{memory_bytes(device) / 1e9:.0f} GB and {cores_per_rank()} core(s) for each rank"
    if device.type != "cuda":
        return f"{device.type}, {sizes}, torch {torch.__version__}"
    name, (free, total) = torch.cuda.get_device_name(device), torch.cuda.mem_get_info(device)
    if free < 0.8 * total:
        raise UserError(
            f"Other processes hold {(total - free) / 1e9:.0f} GB of the {name}. "
            "`nvidia-smi` names them."
        )
    return f"{name}, {sizes}, torch {torch.__version__}, and a driver that runs its kernels"


def _disk(scratch: Path, rank: int) -> str:
    if not scratch.is_dir():
        raise UserError(f"{scratch.parent} is not shared with rank 0. Put --run on a shared disk.")
    write_text(scratch / f"rank-{rank}", "written")
    with locked(lock := scratch / f"rank-{rank}.lock"):
        try:
            with locked(lock):
                raise UserError(f"Locks in {scratch.parent} keep nobody out. Move --run elsewhere.")
        except Timeout:
            pass
    (cache := cache_folder("")).mkdir(parents=True, exist_ok=True)
    free = {
        "--run": shutil.disk_usage(scratch).free,
        "CAFEGAN_CACHE": shutil.disk_usage(cache).free,
    }
    for name, size in free.items():
        if size < LEAST_FREE_BYTES:
            raise UserError(
                f"The disk of {name} has {size / 1e6:.0f} MB free. Free some, or move it."
            )
    sizes = " and ".join(f"{size / 1e9:,.0f} GB for {name}" for name, size in free.items())
    return f"writes and locks work, with {sizes}"


def _weights(config: Config) -> str:
    try:
        load_weights(config)
    except UserError as error:
        raise UserError(f"{error} `cafegan download` fetches them on a login node.") from None
    return "all are here"


def _data(config: Config, ranks: int) -> str:
    inputs = open_inputs(config, ranks)
    index = Index(inputs.train)
    for sample in (0, len(index) - 1):
        index.picture(sample)
    held_out = f"{inputs.test.samples:,}" if inputs.test else "no"
    return f"{len(index):,} train and {held_out} held-out samples"
