"""Weights in the layout that the C++ products read. Only `csrc/gemm*.h` know that layout."""

import contextlib
import ctypes
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
from jax import Array

from jaxnets_kernels import _library, _native

LINE = 16  # floats in a cache line
_KNOWN: ContextVar[dict[tuple[int, ...], Array] | None] = ContextVar("packed", default=None)


def aligned(size: int) -> np.ndarray:
    """Room for floats, from the start of a cache line. JAX takes such memory without a copy."""
    room = np.empty(size + LINE, np.float32)
    return room[-room.ctypes.data // 4 % LINE :][:size]


def _size(weight: Any) -> int:
    depth, width = map(ctypes.c_int64, weight.shape[-2:])
    return _library.required().jaxnets_packed_size(depth, width, bool(weight.dtype == np.int8))


def pack(weight: Any, bias: Any = None, scale: Any = None) -> np.ndarray:
    """Now, on the host: a float32 weight `(inputs, outputs)`, or an int8 one and its scale."""
    rows = [a if a is None else np.require(a, np.float32, ["C", "A"]) for a in (bias, scale)]
    packed = aligned(_size(weight))
    arrays = np.require(weight, requirements=["C", "A"]), *rows, packed
    addresses = (ctypes.c_void_p(None if a is None else a.ctypes.data) for a in arrays)
    if not _library.required().jaxnets_pack(*addresses, *map(ctypes.c_int64, weight.shape)):
        raise MemoryError("no memory to pack a weight")
    return packed


def pack_in_program(weight: Array, bias: Array) -> Array:
    """`(groups, size)`, from float32 `(groups, inputs, outputs)` and `(groups, 1, outputs)`."""
    result = _native.typed((len(weight), 1, _size(weight)))
    return _native.call("pack", [weight, bias, _native.ABSENT], result)[:, 0]


@contextlib.contextmanager
def using_packed(entries: Iterable[tuple[Sequence[Any], Array]]) -> Iterator[None]:
    """In this context, `find_packed` knows each entry's arrays, and gives their packed form.

    It knows them by identity. So a layer that changes a weight before its use gets no stale copy.
    """
    token = _KNOWN.set({tuple(map(id, arrays)): packed for arrays, packed in entries})
    try:
        yield
    finally:
        _KNOWN.reset(token)


def find_packed(arrays: Sequence[Any]) -> Array | None:
    return (_KNOWN.get() or {}).get(tuple(map(id, arrays)))
