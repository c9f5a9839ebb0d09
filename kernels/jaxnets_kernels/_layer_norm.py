"""Layer normalisation."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxnets_kernels import _native
from jaxnets_kernels._arguments import compiled, to_float, to_number
from jaxnets_kernels._maths import Axes, sum_to, total, widen
from jaxnets_kernels._op import Op


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    eps: float = 1e-5,
    backend: str | None = None,
) -> Array:
    """`(x - mean) / sqrt(variance + eps) * scale + bias` along the last axis.

    The result has the shape and dtype of `x`. It is computed in float32 or better, to about 1e-6 of
    the row's largest result, from centred values, so a large offset costs no accuracy.

    Args:
        x: `(..., width)`.
        scale: `(width,)`, or None for ones. It may be float32 where `x` is narrower.
        bias: `(width,)`, or None for zeros.
        eps: Added to the variance.
        backend: `"xla"`, `"native"`, or None for the fastest. There is no `"pallas"` kernel.

    >>> layer_norm(jnp.array([40000.0, 40002.0]), None, None, eps=0)
    Array([-1.,  1.], dtype=float32)
    """
    return _checked(x, scale, bias, eps=to_number("eps", eps, 0, math.inf), backend=backend)


@compiled("eps")
def _checked(x: ArrayLike, scale: Any, bias: Any, *, eps: float, backend: str | None) -> Array:
    x = to_float("x", x)
    if x.ndim == 0:
        raise ValueError("x: expected shape (..., width), got ()")
    leading, shape, dtype = range(x.ndim - 1), x.shape[-1:], widen(x).dtype

    def row(name: str, values: ArrayLike | None, default: float) -> Array:
        values = jnp.full(shape, default) if values is None else to_float(name, values)
        if values.shape != shape:
            raise ValueError(f"{name}: expected shape {shape}, the width of x, got {values.shape}")
        return jnp.expand_dims(values.astype(dtype), leading)

    rows = row("scale", scale, 1.0), row("bias", bias, 0.0)
    return FORWARD(x, *rows, axes=(x.ndim - 1,), eps=eps, backend=backend)


def _forward(x: Array, scale: Array, bias: Array, *, axes: Axes, eps: float) -> Array:
    def average(values: Array) -> Array:
        return total(values, axes) / x.shape[-1]

    centred = widen(x) - lax.stop_gradient(average(widen(x)))
    centred -= average(centred)  # what the first mean lost to rounding
    return (centred * lax.rsqrt(average(centred**2) + eps) * scale + bias).astype(x.dtype)


def _backward(x: Array, scale: Array, g: Array, **settings: Any) -> Any:
    return jax.vjp(lambda *args: _forward(*args, **settings), x, scale, jnp.zeros_like(scale))[1](g)


def _tangent(
    dx: Array, dscale: Array, dbias: Array, x: Array, scale: Array, **settings: Any
) -> Any:
    operands = x, scale, jnp.zeros_like(dbias)
    return jax.jvp(lambda *args: _forward(*args, **settings), operands, (dx, dscale, dbias))[1]


def _grouped(x: Array, *rows: Array) -> tuple[tuple[int, ...], int, list[Array]]:
    """As the kernels take them: x is (groups, rows, width), and each group has its own scale."""
    shape = (*_native.group_shape(x, *rows, whole=1), x.shape[-1])
    arrays = [x, *(jnp.broadcast_to(row, shape) for row in rows)]
    arrays = [a.reshape(math.prod(shape[:-1]), -1, shape[-1]) for a in arrays]
    # A chunk's rows are added one after another; small chunks keep the sums accurate and the
    # threads busy, and large ones keep the partial sums few.
    count = arrays[0].shape[1]
    return shape, min(count, max(16, min(64, count // 16))), arrays


def _native_forward(x: Array, scale: Array, bias: Array, *, axes: Axes, eps: float) -> Any:
    _, chunk_rows, arrays = _grouped(x, scale, bias)
    result = _native.typed(x.shape, x.dtype)
    return _native.call("layer_norm", arrays, result, chunk_rows=chunk_rows, eps=eps)


def _native_backward(x: Array, scale: Array, g: Array, *, axes: Axes, eps: float) -> Any:
    shape, chunk_rows, arrays = _grouped(x, scale)
    groups, count, width = arrays[0].shape
    partial = _native.typed((groups, -(-count // chunk_rows), width))
    results = _native.typed(x.shape, x.dtype), partial, partial
    dx, *sums = _native.call(
        "layer_norm_backward", [*arrays, g], results, chunk_rows=chunk_rows, eps=eps
    )
    if count > chunk_rows:
        sums = [_native.reduction("sum")(part, axes=(1,)) for part in sums]
    return dx, *(sum_to(part.reshape(shape), scale.shape) for part in sums)


FORWARD = Op("layer_norm", _forward, {"native": _native_forward}, broadcasts=[1, 2], whole=1)
BACKWARD = Op("layer_norm_backward", _backward, {"native": _native_backward}, whole=1, merge=total)
TANGENT = Op("layer_norm_tangent", _tangent, whole=1)


@FORWARD.define_jvp
def _jvp(tangents: Any, x: Array, scale: Array, bias: Array, **params: Any) -> Any:
    # `vmap` may have batched only one of scale and bias; their gradients come in one shape.
    dx, *rows = tangents
    dscale, dbias, wide_scale, _ = jnp.broadcast_arrays(*rows, scale, bias)
    return FORWARD(x, scale, bias, **params), TANGENT(dx, dscale, dbias, x, wide_scale, **params)


@TANGENT.define_transpose
def _transpose(g: Array, *operands: Any, **params: Any) -> Any:
    return BACKWARD(*operands[3:], g, **params)
