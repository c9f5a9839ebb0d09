"""Softmax and its backward pass."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxnets_kernels import native, pallas
from jaxnets_kernels._arguments import Axis, compiled, to_axes, to_float, to_float_pair, to_mask
from jaxnets_kernels._maths import Axes, keep, peak, total, widen
from jaxnets_kernels.ops.op import Op, same_shape


@compiled("axis", "quiet")
def softmax(
    x: ArrayLike,
    axis: Axis = -1,
    *,
    where: ArrayLike | None = None,
    quiet: bool = False,
    backend: str | None = None,
) -> Array:
    """Returns `exp(x) / sum(exp(x))` along `axis`, in the shape and dtype of `x`.

    - `axis` is one axis, several, or None for all.
    - `where` is boolean and broadcasts to `x`. Entries where it is False get 0 and influence
      nothing.
    - `quiet` divides by `1 + sum(exp(x))` instead, so that all the weights can be small at once.
    - `backend` is `"xla"`, `"native"`, `"pallas"`, or None for the fastest.

    The result is computed in float32 or better, to about 1e-6 of the largest result along `axis`.

    >>> softmax(jnp.array([1.0, 1.0, 100.0]), where=jnp.array([True, True, False]))
    Array([0.5, 0.5, 0. ], dtype=float32)
    """
    x = to_float("x", x)
    mask = to_mask("where", where, x.shape)
    return SOFTMAX(x, mask, axes=to_axes(axis, x), quiet=bool(quiet), backend=backend)


@compiled("axis")
def softmax_backward(
    y: ArrayLike, g: ArrayLike, axis: Axis = -1, *, backend: str | None = None
) -> Array:
    """Returns the gradient of the logits, given the gradient `g` of `y = softmax(logits)`.

    That is `y * (g - sum(y * g))` along `axis`. `y`, `g` and the result all have the same shape.
    `axis` and `backend` are as for `softmax`, whose `jax.grad` calls this automatically.

    The result is computed in float32 or better, to about 1e-6 of the largest `abs(g)` along `axis`.
    """
    y, g = to_float_pair("y", y, g)
    return BACKWARD(g, y, axes=to_axes(axis, y), backend=backend)


def _forward(x: Array, mask: Array | None = None, *, axes: Axes, quiet: bool) -> Array:
    logits = keep(widen(x), mask, -jnp.inf)
    top = peak(logits, axes)
    if quiet:  # the 1 in the denominator acts as an extra logit of 0
        top = jnp.maximum(top, 0)
    weights = jnp.exp(keep(logits - top, mask, -jnp.inf))
    scale = total(weights, axes) + jnp.exp(-top) if quiet else total(weights, axes)
    return keep(weights / scale, mask).astype(x.dtype)


def _backward(g: Array, y: Array, mask: Array | None = None, *, axes: Axes) -> Array:
    g, weights = keep(widen(g), mask), keep(widen(y), mask)
    return keep(weights * (g - total(weights * g, axes)), mask).astype(y.dtype)


SOFTMAX = Op(
    "softmax",
    _forward,
    [native.implementation(native.linewise("softmax")), pallas.implementation("softmax")],
    broadcasts=[1],
    result_shapes=same_shape,
)
BACKWARD = Op(
    "softmax_backward",
    _backward,
    [
        native.implementation(native.linewise("softmax_backward")),
        pallas.implementation("softmax_backward"),
    ],
    broadcasts=[2],
    result_shapes=same_shape,
)


@SOFTMAX.define_jvp
def _jvp(tangents: Any, x: Array, mask: Array | None = None, *, quiet: bool, **params: Any) -> Any:
    y = SOFTMAX(x, mask, quiet=quiet, **params)
    return y, BACKWARD(tangents[0], y, mask, **params)


@BACKWARD.define_transpose
def _transpose(g: Array, _: Any, y: Array, mask: Array | None = None, **params: Any) -> Any:
    return BACKWARD(g, y, mask, **params)  # the Jacobian is symmetric
