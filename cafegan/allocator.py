"""How a command's process manages its memory. Commands set this, and imports never do."""

import atexit
import ctypes
import gc
import platform

M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """glibc maps and unmaps each large tensor, and page faults then take half of a CPU step."""
    if platform.system() == "Linux" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
        libc.mallopt(M_ARENA_MAX, 1)  # Other threads' arenas would map large tensors regardless.


def collect_garbage_seldom() -> None:
    """Walking all of torch's objects takes seconds, during its imports and again at the exit."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
    atexit.register(gc.freeze)
