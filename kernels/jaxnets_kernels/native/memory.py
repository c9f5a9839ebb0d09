"""Gives freed memory back to the system."""

import ctypes
import sys


def trim_heap() -> None:
    """Releases what glibc keeps in each thread's arena, such as the compiler's working memory."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
