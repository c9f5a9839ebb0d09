"""Weights in the layout that the C++ products read. Only `csrc/gemm*.h` know that layout."""

import ctypes
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets_kernels import native
from jaxnets_kernels._arguments import is_traced
from jaxnets_kernels._backends import Implementation, always
from jaxnets_kernels.native import library
from jaxnets_kernels.ops.op import Op

LINE = 16  # floats in a cache line


def aligned(size: int) -> np.ndarray:
    """Returns an empty float32 array aligned to a cache line, which JAX takes without a copy."""
    buffer = np.empty(size + LINE, np.float32)
    return buffer[-buffer.ctypes.data // 4 % LINE :][:size]


def _shape(weight: Any, transposed: bool) -> Iterator[Any]:
    return map(ctypes.c_int64, weight.shape[-2:][:: -1 if transposed else 1])


def _size(weight: Any, transposed: bool) -> int:
    is_int8 = bool(weight.dtype == np.int8)
    return library.required().jaxnets_packed_size(*_shape(weight, transposed), is_int8)


def pack(weight: Any, bias: Any = None, scale: Any = None, *, transposed: bool = False) -> Any:
    """Packs a float32 weight `(inputs, outputs)`, or an int8 one and its scale, for the kernel.

    A `transposed` weight is `(outputs, inputs)`, with no bias. Traced arrays are packed when their
    program runs, and concrete ones immediately, on the host.
    """
    traced = is_traced((weight, bias, scale))
    weight = weight if traced else np.asarray(weight)
    if transposed and scale is not None:
        weight, transposed = weight.T, False
    if traced:
        rows, form = jax.tree.flatten([a if a is None else a[None] for a in (bias, scale)])
        return PACK(weight, *rows, axes=(0, 1), form=form, transposed=transposed, backend=None)[0]
    rows = [a if a is None else np.require(a, np.float32, ["C", "A"]) for a in (bias, scale)]
    packed = aligned(_size(weight, transposed))
    arrays = np.require(weight, requirements=["C", "A"]), *rows, packed
    addresses = (ctypes.c_void_p(None if a is None else a.ctypes.data) for a in arrays)
    if not library.required().jaxnets_pack(*addresses, *_shape(weight, transposed), transposed):
        raise MemoryError("no memory to pack a weight")
    return packed


def pack_groups(weight: Array, bias: Any, scale: Any = None, transposed: bool = False) -> Array:
    """Packs weights `(groups, inputs, outputs)` and rows `(groups, 1, outputs)` in C++.

    The result is `(groups, size)`.
    """
    rows = [native.ABSENT if row is None else row for row in (bias, scale)]
    result = native.typed((len(weight), 1, _size(weight, transposed)))
    return native.call("pack", [weight, *rows], result, transposed=transposed)[:, 0]


def _placeholder(weight: Array, *rows: Array, axes: Any, form: Any, transposed: bool) -> Array:
    """Returns NaNs: where the C++ kernels do not run, no product reads the packed weights."""
    return jnp.full((*weight.shape[:-2], 1, _size(weight, transposed)), jnp.nan, jnp.float32)


def _native_pack(weight: Array, *rows: Array, axes: Any, form: Any, transposed: bool) -> Array:
    matrices, *flat = (a.reshape(-1, *a.shape[-2:]) for a in (weight, *rows))
    bias, scale = jax.tree.unflatten(form, flat)
    return pack_groups(matrices, bias, scale, transposed).reshape(*weight.shape[:-2], 1, -1)


_KERNEL = Implementation(native.BACKEND, _native_pack, lambda *a, **k: None, always)
PACK = Op("pack", _placeholder, [_KERNEL], core_ndim=2)
