"""The definition of attention, which holds the weights of many queries at once."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnets_kernels._backends import Rule
from jaxnets_kernels._maths import keep, widen
from jaxnets_kernels.ops import dropout
from jaxnets_kernels.ops.attention_bias import Bias, from_operands
from jaxnets_kernels.ops.attention_mask import all_of, positions_of
from jaxnets_kernels.ops.attention_ops import by_head, statistics
from jaxnets_kernels.ops.softmax import softmax
from jaxnets_kernels.precision import is_marked, round_to_bfloat16

# Beyond this many logits it takes the queries in chunks. Only forward-mode and higher derivatives
# get that far, since `attention_blocks.py` computes the rest.
MOST_LOGITS = 1 << 26


def is_finite(x: Array) -> Array:
    """A value that a product would round to infinity does not count."""
    return jnp.isfinite(round_to_bfloat16(x) if is_marked() and x.dtype == jnp.float32 else x)


def finite(x: Array) -> Array:
    return keep(x, is_finite(x))


def _multiply_pairs(query: Array, key: Array) -> Array:
    # Logits overflow float16, and in bfloat16 they would lose the differences that matter.
    dtype = widen(query).dtype
    return jnp.einsum("...qhd,...khd->...hqk", query, key, preferred_element_type=dtype)


_pairwise_products = jax.custom_jvp(_multiply_pairs)


@_pairwise_products.defjvp
def _pairwise_products_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Keeps a NaN out of the gradients of hidden pairs, whose cotangent of 0 would not hide it."""
    (query, key), (d_query, d_key) = primals, tangents
    change = _multiply_pairs(d_query, finite(key)) + _multiply_pairs(finite(query), d_key)
    return _pairwise_products(query, key), change


def masked_logits(
    query: Array, key: Array, visible: Any, heads: int, bias: Bias, offset: Any
) -> tuple[Array, Any]:
    """Returns the logits, `(..., heads, time, length)`, and the mask of the visible ones."""
    q, k = (by_head(x, heads, query.shape[-1] // heads) for x in (query, key))
    logits = _pairwise_products(q, k)
    where = all_of(None if visible is None else visible[..., None, :, :], bias.pairs)
    if (added := bias.added(0 if offset is None else -offset, *logits.shape[-2:])) is None:
        return logits, where
    return logits + added.astype(logits.dtype), all_of(where, added != -jnp.inf)


def reference(
    query: Array,
    key: Array,
    value: Array,
    seeds: Array,
    *arrays: Array,
    axes: Any,
    rules: Any,
    heads: int,
    scale: float,
    quiet: bool,
    rate: float,
    saving: bool = False,
    form: Any = None,
) -> list[Array]:
    """Returns the output and, with `saving`, also `top` and `total`, each `(..., heads, time)`."""
    time, length, keys = query.shape[-2], key.shape[-2], positions_of(key).mT
    mask, bias = from_operands(arrays, rules, form, length)
    kept = mask.kept(keys)
    k, v = (keep(x, None if kept is None else kept.mT) for x in (key, value))
    if mask.differs_among_queries or form:
        # A weight of 0 would not hide a NaN or an infinity. Moved to the key, it is masked.
        k, v = keep(k, is_finite(v), jnp.nan), finite(v)
    v = by_head(v, heads, query.shape[-1] // heads)

    def for_queries(query: Array, positions: Array, segments: Array | None) -> list[Array]:
        visible = dataclasses.replace(mask, segments=segments).visible(positions, keys)
        logits, where = masked_logits(query * scale, k, visible, heads, bias, mask.offset)
        weights = softmax(logits, where=where, quiet=quiet)
        if rate:
            weights = dropped(weights, rate, seeds, (positions, keys), (time, length))
        output = jnp.einsum("...hqk,...khd->...qhd", weights.astype(v.dtype), v)
        output = output.reshape(query.shape).astype(query.dtype)
        saved = statistics(logits, where, quiet) if saving else ()
        return [output, *(stat.mT for stat in saved)]

    per_query = math.prod(query.shape[:-2]) * heads * length
    sequences = query, positions_of(query), mask.segments
    is_large = isinstance(per_query * time, int) and per_query * time > MOST_LOGITS
    if is_large and not form:
        output, *saved = _map_in_chunks(for_queries, sequences, max(1, MOST_LOGITS // per_query))
    else:
        output, *saved = for_queries(*sequences)
    return [output, *(stat.mT for stat in saved)]


def dropped(
    weights: Array, rate: float, seeds: Array, places: tuple[Array, Array], sizes: tuple[int, int]
) -> Array:
    """Applies dropout to the weights of the queries and keys at `places`, among `sizes` of each.

    A weight's draw is a hash of its position in `(heads, time, length)`.
    """
    shape = (1,) * (weights.ndim - 3) + (weights.shape[-3], 1, 1)
    place = lax.broadcasted_iota(jnp.uint32, shape, weights.ndim - 3)
    for own, size in zip(places, sizes, strict=True):
        place = place * jnp.uint32(size) + own[..., None, :, :].astype(jnp.uint32)
    return dropout.dropped(weights, rate, place, *jnp.split(seeds[..., None, :], 2, -1))


def _map_in_chunks(function: Rule, sequences: Any, count: int) -> list[Array]:
    """Maps `function` over chunks of `count` steps, and recomputes each in the backward pass."""

    def of_one(step: Any) -> list[Array]:
        return [y.squeeze(-2) for y in function(*jax.tree.map(lambda x: x[..., None, :], step))]

    by_time = jax.tree.map(lambda x: jnp.moveaxis(x, -2, 0), sequences)
    results = lax.map(jax.checkpoint(of_one), by_time, batch_size=count)
    return [jnp.moveaxis(y, 0, -2) for y in results]
