"""Translates the fused recurrence to ONNX's LSTM and GRU, which run faster than a Scan.

Those operators take each row's length instead of a mask. So each row's unmasked steps are moved to
its front, in order, and their outputs are moved back afterwards.
"""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxnets.interop._onnx.graph import Graph, Value
from jaxnets.interop._onnx.rules.shapes import reshape
from jaxnets.interop._onnx.translate import call, rule

# For each cell, the permutation from our gate order to ONNX's, and the operator's attributes.
_CELLS = {"lstm": ((0, 3, 1, 2), {}), "gru": ((1, 0, 2), {"linear_before_reset": 1})}


def _weights(order: Any, input_weight: Any, hidden_weight: Any, bias: Any) -> Any:
    """Returns ONNX's `W`, `R` and `B`, with the gates reordered.

    ONNX has one bias for the input product and one for the recurrent product. Only the GRU's
    candidate gate needs the second.
    """

    def reordered(array: Any) -> Any:
        blocks = jnp.split(array, len(order), -1)
        return jnp.concatenate([blocks[i] for i in order], -1)

    input_bias, hidden_bias = jnp.split(bias, [hidden_weight.shape[1]])
    hidden_bias = jnp.pad(hidden_bias, (input_bias.size - hidden_bias.size, 0))
    both = jnp.concatenate([reordered(input_bias), hidden_bias])
    return reordered(input_weight).T[None], reordered(hidden_weight).T[None], both[None]


def _pack(x: Any, live: Any, carry: Any) -> Any:
    """Returns the unmasked steps in time-major order, the lengths, and each part of the carry."""
    order = lax.top_k(live.astype(np.float32), live.shape[1])[1]  # ties keep their order
    steps = x.at[jnp.arange(x.shape[0])[None], order.T].get(
        mode="clip", wrap_negative_indices=False
    )
    lengths = jnp.maximum(live.sum(1, dtype=np.int32), 1)  # ONNX leaves a length of 0 undefined
    return steps, lengths, *jnp.unstack(carry[None], axis=2)


def _unpack(reverse: bool, x: Any, live: Any, carry: Any, outputs: Any, *parts: Any) -> Any:
    places = jnp.cumsum(live, 1, np.int32) - 1, jnp.arange(live.shape[0])[:, None]
    outputs = outputs[:, 0].at[places].get(mode="clip", wrap_negative_indices=False)
    last = jnp.where(live.any(1)[:, None, None], jnp.stack(parts, 2)[0], carry)
    # ONNX Runtime's gates turn a NaN into a number, which would hide an id outside its table.
    nans = jnp.where(live & jnp.isnan(x.sum(-1)), np.float32("nan"), 0)[..., None]
    outputs += lax.cumsum(nans, 1, reverse)
    return jnp.where(live[..., None], outputs, 0), last + nans.sum(1, keepdims=True)


def _not_empty(g: Graph, x: Value) -> str:
    """Pads each empty axis to size 1, because an empty batch makes ONNX Runtime abort."""
    after = g.op("Max", g.op("Sub", np.int64(1), g.op("Shape", x)), np.int64(0))
    edges = g.op("Concat", g.sizes([0] * len(x.shape)), after, axis=0)
    return g.op("Pad", x, edges, np.ones((), x.dtype))


@rule("jaxnets_recur")
def _recur(
    g: Graph,
    out: Any,
    projected: Value,
    carry: Value,
    weight: Value,
    mask: Value,
    bias: Value,
    *,
    axes: Any,
    cell: str,
    reverse: bool,
) -> Any:
    """Applies only if `projected` is a known matrix product, and in float32.

    ONNX's operators do the input projection themselves, and ONNX Runtime has no float64 version.
    """
    factors = (projected.source or projected).factors
    if (
        not factors
        or out.dtype != np.float32
        or math.prod(weight.shape[:-2] + bias.shape[:-1]) != 1
    ):
        return None
    (x, input_weight), (order, settings) = factors, _CELLS[cell]
    rows, (time, width), parts = math.prod(out.shape[:-2]), out.shape[-2:], carry.shape[-2]
    live, initial = reshape(g, mask, (rows, time)), reshape(g, carry, (rows, parts, width))
    x = reshape(g, x, (rows, time, x.shape[-1]))
    steps, *others = (_not_empty(g, part) for part in call(g, _pack, x, live, initial))
    matrices = (
        input_weight,
        reshape(g, weight, weight.shape[-2:]),
        reshape(g, bias, bias.shape[-1:]),
    )
    weights = call(g, functools.partial(_weights, order), *matrices)
    settings = settings | {"hidden_size": width, "direction": "reverse" if reverse else "forward"}
    names = g.ops(cell.upper(), 1 + parts, steps, *weights, *others, **settings)
    shapes = [(time, 1, rows, width), *[(1, rows, width)] * parts]
    unpack = functools.partial(_unpack, reverse)
    outputs, last = call(g, unpack, x, live, initial, *map(x.like, names, shapes))
    return [reshape(g, outputs, out.shape), reshape(g, last, carry.shape)]
