"""Layer normalisation, and RMS normalisation, which neither centres nor shifts."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxnets_kernels import native, pallas
from jaxnets_kernels._arguments import compiled, to_float, to_number
from jaxnets_kernels._backends import Rule, never
from jaxnets_kernels._maths import Axes, count, group_shape, sum_to, total, typed, widen
from jaxnets_kernels.ops.factors import along_last_axis
from jaxnets_kernels.ops.op import Op, same_shape


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    eps: float = 1e-5,
    backend: str | None = None,
) -> Array:
    """Returns `(x - mean) / sqrt(variance + eps) * scale + bias` along the last axis.

    `x` is `(..., width)`, and the result has its shape and dtype. `scale` and `bias` are
    `(width,)`, or None for ones and zeros; they may be float32 where `x` has a narrower dtype.
    `backend` is `"xla"`, `"native"`, `"pallas"`, or None for the fastest.

    The result is computed in float32 or better, to about 1e-6 of the row's largest result. The
    variance is taken from centred values, so a large offset costs no accuracy.

    >>> layer_norm(jnp.array([40000.0, 40002.0]), None, None, eps=0)
    Array([-1.,  1.], dtype=float32)
    """
    eps = to_number("eps", eps, 0, math.inf)
    return normalize(x, scale, bias, eps=eps, centre=True, backend=backend)


def rms_norm(
    x: ArrayLike, scale: ArrayLike | None, *, eps: float = 1e-5, backend: str | None = None
) -> Array:
    """Returns `x / sqrt(mean(x**2) + eps) * scale` along the last axis.

    `x` is `(..., width)`, and the result has its shape and dtype. `scale` is `(width,)`, or None
    for ones. The back ends and the accuracy are those of `layer_norm`.
    """
    eps = to_number("eps", eps, 0, math.inf)
    return normalize(x, scale, None, eps=eps, centre=False, backend=backend)


@compiled("eps", "centre", by_rows=True)
def normalize(x: ArrayLike, scale: Any, bias: Any, **params: Any) -> Array:
    """Computes `layer_norm`, or without `centre`, `rms_norm` plus the bias."""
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
    return FORWARD(x, *rows, axes=(x.ndim - 1,), **params)


def _forward(x: Array, scale: Array, bias: Array, *, axes: Axes, eps: float, centre: bool) -> Array:
    def average(values: Array) -> Array:
        return total(values, axes) / count(x, axes)

    wide = widen(x)
    if centre:
        # The `where` forces the mean to be rounded. XLA could otherwise fold its division into a
        # multiply-add in some of its fusions only, and they would centre `x` differently.
        rough_mean = lax.stop_gradient(average(wide))
        wide -= jnp.where(jnp.isnan(rough_mean), 0, rough_mean)
        wide -= average(wide)  # what the first mean lost to rounding
    return (wide * lax.rsqrt(average(wide**2) + eps) * scale + bias).astype(x.dtype)


def _backward(x: Array, scale: Array, g: Array, **settings: Any) -> Any:
    return jax.vjp(lambda *args: _forward(*args, **settings), x, scale, jnp.zeros_like(scale))[1](g)


def _tangent(
    dx: Array, dscale: Array, dbias: Array, x: Array, scale: Array, **settings: Any
) -> Any:
    operands = x, scale, jnp.zeros_like(dbias)
    return jax.jvp(lambda *args: _forward(*args, **settings), operands, (dx, dscale, dbias))[1]


def _in_groups(kernel: Rule, rows: int) -> Rule:
    """Wraps a kernel that takes `x` as `(groups, rows, width)`, then `rows` parameter vectors.

    Each vector is `(groups, 1, width)`. There is one group unless `vmap` has batched a vector.
    """

    def run(x: Array, *others: Array, axes: Axes, **settings: Any) -> Any:
        vectors, width = others[:rows], x.shape[-1]
        shape = (*group_shape(x, *vectors, core_ndim=1), width)
        arrays = [x, *(jnp.broadcast_to(vector, shape) for vector in vectors), *others[rows:]]
        grouped = (array.reshape(math.prod(shape[:-1]), -1, width) for array in arrays)
        first, *sums = jax.tree.leaves(kernel(*grouped, **settings))
        return first.reshape(x.shape), *(sum_to(s.reshape(shape), vectors[0].shape) for s in sums)

    return run


def _chunk_rows(rows: int) -> int:
    """Returns how many rows share one partial sum of the parameters' gradients.

    Small chunks keep the sums accurate and all threads busy; large ones leave fewer to add up.
    """
    return min(rows, max(16, min(64, rows // 16)))


def _native_forward(x: Array, scale: Array, bias: Array, **settings: Any) -> Any:
    result, chunk_rows = typed(x.shape, x.dtype), _chunk_rows(x.shape[1])
    return native.call("layer_norm", [x, scale, bias], result, chunk_rows=chunk_rows, **settings)


def _native_backward(x: Array, scale: Array, g: Array, **settings: Any) -> Any:
    groups, rows, width = x.shape
    chunk_rows = _chunk_rows(rows)
    partial = typed((groups, -(-rows // chunk_rows), width))
    results = typed(x.shape, x.dtype), partial, partial
    dx, *sums = native.call(
        "layer_norm_backward", [x, scale, g], results, chunk_rows=chunk_rows, **settings
    )
    if rows > chunk_rows:
        sums = [native.reduction("sum")(part, axes=(1,)) for part in sums]
    return dx, *sums


def _op(name: str, reference: Rule, in_cpp: Rule, vectors: int, **options: Any) -> Op:
    # On a GPU, XLA fuses a norm with its neighbours, so the kernel runs only when asked for.
    on_cuda = pallas.implementation(name, never, "norms")
    implementations = [
        native.implementation(_in_groups(in_cpp, vectors)),
        dataclasses.replace(on_cuda, run=_in_groups(on_cuda.run, vectors)),
    ]
    return Op(name, reference, implementations, core_ndim=1, **options)


FORWARD = _op(
    "layer_norm",
    _forward,
    _native_forward,
    vectors=2,
    broadcasts=[1, 2],
    factors=along_last_axis(results=1),
    result_shapes=same_shape,
)
BACKWARD = _op(
    "layer_norm_backward",
    _backward,
    _native_backward,
    vectors=1,
    factors=along_last_axis(results=3),
    merge=total,
    results_like=lambda x, scale, g, **settings: (x, scale, scale),
)
TANGENT = Op("layer_norm_tangent", _tangent, core_ndim=1, result_shapes=same_shape)


@FORWARD.define_jvp
def _jvp(tangents: Any, x: Array, scale: Array, bias: Array, **params: Any) -> Any:
    # `vmap` may have batched only one of scale and bias; their gradients come in one shape.
    dx, *rows = tangents
    dscale, dbias, wide_scale, _ = jnp.broadcast_arrays(*rows, scale, bias)
    return FORWARD(x, scale, bias, **params), TANGENT(dx, dscale, dbias, x, wide_scale, **params)


@TANGENT.define_transpose
def _transpose(g: Array, *operands: Any, **params: Any) -> Any:
    return BACKWARD(*operands[3:], g, **params)
