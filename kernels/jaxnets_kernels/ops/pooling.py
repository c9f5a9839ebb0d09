"""Max and average pooling in one or two dimensions."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnets_kernels import native
from jaxnets_kernels._backends import Rule
from jaxnets_kernels._maths import keep, typed, widen
from jaxnets_kernels.ops.op import Op
from jaxnets_kernels.ops.windows import (
    Window,
    Windows,
    as_images,
    as_operand,
    image_shape,
    last_axes,
    output_shape,
)

MOST_SLICES = 16  # a longer window is gathered, so that the program does not grow with it


def pool(x: Array, windows: Windows, *, takes_max: bool, backend: str | None = None) -> Array:
    """Takes each window's maximum or mean: `(..., *sizes, channels)` gets new spatial sizes.

    Padding is ignored, and a window that holds only padding gives zeros. The first of equal maxima
    gets the whole gradient, as in Flax and PyTorch.
    """
    axes = last_axes(x, windows)
    return FORWARD(x, axes=axes, windows=windows, takes_max=takes_max, backend=backend)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def masked_max_pool(windows: Windows, x: Array, mask: Array) -> Array:
    """Takes each window's maximum over the places that `mask` keeps, or -inf if it has none."""
    return pool(keep(x, mask, -math.inf), windows, takes_max=True)


@masked_max_pool.defjvp
def _masked_max_pool_jvp(windows: Windows, primals: Any, tangents: Any) -> tuple[Array, Array]:
    x, mask = primals
    raised = keep(x, x != -math.inf, float(jnp.finfo(x.dtype).min))  # to beat a masked place
    over_windows = functools.partial(pool, windows=windows, takes_max=True)
    change = jax.jvp(over_windows, (keep(raised, mask, -math.inf),), (keep(tangents[0], mask),))[1]
    return masked_max_pool(windows, x, mask), change


def _larger(a: Array, b: Array) -> Array:
    """The first of equal values wins, and so does the first NaN, as in `argmax`."""
    return jnp.where((b <= a) | jnp.isnan(a), a, b)


def _pad(x: Array, axis: int, padding: tuple[int, int], takes_max: bool) -> Array:
    """Pads a sum with zeros, and a maximum with -inf behind and copies of the edge in front.

    There, -inf would win a tie and take the gradient.
    """
    before, after = padding
    if takes_max and before and x.shape[axis]:
        edge = lax.slice_in_dim(x, 0, 1, axis=axis)
        x, before = jnp.concatenate([jnp.repeat(edge, before, axis), x], axis), 0
    edges = [(before, after, 0) if d == axis else (0, 0, 0) for d in range(x.ndim)]
    return lax.pad(x, jnp.array(-math.inf if takes_max else 0, x.dtype), edges)


def _by_slices(x: Array, windows: Windows, takes_max: bool) -> Array:
    """Pools one axis at a time, with slices or a gather.

    On CPU, `lax.reduce_window` can lose a NaN, and its gradient is up to 30 times as slow.
    """
    for axis, window in zip(range(x.ndim - 2, -1, -1), windows[::-1], strict=False):
        x = _pad(x, axis, window.padding, takes_max)
        starts, taps = x.shape[axis] - window.taps + 1, range(window.taps)
        if window.taps <= MOST_SLICES:
            slices = (lax.slice_in_dim(x, i, i + starts, window.stride, axis) for i in taps)
            x = functools.reduce(_larger if takes_max else jnp.add, slices)
            continue
        x = jnp.take(x, np.add.outer(np.arange(0, starts, window.stride), taps), axis, mode="clip")
        if takes_max:
            x = jnp.take_along_axis(x, x.argmax(axis + 1, keepdims=True), axis + 1, mode="clip")
        x = x.sum(axis + 1)
    return x


def _by_whole_windows(x: Array, windows: Windows, takes_max: bool) -> Array:
    single = (Window(1, 1, (0, 0)),)
    each = single * (x.ndim - 1 - len(windows)) + windows + single
    taps, strides, padding, *_ = zip(*each, strict=True)
    identity, join = (-math.inf, lax.max) if takes_max else (0, lax.add)
    return lax.reduce_window(x, np.array(identity, x.dtype), join, taps, strides, padding)


def _pool_with(reduce: Rule, x: Array, *, axes: Any, windows: Windows, takes_max: bool) -> Array:
    plane = [size if d in axes[:-1] else 1 for d, size in enumerate(x.shape)]
    count = reduce(jnp.ones(plane, widen(x).dtype), windows, False)
    if not takes_max:
        return (reduce(widen(x), windows, False) / jnp.maximum(count, 1)).astype(x.dtype)
    may_be_empty = any(max(window.padding) >= window.taps for window in windows)
    return keep(reduce(x, windows, True), count > 0 if may_be_empty else None)


_forward = functools.partial(_pool_with, _by_slices)
# For exports: other runtimes have an operator for `reduce_window`, which takes symbolic sizes.
in_whole_windows = functools.partial(_pool_with, _by_whole_windows)


def _tangent(dx: Array, x: Array, **settings: Any) -> Array:
    return jax.jvp(functools.partial(_forward, **settings), (x,), (dx,))[1]


def _backward(x: Array, g: Array, **settings: Any) -> Array:
    return jax.vjp(functools.partial(_forward, **settings), x)[1](g)[0]


def _native_forward(x: Array, *, axes: Any, windows: Windows, takes_max: bool) -> Array:
    shape = output_shape(x, windows, x.shape[-1])
    operands = as_images(x, windows), as_operand(windows)
    result = typed(image_shape(shape, windows))
    y = native.call("pool", operands, result, takes_max=takes_max)
    return y.reshape(shape).astype(x.dtype)


def _native_backward(x: Array, g: Array, *, axes: Any, windows: Windows, takes_max: bool) -> Array:
    images = as_images(x, windows)
    operands = images if takes_max else native.ABSENT, as_operand(windows), as_images(g, windows)
    dx = native.call("pool_backward", operands, typed(images.shape), takes_max=takes_max)
    return dx.reshape(x.shape).astype(x.dtype)


def kernel_is_faster(x: Any, *others: Any, windows: Windows, **settings: Any) -> bool:
    """The kernel needs enough channels to vectorise; more where XLA can reuse window overlaps."""
    overlap = any(window.taps > window.stride for window in windows)
    return x.shape[-1] >= (8 if overlap else 3) and x.size >= 1 << 12


def _op(name: str, reference: Rule, in_cpp: Rule, **options: Any) -> Op:
    kernel = native.implementation(in_cpp, kernel_is_faster)
    return Op(name, reference, [kernel], core_ndim=None, **options)


def _pooled_shape(x: Any, *, windows: Windows, **settings: Any) -> Any:
    return [output_shape(x, windows, x.shape[-1])]


FORWARD = _op(
    "pool", _forward, _native_forward, results_like=in_whole_windows, result_shapes=_pooled_shape
)
BACKWARD = _op("pool_backward", _backward, _native_backward, results_like=lambda x, g, **_: x)
TANGENT = Op(
    "pool_tangent",
    _tangent,
    core_ndim=None,
    result_shapes=lambda dx, x, **settings: _pooled_shape(dx, **settings),
)


@FORWARD.define_jvp
def _jvp(tangents: Any, x: Array, **params: Any) -> Any:
    return FORWARD(x, **params), TANGENT(tangents[0], x, **params)


@TANGENT.define_transpose
def _transpose(g: Array, _: Any, x: Array, **params: Any) -> Any:
    return BACKWARD(x, g, **params)
