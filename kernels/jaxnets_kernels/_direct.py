"""The dense stack's kernel, called on NumPy's own memory instead of through XLA."""

import collections
import ctypes
import math
import os
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxnets_kernels import _backends, _library
from jaxnets_kernels._dense_stack import MOST_WEIGHTS, Step, pack, widths

_FLOAT32 = np.dtype(np.float32)
_LINE = 16  # floats
_FEWEST_KEPT, _MOST_KEPT = 1 << 16, 1 << 25  # floats in a result whose memory is used again
# Fresh memory takes the system about as long to clear as a small network takes to fill it. So the
# last large result that has been let go of is kept, for the whole process.
_spare: collections.deque[np.ndarray] = collections.deque(maxlen=1)


def usable_cores() -> int:
    """Those that this process may run on, which a job scheduler may limit."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _aligned(size: int) -> np.ndarray:
    room = np.empty(size + _LINE, _FLOAT32)
    return room[-room.ctypes.data // 4 % _LINE :][:size]


def empty(shape: tuple[int, ...]) -> np.ndarray:
    """A float32 array for a result."""
    if (size := math.prod(shape)) < _FEWEST_KEPT:
        return np.empty(shape, _FLOAT32)
    try:
        room = _spare.pop()
    except IndexError:
        room = None
    if room is None or not size <= len(room) <= 2 * size:
        room = _aligned(size)
    # Every view of the result keeps `lease` alive: NumPy follows bases only through arrays.
    lease = np.frombuffer(room.data, _FLOAT32, size)
    if len(room) <= _MOST_KEPT:
        weakref.finalize(lease, _spare.append, room)
    return lease.reshape(shape)


def _address(array: Any) -> int:
    """`array.ctypes` is slow beside a small network, but only it serves a read-only array."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))
    except TypeError:
        return array.ctypes.data


class _Stack(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("program", "weights")),
        *((name, ctypes.c_int64) for name in ("steps", "inputs", "outputs", "threads")),
    )


class DirectStack:
    """A dense stack with its weights packed once."""

    @classmethod
    def of(cls, steps: Sequence[Step]) -> "DirectStack | None":
        """None where the kernel cannot serve, or would not be the fastest."""
        arrays, library = jax.tree.leaves(steps), _library.library()
        known = arrays and not any(isinstance(a, jax.core.Tracer) for a in arrays)
        sizes = widths(steps, np.zeros(len(arrays[0]), _FLOAT32)) if known else None
        wanted = _backends.preferred() != "xla" and sum(map(np.size, arrays)) <= MOST_WEIGHTS
        return cls(library, steps, sizes) if library and sizes and wanted else None

    def __init__(self, library: ctypes.CDLL, steps: Sequence[Step], sizes: list[int]) -> None:
        self.inputs, self.outputs = sizes[0], sizes[-1]
        grouped = jax.tree.map(lambda a: np.array(a, _FLOAT32, ndmin=3), steps)
        self._program, (weights,) = pack(np, grouped, self.inputs)
        self._weights = _aligned(len(weights))
        self._weights[:] = weights
        addresses = _address(self._program), _address(self._weights)
        self._stack = _Stack(*addresses, len(steps), self.inputs, self.outputs, usable_cores())
        self._handle = ctypes.addressof(self._stack)
        prototype = ctypes.CFUNCTYPE(ctypes.c_bool, *[ctypes.c_void_p] * 3, ctypes.c_int64)
        self._run = prototype(("jaxnets_dense_stack", library))

    def __call__(self, x: np.ndarray, y: np.ndarray) -> None:
        """Fills `y`, `(..., outputs)`, from `x`, `(..., inputs)`. The kernel trusts the shapes."""
        if not (x.dtype == _FLOAT32 and (flags := x.flags).c_contiguous and flags.aligned):
            x = np.array(x, _FLOAT32, order="C")
        target = y if y.dtype == _FLOAT32 and y.flags.carray else np.empty(y.shape, _FLOAT32)
        rows = x.size // self.inputs
        if rows and not self._run(self._handle, _address(x), _address(target), rows):
            raise MemoryError("no memory for a dense stack's buffers")
        if target is not y:
            y[...] = target
