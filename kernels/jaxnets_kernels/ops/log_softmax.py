"""Log-softmax and its backward pass."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxnets_kernels import native, pallas
from jaxnets_kernels._arguments import Axis, compiled, to_axes, to_float, to_float_pair, to_mask
from jaxnets_kernels._maths import Axes, keep, shifted, total, widen
from jaxnets_kernels.ops.op import Op, same_shape


@compiled("axis")
def log_softmax(
    x: ArrayLike, axis: Axis = -1, *, where: ArrayLike | None = None, backend: str | None = None
) -> Array:
    """Returns `x - log(sum(exp(x)))` along `axis`, in the shape and dtype of `x`.

    `axis` is one axis, several, or None for all. `where` is boolean and broadcasts to `x`; entries
    where it is False get -inf and no gradient. `backend` is as for `softmax`.

    The result is computed in float32 or better, with an error of about
    `1e-6 * max(1, abs(result))`.
    """
    x = to_float("x", x)
    mask = to_mask("where", where, x.shape)
    return LOG_SOFTMAX(x, mask, axes=to_axes(axis, x), backend=backend)


@compiled("axis")
def log_softmax_backward(
    log_y: ArrayLike, g: ArrayLike, axis: Axis = -1, *, backend: str | None = None
) -> Array:
    """Returns the gradient of the logits, given the gradient `g` of `log_y = log_softmax(logits)`.

    That is `g - exp(log_y) * sum(g)` along `axis`. `log_y`, `g` and the result all have the same
    shape. `axis` and `backend` are as for `log_softmax`, whose `jax.grad` calls this automatically.

    The result is computed in float32 or better, to about 1e-6 of `sum(abs(g))` along `axis`.
    """
    log_y, g = to_float_pair("log_y", log_y, g)
    return BACKWARD(g, log_y, axes=to_axes(axis, log_y), backend=backend)


def _forward(x: Array, mask: Array | None = None, *, axes: Axes) -> Array:
    logits = shifted(x, mask, axes)
    return keep(logits - jnp.log(total(jnp.exp(logits), axes)), mask, -jnp.inf).astype(x.dtype)


def _backward(g: Array, log_y: Array, mask: Array | None = None, *, axes: Axes) -> Array:
    g = keep(widen(g), mask)
    return keep(g - jnp.exp(widen(log_y)) * total(g, axes), mask).astype(log_y.dtype)


def _tangent(dx: Array, log_y: Array, mask: Array | None = None, *, axes: Axes) -> Array:
    dx = keep(widen(dx), mask)
    return keep(dx - total(jnp.exp(widen(log_y)) * dx, axes), mask).astype(log_y.dtype)


LOG_SOFTMAX = Op(
    "log_softmax",
    _forward,
    [native.implementation(native.linewise("log_softmax")), pallas.implementation("log_softmax")],
    broadcasts=[1],
    result_shapes=same_shape,
)
BACKWARD = Op(
    "log_softmax_backward",
    _backward,
    [
        native.implementation(native.linewise("log_softmax_backward")),
        pallas.implementation("log_softmax_backward"),
    ],
    broadcasts=[2],
    result_shapes=same_shape,
)
TANGENT = Op("log_softmax_tangent", _tangent, broadcasts=[2], result_shapes=same_shape)


@LOG_SOFTMAX.define_jvp
def _jvp(tangents: Any, x: Array, mask: Array | None = None, **params: Any) -> Any:
    log_y = LOG_SOFTMAX(x, mask, **params)
    return log_y, TANGENT(tangents[0], log_y, mask, **params)


@TANGENT.define_transpose
def _transpose(g: Array, _: Any, log_y: Array, mask: Array | None = None, **params: Any) -> Any:
    return BACKWARD(g, log_y, mask, **params)
