"""glibc's allocator, told to keep the memory that tensors free."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """By default each large tensor is mapped and unmapped, and page faults take half of a CPU step.

    This changes the whole process, so commands call it and imports never do.
    """
    if platform.system() == "Linux" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
        libc.mallopt(M_ARENA_MAX, 1)  # Other threads' arenas would map large tensors regardless.
