"""The dense stack's kernel, called on NumPy's own memory instead of through XLA."""

import collections
import math
import weakref

import numpy as np

from jaxnets_kernels.native.direct import StackKernel, aligned
from jaxnets_kernels.ops.dense_stack import PackedStack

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


class DirectStack(StackKernel):
    """Runs a packed stack: `stack(x, y)` fills `y`, `(..., outputs)`, from `x`, `(..., inputs)`."""

    def __init__(self, stack: PackedStack) -> None:
        program, rounds = stack.program, stack.program.format == "bfloat16"
        super().__init__(program.codes(), np.asarray(stack.data), program.inputs, rounds)
