"""Sum, mean, maximum and log-sum-exp."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxnets_kernels import native, pallas
from jaxnets_kernels._arguments import Axis, compiled, to_axes, to_float, to_mask, to_real
from jaxnets_kernels._backends import INTERNAL, never
from jaxnets_kernels._maths import Axes, keep, lowest, peak, total, widen
from jaxnets_kernels.ops.op import Op
from jaxnets_kernels.ops.softmax import SOFTMAX


@compiled("axis", "keepdims")
def sum(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    backend: str | None = None,
) -> Array:
    """Returns the sum of `x` over `axis`, in the dtype that `jnp.sum` gives.

    `x` has any shape, and the result has that shape without the reduced axes.

    - `axis` is one axis, several, or None for all.
    - `keepdims` keeps the reduced axes, with size 1.
    - `where` is boolean and broadcasts to `x`. Entries where it is False are left out.
    - `backend` is `"xla"`, `"native"`, `"pallas"`, or None for the fastest.

    The sum is accumulated in float32 or better, to about 1e-6 of `sum(abs(x))`. That is the
    accuracy of NumPy's pairwise sum, and it holds along any axis.

    >>> sum(jnp.ones((2, 3)), axis=0)
    Array([2., 2., 2.], dtype=float32)
    """
    x = jnp.asarray(x)
    axes = to_axes(axis, x)
    result = SUM(x, to_mask("where", where, x.shape), axes=axes, backend=backend)
    return _finish(result, x, axes, keepdims)


@compiled("axis", "keepdims")
def mean(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    backend: str | None = None,
) -> Array:
    """Returns the mean of `x` over `axis`, or NaN where there are no entries.

    The arguments and the result's shape are those of `sum`. Integers are converted to floats. The
    mean is accumulated in float32 or better, to about 1e-6 of `mean(abs(x))`.
    """
    x = jnp.asarray(x) if jnp.iscomplexobj(x) else to_float("x", x)
    axes, mask = to_axes(axis, x), to_mask("where", where, x.shape)
    result = SUM(x, mask, axes=axes, backend=backend)
    repeats = math.prod(x.shape[a] for a in axes if mask is None or mask.shape[a] == 1)
    count = jnp.asarray(repeats * 1.0, result.dtype)
    if mask is not None:
        count *= total(mask, axes).astype(result.dtype)
    return _finish(result / count, x, axes, keepdims)


@compiled("axis", "keepdims")
def max(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    backend: str | None = None,
) -> Array:
    """Returns the exact maximum of `x` over `axis`, in the dtype of `x`.

    The arguments and the result's shape are those of `sum`. The result is NaN if any entry is. If
    `where` keeps no entry, the result is -inf, or the dtype's lowest integer. Tied maxima share the
    gradient equally.
    """
    x = to_real("x", x)
    axes = to_axes(axis, x)
    if where is None and any(x.shape[a] == 0 for a in axes):
        raise ValueError(f"x: expected entries along axes {axes} to take a max of, got {x.shape}")
    result = MAX(x, to_mask("where", where, x.shape), axes=axes, backend=backend)
    return _finish(result, x, axes, keepdims)


@compiled("axis", "keepdims")
def logsumexp(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    backend: str | None = None,
) -> Array:
    """Returns `log(sum(exp(x)))` over `axis`, or -inf where there are no entries.

    The arguments and the result's shape are those of `sum`. Integers are converted to floats. The
    result is computed in float32 or better and without overflow, with an error of about
    `1e-6 * max(1, abs(max(x)))`.
    """
    x = to_float("x", x)
    axes = to_axes(axis, x)
    result = LOGSUMEXP(x, to_mask("where", where, x.shape), axes=axes, backend=backend)
    return _finish(result, x, axes, keepdims)


# For the reductions inside layers, which a GPU fuses with their neighbours.
internal_sum, internal_mean, internal_max = (
    functools.partial(function, backend=INTERNAL) for function in (sum, mean, max)
)


def _finish(result: Array, x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    """Casts an op's result to the dtype of a float `x`, and drops the reduced axes.

    The ops keep their axes and their accumulator's dtype, so that shards merge without rounding.
    """
    if jnp.issubdtype(x.dtype, jnp.floating):
        result = result.astype(x.dtype)
    return result if keepdims else result.squeeze(axes)


def _sum(x: Array, mask: Array | None = None, *, axes: Axes) -> Array:
    return total(keep(widen(x), mask), axes)


def _max(x: Array, mask: Array | None = None, *, axes: Any) -> Array:
    x = keep(widen(x), mask, lowest(x))
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return peak(x, axes)
    if any(not isinstance(axis, int) for axis in axes):
        return jnp.where(peak(jnp.isnan(x).astype(jnp.int8), axes) > 0, jnp.nan, peak(x, axes))
    # XLA hands a reduction that it recognises as a maximum to a library that can lose a NaN.
    lower = np.array(-np.inf, x.dtype)
    top = lax.reduce(x, lower, lambda a, b: lax.select((a > b) | (a != a), a, b), axes)
    return jnp.expand_dims(top, axes)


def _logsumexp(x: Array, mask: Array | None = None, *, axes: Axes) -> Array:
    x = keep(widen(x), mask, -jnp.inf)
    top = peak(x, axes)
    top = jnp.where(jnp.isfinite(top), top, 0)
    return top + jnp.log(total(jnp.exp(x - top), axes))


def _reduction(name: str, reference: Any, **on_cuda: Any) -> Op:
    return Op(
        name,
        reference,
        [native.implementation(native.reduction(name)), pallas.implementation(name, **on_cuda)],
        broadcasts=[1],
        merge=reference,
    )


# On a GPU, XLA does these in one pass as the kernels do, and can fuse them with their neighbours.
SUM = _reduction("sum", _sum, is_faster=never)
MAX = _reduction("max", _max, is_faster=never)
LOGSUMEXP = _reduction("logsumexp", _logsumexp)


@SUM.define_jvp
def _sum_jvp(tangents: Any, x: Array, mask: Array | None = None, **params: Any) -> Any:
    return SUM(x, mask, **params), SUM(tangents[0], mask, **params)


@MAX.define_jvp
def _max_jvp(tangents: Any, x: Array, mask: Array | None = None, **params: Any) -> Any:
    top, axes = MAX(x, mask, **params), params["axes"]
    ties = keep(widen(x) == top, mask, False)
    count = jnp.maximum(total(ties, axes), 1).astype(top.dtype)
    return top, _sum(tangents[0], ties, axes=axes) / count


@LOGSUMEXP.define_jvp
def _logsumexp_jvp(tangents: Any, x: Array, mask: Array | None = None, **params: Any) -> Any:
    weights = SOFTMAX(x, mask, quiet=False, **params)
    change = _sum(widen(weights) * widen(tangents[0]), mask, axes=params["axes"])
    return LOGSUMEXP(x, mask, **params), change
