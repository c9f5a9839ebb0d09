"""The dense stack's kernel, called on NumPy's own memory instead of through XLA."""

import collections
import ctypes
import math
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxnets_kernels import native
from jaxnets_kernels._arguments import is_traced
from jaxnets_kernels.native import library
from jaxnets_kernels.ops.dense_stack import Step, is_stack, lay_out, widths
from jaxnets_kernels.ops.packing import aligned, pack

_MOST_WEIGHTS = 1 << 21  # beyond this, a layer at a time is faster even through XLA
_FLOAT32 = np.dtype(np.float32)
# The range of sizes, in floats, of the results whose memory is reused.
_FEWEST_REUSED, _MOST_REUSED = 1 << 16, 1 << 25
# The system takes about as long to zero fresh memory as a small network takes to fill it. So the
# buffer of the last large result that was freed is kept for reuse, one for the whole process.
_spare: collections.deque[np.ndarray] = collections.deque(maxlen=1)


def empty(shape: tuple[int, ...]) -> np.ndarray:
    """Returns an uninitialised float32 array, in a reused buffer if it is large."""
    if (size := math.prod(shape)) < _FEWEST_REUSED:
        return np.empty(shape, _FLOAT32)
    try:
        buffer = _spare.pop()
    except IndexError:
        buffer = None
    if buffer is None or not size <= len(buffer) <= 2 * size:
        buffer = aligned(size)
    # Every view of the result keeps `lease` alive: NumPy follows bases only through arrays.
    lease = np.frombuffer(buffer.data, _FLOAT32, size)
    if len(buffer) <= _MOST_REUSED:
        weakref.finalize(lease, _spare.append, buffer)
    return lease.reshape(shape)


def _address(array: Any) -> int:
    """Returns the data's address. `array.ctypes` is slow, so only read-only arrays use it."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))
    except TypeError:
        return array.ctypes.data


class _Stack(ctypes.Structure):
    """Mirrors `Stack` in `csrc/direct.cc`."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("program", "weights")),
        *((name, ctypes.c_int64) for name in ("floats", "steps", "inputs", "outputs")),
    )


class DirectStack:
    """A dense stack with its weights packed once."""

    @classmethod
    def of(cls, steps: Sequence[Step]) -> "DirectStack | None":
        """Returns the stack, or None where the kernel cannot run it or would not be the fastest."""
        arrays = jax.tree.leaves(steps)
        known = arrays and not is_traced(arrays)
        sizes = widths(steps, np.zeros(len(arrays[0]), _FLOAT32)) if known else None
        wanted = native.is_in_use() and is_stack(steps, _MOST_WEIGHTS)
        return cls(steps, sizes) if sizes and wanted else None

    def __init__(self, steps: Sequence[Step], sizes: list[int]) -> None:
        self.inputs, self.outputs = sizes[0], sizes[-1]
        grouped = jax.tree.map(lambda a: np.array(a, _FLOAT32, ndmin=3), steps)
        self._program, (weights,) = lay_out(
            np, grouped, self.inputs, lambda weight, bias: pack(weight[0], bias)[None]
        )
        self._weights = aligned(len(weights))
        self._weights[:] = weights
        addresses = _address(self._program), _address(self._weights)
        self._stack = _Stack(*addresses, len(weights), len(steps), self.inputs, self.outputs)
        self._handle = ctypes.addressof(self._stack)
        prototype = ctypes.CFUNCTYPE(ctypes.c_bool, *[ctypes.c_void_p] * 3, ctypes.c_int64)
        self._run = prototype(("jaxnets_dense_stack", library.required()))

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
