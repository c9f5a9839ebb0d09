"""Host memory: aligned and reused buffers, and giving freed memory back to the system."""

import collections
import ctypes
import math
import sys
import weakref
from typing import Any

import numpy as np

_FLOAT32 = np.dtype(np.float32)
# The range of sizes, in floats, of the results whose memory is reused.
_FEWEST_REUSED, _MOST_REUSED = 1 << 16, 1 << 25
# The system takes about as long to zero fresh memory as a small network takes to fill it. So the
# buffer of the last large result that was freed is kept for reuse, one for the whole process.
_spare: collections.deque[np.ndarray] = collections.deque(maxlen=1)


def aligned_empty(shape: int | tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
    """Returns an uninitialised array aligned to a cache line, which JAX takes without a copy."""
    size = math.prod(shape if isinstance(shape, tuple) else [shape]) * np.dtype(dtype).itemsize
    buffer = np.empty(size + 64, np.uint8)
    return buffer[-buffer.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def empty(shape: tuple[int, ...]) -> np.ndarray:
    """Returns an uninitialised float32 array, in a reused buffer if it is large."""
    if (size := math.prod(shape)) < _FEWEST_REUSED:
        return np.empty(shape, _FLOAT32)
    try:
        buffer = _spare.pop()
    except IndexError:
        buffer = None
    if buffer is None or not size <= len(buffer) <= 2 * size:
        buffer = aligned_empty(size)
    # Every view of the result keeps `lease` alive: NumPy follows bases only through arrays.
    lease = np.frombuffer(buffer.data, _FLOAT32, size)
    if len(buffer) <= _MOST_REUSED:
        weakref.finalize(lease, _spare.append, buffer)
    return lease.reshape(shape)


def trim_heap() -> None:
    """Releases what glibc keeps in each thread's arena, such as the compiler's working memory."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
