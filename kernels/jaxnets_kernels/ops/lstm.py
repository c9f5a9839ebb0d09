"""An LSTM layer as one op, input projection included, which is the unit that cuDNN computes.

Its backward pass reruns the forward pass, because the size of cuDNN's saved state is known only on
the GPU. So layers use this op only when cuDNN is asked for, and otherwise `recurrence.recur`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxnets_kernels import _backends
from jaxnets_kernels._backends import Rule
from jaxnets_kernels._maths import keep, product, total
from jaxnets_kernels.ops import cudnn, recurrence
from jaxnets_kernels.ops.op import Op


def is_wanted(*arrays: Array) -> bool:
    return _backends.preferred() == "cudnn" and all(a.dtype == jnp.float32 for a in arrays)


@jax.jit(static_argnames=("reverse", "backend"), inline=True)
def lstm(
    x: Array,
    carry: Array,
    mask: Array | None,
    *weights: Array,
    reverse: bool = False,
    backend: str | None = None,
) -> list[Array]:
    """Acts as `recurrence.recur`, but takes the unprojected `x`, `(..., time, inputs)`.

    `weights` are the input weight, the hidden weight and the bias.
    """
    mask = jnp.ones_like(x[..., :1], bool) if mask is None else mask[..., None]
    carry += jnp.zeros_like(x[..., :1].sum(-2, keepdims=True))  # sharded like the rows
    aligned = (jnp.expand_dims(weight, range(x.ndim - weight.ndim)) for weight in weights)
    axes = x.ndim - 2, x.ndim - 1
    return FORWARD(x, carry, mask, *aligned, axes=axes, reverse=reverse, backend=backend)


def _forward(
    x: Array,
    carry: Array,
    mask: Array,
    input_weight: Array,
    hidden_weight: Array,
    bias: Array,
    **settings: Any,
) -> list[Array]:
    operands = product(keep(x, mask), input_weight), carry, hidden_weight, mask, bias
    return recurrence.FORWARD(*operands, cell="lstm", backend=None, **settings)


def _of_floats(function: Rule, mask: Array, settings: Any) -> Rule:
    return lambda x, carry, *weights: function(x, carry, mask, *weights, **settings)


def _tangent(*arrays: Array, **settings: Any) -> Any:
    tangents, (x, carry, mask, *weights) = arrays[:5], arrays[5:]
    return jax.jvp(_of_floats(_forward, mask, settings), (x, carry, *weights), tangents)[1]


def _backward(function: Rule, *arrays: Array, **settings: Any) -> Any:
    x, carry, mask, *weights = arrays[:6]
    return jax.vjp(_of_floats(function, mask, settings), x, carry, *weights)[1](list(arrays[6:]))


FORWARD = Op(
    "lstm",
    _forward,
    [cudnn.implementation(cudnn.lstm, cudnn.why_no_lstm)],
    broadcasts=[3, 4, 5],
    core_ndim=2,
)
BACKWARD = Op(
    "lstm_backward",
    functools.partial(_backward, _forward),
    [cudnn.implementation(functools.partial(_backward, cudnn.lstm), cudnn.why_no_lstm)],
    core_ndim=2,
    merge=total,
)
TANGENT = Op("lstm_tangent", _tangent, core_ndim=2)


@FORWARD.define_jvp
def _jvp(tangents: Any, *operands: Array, **params: Any) -> Any:
    moving = [tangent for tangent in tangents if tangent is not None]
    return FORWARD(*operands, **params), TANGENT(*moving, *operands, **params)


@TANGENT.define_transpose
def _transpose(d_outputs: Array, d_carry: Array, *operands: Any, **params: Any) -> Any:
    return BACKWARD(*operands[5:], d_outputs, d_carry, **params)
