"""Runs kernels on NumPy's own memory, with no call to JAX. `csrc/direct.cc` is the other side.

The GIL is released while a kernel runs.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxnets_kernels.native import library

_FLOAT32 = np.dtype(np.float32)


class _Array(ctypes.Structure):
    """Mirrors `Array` in `csrc/call.h`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int),
        ("dims", ctypes.POINTER(ctypes.c_int64)),
        ("rank", ctypes.c_int),
        ("elements", ctypes.c_int64),
    )


def _describe(array: np.ndarray) -> _Array:
    dtype = 0 if array.dtype == _FLOAT32 else {2: 1, 4: 2, 1: 3}[array.itemsize]
    last = sum((size - 1) * step for size, step in zip(array.shape, array.strides, strict=True))
    span = last // array.itemsize + 1 if array.size else 0
    dims = (ctypes.c_int64 * array.ndim)(*array.shape)
    return _Array(array.ctypes.data, dtype, dims, array.ndim, span)


def run(
    kernel: str, operands: Sequence[np.ndarray], results: Sequence[np.ndarray], **numbers: float
) -> None:
    """Calls a kernel, which fills `results`. It trusts the arrays' shapes, dtypes and strides."""
    described = [_describe(array) for array in (*operands, *results)]
    arrays = (_Array * len(described))(*described)
    names, values = library.attributes(numbers)
    arguments = arrays, len(operands), len(results), names.encode(), values.ctypes
    if not library.required().jaxnets_run(kernel.encode(), *arguments):
        raise MemoryError(f"no memory for the buffers of the kernel {kernel}")


def run_on_matrix(
    kernel: str,
    matrix: np.ndarray,
    others: Sequence[np.ndarray],
    results: Sequence[np.ndarray],
    **numbers: float,
) -> None:
    """Like `run`, for a kernel whose first operand is a `Strided` matrix of `csrc/packing.h`.

    The matrix is read in place if either its rows or its columns are consecutive in memory.
    """
    size = matrix.itemsize
    if size not in matrix.strides or any(step < 0 or step % size for step in matrix.strides):
        matrix = matrix.copy()
    transposed = matrix.strides[1] != size
    numbers |= {"depth": len(matrix), "width": matrix.shape[1], "transposed": transposed}
    run(kernel, [matrix, *others], results, stride=matrix.strides[transposed] // size, **numbers)


def _address(array: Any) -> int:
    """Returns the data's address. `array.ctypes` is slow, so only read-only arrays use it."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))
    except TypeError:
        return array.ctypes.data


class _Stack(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("program", "weights")),
        *((name, ctypes.c_int64) for name in ("floats", "steps", "inputs", "outputs", "rounds")),
    )


class StackKernel:
    """The kernel `dense_stack` with a program and weights. A call costs less than one of `run`."""

    def __init__(self, program: np.ndarray, weights: np.ndarray, inputs: int, rounds: bool) -> None:
        self.inputs, self.outputs = inputs, int(program[-1, 1])
        self._arrays = program, weights  # keeps them alive
        addresses = map(_address, self._arrays)
        self._stack = _Stack(
            *addresses, weights.size, len(program), self.inputs, self.outputs, rounds
        )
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
