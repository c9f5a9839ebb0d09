"""Keeps a training process from paying for its memory again at every step."""

import ctypes
import platform

# glibc's M_TRIM_THRESHOLD, M_MMAP_MAX and M_ARENA_MAX. Only its first arena can hold a block of
# more than 64 MB, so every thread has to use that one.
_SETTINGS = {-1: 2**31 - 1, -4: 0, -8: 1}


def keep_freed_memory() -> None:
    """Call this before JAX starts its threads. It holds for the whole process.

    On CPU, XLA frees a step's working memory when the step ends, and glibc hands a large block
    straight back to the system. The page faults then take a quarter of a transformer's next step.
    """
    if platform.libc_ver()[0] == "glibc":
        for setting, value in _SETTINGS.items():
            ctypes.CDLL(None).mallopt(setting, value)
