"""Attention as people write it out, with arrays for its mask and bias, for the rewrite.

It computes `softmax(where(mask, scale * query @ key.T + bias, fill)) * factors @ value` to the
letter. So unlike `attend`, it gives a query that sees no key the average of the values, and a
weight of 0 does not hide a NaN. The C++ kernel never stores the weights.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxnets_kernels._backends import INTERNAL
from jaxnets_kernels._maths import keep
from jaxnets_kernels.ops.attention_ops import AttentionOps, by_head, statistics
from jaxnets_kernels.ops.softmax import softmax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pairs:
    """Arrays `(..., heads, time, length)`, of which any axis but the last may be 1.

    Attributes:
        mask: Booleans. Where it is False, the logit is `fill`.
        bias: Added to the logits.
        factors: Multiply the weights, as dropout does.
        fill: A number, usually -inf or a very negative one.
    """

    mask: Any = None
    bias: Any = None
    factors: Any = None
    fill: float = dataclasses.field(default=0.0, metadata={"static": True})


@jax.jit(static_argnames=("heads", "scale", "backend"), inline=True)
def attend_explicitly(
    query: Array,
    key: Array,
    value: Array,
    *,
    pairs: Pairs,
    heads: int,
    scale: float,
    backend: str | None = None,
) -> Array:
    """Returns the attention's output, for a float32 query, key and value shaped as for `attend`."""
    arrays, form = jax.tree.flatten(pairs)
    flat = (a.reshape(*a.shape[:-2], a.shape[-2] * a.shape[-1]) for a in arrays)
    settings: Any = {"axes": (query.ndim - 1,), "form": form, "heads": heads, "scale": scale}
    return OPS.forward(query, key, value, *flat, backend=backend, **settings)


def _reference(
    query: Array,
    key: Array,
    value: Array,
    *arrays: Array,
    axes: Any,
    form: Any,
    heads: int,
    scale: float,
    saving: bool,
) -> list[Array]:
    length = key.shape[-2]
    pairs = jax.tree.unflatten(
        form, [a.reshape(*a.shape[:-1], a.shape[-1] // length, length) for a in arrays]
    )
    q, k, v = (by_head(x, heads, query.shape[-1] // heads) for x in (query, key, value))
    logits = jnp.einsum("...qhd,...khd->...hqk", q, k) * scale
    logits = keep(logits if pairs.bias is None else logits + pairs.bias, pairs.mask, pairs.fill)
    weights = softmax(logits, backend=INTERNAL)
    weights = weights if pairs.factors is None else weights * pairs.factors
    output = jnp.einsum("...hqk,...khd->...qhd", weights, v).reshape(query.shape)
    return [output, *(statistics(logits) if saving else ())]


def _for_kernel(*operands: Array, axes: Any, form: Any, **numbers: float) -> tuple[Any, Any]:
    pairs = jax.tree.unflatten(form, operands[3:])
    return [pairs.mask, pairs.bias, pairs.factors], numbers | {"fill": pairs.fill}


OPS = AttentionOps("explicit_attention", _reference, _for_kernel)
