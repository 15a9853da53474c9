"""What a launcher and its site leave in a rank's environment. Imports no torch."""

import os
import socket
from contextlib import suppress

import psutil

from cafegan.console import say

# A user's default Accelerate config may be meant for another project.
OTHER_ENGINES = ("DEEPSPEED", "FSDP", "MEGATRON_LM", "PARALLELISM_CONFIG")


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def ranks_on_this_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def under_accelerate() -> bool:
    return "ACCELERATE_MIXED_PRECISION" in os.environ


def launcher_was_told(option: str) -> bool:
    """Whether `accelerate launch` has the option on its command line.

    Its variables do not tell: a config that was written on a login node also asks for the CPU.
    """
    with suppress(psutil.Error):
        words = psutil.Process(os.getppid()).cmdline() if under_accelerate() else []
        return f"--{option}" in (w.partition("=")[0].replace("_", "-") for w in words)
    return False


def threads_are_ours_to_choose() -> bool:
    """`accelerate launch` allows one thread unless told otherwise, which idles the other cores."""
    if "OMP_NUM_THREADS" not in os.environ:
        return world_size() > 1
    if not under_accelerate() or launcher_was_told("num-cpu-threads-per-process"):
        return False
    with suppress(psutil.Error):
        return "OMP_NUM_THREADS" not in psutil.Process(os.getppid()).environ()
    return False


def ignore_other_engines() -> None:
    for engine in OTHER_ENGINES:
        if os.environ.pop(f"ACCELERATE_USE_{engine}", "").lower() == "true":
            say(f"Accelerate's config selects {engine}, which is ignored: --backend decides.")
    os.environ.pop("ACCELERATE_USE_CPU", None)  # And --device decides this.


def separate_compile_caches() -> None:
    """Ranks that share one on a network disk race."""
    for name in os.environ.keys() & {"TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"}:
        if "RANK" in os.environ and not os.environ[name].endswith(f"/rank-{os.environ['RANK']}"):
            os.environ[name] += f"/rank-{os.environ['RANK']}"


def choose_gloo_interface() -> None:
    """Gloo ignores NCCL's setting, and takes the address of the host's name, often a loopback."""
    if "GLOO_SOCKET_IFNAME" in os.environ or world_size() == ranks_on_this_node():
        return
    addresses = {
        name: own
        for name, found in sorted(psutil.net_if_addrs().items())
        if (own := [entry.address for entry in found if entry.family == socket.AF_INET])
    }
    names = [name for name in addresses if not addresses[name][0].startswith("127.")]
    if wanted := os.environ.get("NCCL_SOCKET_IFNAME"):
        names = [name for name in names if _nccl_takes(name, wanted)]
    outward = _address_towards(os.environ.get("MASTER_ADDR", ""))
    routed = [name for name in names if outward in addresses[name]]
    if chosen := routed or (names if wanted else []):
        os.environ["GLOO_SOCKET_IFNAME"] = chosen[0]


def _nccl_takes(interface: str, wanted: str) -> bool:
    """NCCL reads a list of prefixes. `=` before it asks for whole names, and `^` for all others."""
    listed = wanted.removeprefix("^")
    names = listed.removeprefix("=").split(",")
    found = interface in names if listed.startswith("=") else interface.startswith(tuple(names))
    return found != wanted.startswith("^")


def _address_towards(host: str) -> str | None:
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))  # This only looks up the route, and sends nothing.
        return str(probe.getsockname()[0])
    return None
