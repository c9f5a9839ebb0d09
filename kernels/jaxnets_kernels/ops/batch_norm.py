"""Batch normalisation in training, with the activation after it, for `jaxnets.layers`.

The ops share `statistics`, `(..., 3 * channels)`: the rounded mean (`mean_hi`), its rounding error
(`mean_lo`) and the variance. With the mean in two parts, a large offset costs no accuracy.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnets_kernels import native
from jaxnets_kernels._backends import Rule
from jaxnets_kernels._maths import Axes, keep, total, typed, widen
from jaxnets_kernels.ops.activations import FUSED_IN_TRAINING, activate, code_of
from jaxnets_kernels.ops.op import Op, same_shape


@jax.jit(static_argnames=("eps", "activation", "slope", "axis_names", "backend"), inline=True)
def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mask: Array | None = None,
    *,
    eps: float,
    activation: str = "linear",
    slope: float = 0.0,
    axis_names: Axes = (),
    backend: str | None = None,
) -> tuple[Array, Array, Array]:
    """Returns the result, and the mean and the variance of each channel over all other axes.

    Args:
        x: `(..., channels)`.
        scale: `(channels,)`.
        bias: `(channels,)`.
        mask: Booleans `(...)`. Masked vectors are left out of the statistics, and give zeros.
        eps: Added to the variance.
        activation: One of `FUSED_IN_TRAINING`.
        slope: The activation's slope.
        axis_names: Axes of `vmap` or `shard_map` that the batch also runs along.
        backend: As for every op.
    """
    assert activation in FUSED_IN_TRAINING
    axes = tuple(range(x.ndim - 1))
    rows = [jnp.expand_dims(a.astype(widen(x).dtype), axes) for a in (scale, bias)]
    run: Rule = _forward if axis_names else functools.partial(FORWARD, backend=backend)
    settings = {"axes": axes + axis_names, "eps": eps, "activation": activation, "slope": slope}
    y, statistics = run(x, *rows, None if mask is None else mask[..., None], **settings)
    mean_hi, mean_lo, variance = jnp.split(statistics.squeeze(range(statistics.ndim - 1)), 3)
    return y, mean_hi + mean_lo, variance


def _average(values: Array, mask: Array | None, axes: Axes) -> Array:
    rows = math.prod(values.shape[axis] for axis in axes if isinstance(axis, int))
    count = total(
        jnp.full((1,) * values.ndim, rows) if mask is None else mask.astype("int32"), axes
    )
    return total(keep(values, mask), axes) / jnp.maximum(count, 1).astype(values.dtype)


def _centred(x: Array, statistics: Array, mask: Array | None) -> Array:
    mean_hi, mean_lo, _ = jnp.split(statistics, 3, -1)
    return keep(widen(x) - mean_hi - mean_lo, mask)


def _normalized(x: Array, statistics: Array, mask: Array | None, eps: float) -> tuple[Array, Array]:
    """Returns `x` with mean 0 and variance 1, and the inverse standard deviation."""
    inverse = lax.rsqrt(statistics[..., 2 * x.shape[-1] :] + eps)
    return _centred(x, statistics, mask) * inverse, inverse


def _forward(
    x: Array,
    scale: Array,
    bias: Array,
    mask: Array | None = None,
    *,
    axes: Axes,
    eps: float,
    activation: str,
    slope: float,
) -> tuple[Array, Array]:
    mean_hi = _average(lax.stop_gradient(widen(x)), mask, axes)
    # The `where` forces the mean to be rounded, as in `layer_norm.py`.
    mean_hi = jnp.where(jnp.isnan(mean_hi), 0, mean_hi)
    centred = keep(widen(x) - mean_hi, mask)
    mean_lo = _average(centred, mask, axes)
    statistics = jnp.concatenate(
        [mean_hi, mean_lo, _average((centred - mean_lo) ** 2, mask, axes)], -1
    )
    y = activate(_normalized(x, statistics, mask, eps)[0] * scale + bias, activation, slope)
    return keep(y, mask).astype(x.dtype), statistics


def _linearized(
    x: Array,
    scale: Array,
    bias: Array,
    statistics: Array,
    mask: Array | None = None,
    *,
    axes: Axes,
    eps: float,
    activation: str,
    slope: float,
) -> tuple[Array, Rule, Rule]:
    """Returns the normalised `x` and two linear maps.

    The first map is the derivative of `normalised * scale` with respect to `x`, and the second is
    the activation's derivative. Each is its own transpose, so they serve forward and reverse mode.
    """
    normal, inverse = _normalized(x, statistics, mask, eps)

    def through_norm(v: Array) -> Array:
        v = keep(v, mask)
        v = v - _average(v, mask, axes) - normal * _average(v * normal, mask, axes)
        return keep(v * (scale * inverse), mask)

    def through_activation(v: Array) -> Array:
        function = functools.partial(activate, name=activation, slope=slope)
        return keep(jax.jvp(function, (normal * scale + bias,), (v,))[1], mask)

    return normal, through_norm, through_activation


def _tangent(dx: Array, dscale: Array, dbias: Array, *operands: Array, **settings: Any) -> Array:
    normal, through_norm, through_activation = _linearized(*operands, **settings)
    return through_activation(through_norm(widen(dx)) + normal * dscale + dbias).astype(dx.dtype)


def _backward(g: Array, *operands: Array, **settings: Any) -> tuple[Array, Array, Array]:
    normal, through_norm, through_activation = _linearized(*operands, **settings)
    d_affine, axes = through_activation(widen(g)), settings["axes"]
    return (
        through_norm(d_affine).astype(g.dtype),
        total(d_affine * normal, axes),
        total(d_affine, axes),
    )


def _call(
    name: str, operands: Any, widths: list[int], axes: Any, activation: str, **numbers: Any
) -> Any:
    """Calls a kernel that returns an array like the first operand, and a row for each width."""
    x = operands[0]

    def run(*arrays: Array) -> Any:
        results = [typed(arrays[0].shape), *(typed([width]) for width in widths)]
        return native.call(name, arrays, results, activation=code_of(activation), **numbers)

    leading = x.shape[: axes[0]]  # the axes that `vmap` has added
    batches = (widen(a).reshape(math.prod(leading), -1, a.shape[-1]) for a in operands)
    first, *rows = native.sequential_vmap(run)(*batches)
    rows = [row.reshape(*leading, *(1 for _ in axes), -1) for row in rows]
    return first.reshape(x.shape).astype(x.dtype), *rows


def _native_forward(x: Array, *others: Array, **settings: Any) -> Any:
    return _call("batch_norm", [x, *others], [3 * x.shape[-1]], **settings)


def _native_backward(g: Array, *others: Array, **settings: Any) -> Any:
    return _call("batch_norm_backward", [g, *others], [g.shape[-1]] * 2, **settings)


def _is_faster(x: Any, *others: Any, axes: Any, **settings: Any) -> bool:
    """The kernel is vectorised along the channels, so it needs a few of them."""
    return bool(axes) and x.shape[-1] >= 3 and math.prod(x.shape[axes[0] :]) >= 256


def _op(name: str, reference: Rule, in_cpp: Rule, **options: Any) -> Op:
    return Op(name, reference, [native.implementation(in_cpp, _is_faster)], core_ndim=1, **options)


FORWARD = _op("batch_norm", _forward, _native_forward)
BACKWARD = _op("batch_norm_backward", _backward, _native_backward)
TANGENT = Op("batch_norm_tangent", _tangent, core_ndim=1, result_shapes=same_shape)


@FORWARD.define_jvp
def _jvp(
    tangents: Any, x: Array, scale: Array, bias: Array, mask: Any = None, **params: Any
) -> Any:
    y, statistics = FORWARD(x, scale, bias, mask, **params)
    dx, axes = keep(widen(tangents[0]), mask), params["axes"]
    d_mean = _average(dx, mask, axes)
    d_variance = 2 * _average(_centred(x, statistics, mask) * dx, mask, axes)
    d_statistics = jnp.concatenate([jnp.zeros_like(d_mean), d_mean, d_variance], -1)
    dy = TANGENT(*tangents[:3], x, scale, bias, statistics, mask, **params)
    return (y, statistics), (dy, d_statistics)


@TANGENT.define_transpose
def _transpose(g: Array, *operands: Any, **params: Any) -> Any:
    return BACKWARD(g, *operands[3:], **params)
