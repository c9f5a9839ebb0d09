"""Multi-head scaled dot-product attention, with dropout on the weights."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxnets_kernels import native
from jaxnets_kernels._arguments import aligned, compiled, to_float, to_integers, to_mask, to_number
from jaxnets_kernels._maths import widen
from jaxnets_kernels.ops import cudnn, dropout
from jaxnets_kernels.ops.attention_bias import Bias, from_operands
from jaxnets_kernels.ops.attention_blocks import Blocks, is_long
from jaxnets_kernels.ops.attention_mask import Mask, narrow_segments, positions_of
from jaxnets_kernels.ops.attention_ops import AttentionOps
from jaxnets_kernels.ops.attention_reference import masked_logits, reference
from jaxnets_kernels.ops.softmax import softmax


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    is_causal: bool = False,
    window: int | None = None,
    offset: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    segments: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    distance_bias: ArrayLike | None = None,
    scale: float | None = None,
    quiet: bool = False,
    backend: str | None = None,
) -> Array:
    """Computes `softmax(scale * query @ key.T + bias) @ value` for each head.

    `query` is `(..., time, heads, size)`, as in `jax.nn.dot_product_attention`, and so is the
    result. `key` and `value` are `(..., length, kv_heads, size)`; each of their heads serves
    `heads // kv_heads` consecutive query heads.

    A query attends to the keys that all of these rules allow, and gives zeros if there are none:

    - `is_causal` hides the keys after the query's position.
    - `window` hides the keys that are `window` or more steps from the query's position.
    - `offset`, integers that broadcast to `(...)`, puts query `i` at the position of key
      `i + offset`. For queries that follow a cache, it is the number of earlier keys. None means 0.
    - `mask` is boolean and broadcasts to `(..., heads, time, length)`. True means visible.
    - `segments`, integers `(..., time)`, is for self-attention: a query sees only the keys that
      have its own id.

    A key or a value has no effect on the queries that it is hidden from, even if it is NaN.

    `bias` broadcasts to `(..., heads, time, length)`. `distance_bias`, `(heads, 2 * reach + 1)`,
    adds its entry `reach + d` where the key is `d` steps after the query, and its two end entries
    at all greater distances. `scale` defaults to `size ** -0.5`. With `quiet`, 1 is added to the
    softmax's denominator, as in `softmax`. `backend` is `"xla"`, `"native"`, `"cudnn"`, or None for
    the fastest.

    Apart from the arguments, memory is linear in the length.

    >>> query, key = jnp.ones((5, 4, 8)), jnp.ones((5, 2, 8))
    >>> attention(query, key, key, is_causal=True).shape
    (5, 4, 8)
    """
    if not (window is None or (isinstance(window, numbers.Integral) and window > 0)):
        raise ValueError(f"window: expected a positive integer or None, got {window!r}")
    scale = None if scale is None else to_number("scale", scale, -math.inf, math.inf)
    settings: Any = {"causal": bool(is_causal), "window": window, "quiet": bool(quiet)}
    arrays = query, key, value, offset, mask, narrow_segments(segments), bias, distance_bias
    return _checked(*arrays, scale=scale, backend=backend, **settings)


@compiled("causal", "window", "scale", "quiet", by_rows=True)
def _checked(
    query: Any,
    key: Any,
    value: Any,
    offset: Any,
    mask: Any,
    segments: Any,
    bias: Any,
    distance_bias: Any,
    *,
    causal: bool,
    window: int | None,
    **settings: Any,
) -> Array:
    query, key, value = map(to_float, ("query", "key", "value"), (query, key, value))
    if query.ndim < 3 or 0 in query.shape[-2:]:
        raise ValueError(f"query: expected shape (..., time, heads, size), got {query.shape}")
    *batch, time, heads, size = query.shape
    fits = key.ndim == query.ndim and (*key.shape[:-3], key.shape[-1]) == (*batch, size)
    if not fits or not key.shape[-2] or heads % key.shape[-2] or value.shape != key.shape:
        shape = ", ".join(map(str, [*batch, "length", f"a divisor of {heads}", size]))
        raise ValueError(
            f"key and value: expected shape ({shape}), got {key.shape} and {value.shape}"
        )
    logits_shape = (*batch, heads, time, key.shape[-3])
    if segments is not None and time != logits_shape[-1]:
        raise ValueError(
            f"segments: expected as many keys as queries, got {logits_shape[-1]} and {time}"
        )
    pairs, keys = to_mask("mask", mask, logits_shape), None
    if pairs is not None and pairs.shape[-3:-1] == (1, 1):
        keys, pairs = jnp.broadcast_to(pairs[..., 0, 0, :], (*batch, logits_shape[-1])), None
    if segments is not None:
        segments = jnp.broadcast_to(
            to_integers("segments", segments, (*batch, time)), (*batch, time)
        )
    offset = None if offset is None else to_integers("offset", offset, tuple(batch))
    bias = None if bias is None else aligned("bias", to_float("bias", bias), logits_shape)
    rules = Mask(causal, offset, keys, segments=segments, window=window)
    flat = (
        x.reshape(*x.shape[:-2], x.shape[-2] * size).astype(query.dtype)
        for x in (query, key, value)
    )
    added = Bias(pairs, bias, to_distance_bias(distance_bias, heads, query.ndim - 1))
    return attend(*flat, rules, heads=heads, bias=added, **settings).reshape(query.shape)


def to_distance_bias(given: Any, heads: int, ndim: int) -> Array | None:
    """Checks a user's `distance_bias`, and gives it `ndim` axes."""
    if given is None:
        return None
    table = to_float("distance_bias", given)
    if table.ndim != 2 or len(table) not in (1, heads) or not table.shape[1] % 2:
        raise ValueError(
            f"distance_bias: expected shape ({heads}, 2 * reach + 1), got {table.shape}"
        )
    return jnp.expand_dims(table, range(ndim - 2))


@jax.jit(static_argnames=("heads", "scale", "quiet", "rate", "backend"), inline=True)
def attend(
    query: Array,
    key: Array,
    value: Array,
    mask: Mask | None = None,
    random_key: Array | None = None,
    *,
    heads: int,
    bias: Bias | None = None,
    scale: float | None = None,
    quiet: bool = False,
    rate: float = 0.0,
    backend: str | None = None,
) -> Array:
    """Computes `attention` for the layers, whose arrays have the heads side by side in one axis.

    Args:
        query: `(..., time, heads * size)`.
        key: `(..., length, kv_heads * size)`.
        value: Like `key`.
        mask: Which keys each query sees; None for all.
        random_key: The key for dropout on the weights; None for no dropout.
        heads: The number of query heads.
        bias: What is added to the logits, with a further mask; None for nothing.
        scale: Multiplies the logits; None for `size ** -0.5`.
        quiet: Use quiet softmax.
        rate: The dropout rate.
        backend: As for `attention`.
    """
    shape = (*query.shape[:-2], 1, 2)
    if random_key is None or not rate:
        seeds, rate = jnp.zeros(shape, jnp.uint32), 0.0
    else:
        seeds = jax.random.bits(random_key, shape, jnp.uint32)
    bias = bias if bias and key.shape[-2] != 0 else Bias()
    mask = (mask or Mask()).aligned(query.ndim, bias.by_distance is not None)
    arrays, rules = jax.tree.flatten(mask)
    scale = (query.shape[-1] // heads) ** -0.5 if scale is None else scale
    settings: Any = {"heads": heads, "scale": scale, "quiet": quiet, "rate": rate}
    settings |= {"axes": (query.ndim - 1,), "rules": rules}
    by_head, form = jax.tree.flatten(bias.for_op(key.shape[-2]))
    arrays += (a if a.dtype == jnp.bool else a.astype(widen(query).dtype) for a in by_head)
    settings |= {"form": form} if by_head else {}
    return OPS.forward(query, key, value, seeds, *arrays, backend=backend, **settings)


def attention_weights(
    query: Array,
    key: Array,
    mask: Mask,
    *,
    heads: int,
    bias: Bias,
    scale: float,
    quiet: bool,
) -> Array:
    """Returns the weights `(..., heads, time, length)` before dropout. `attend` stores none."""
    mask = mask.aligned(query.ndim, needs_offset=True)
    visible = mask.visible(positions_of(query), positions_of(key).mT)
    logits, where = masked_logits(query * scale, key, visible, heads, bias, mask.offset)
    return softmax(logits, where=where, quiet=quiet)


def rule_numbers(mask: Mask, rate: float = 0.0) -> dict[str, Any]:
    """Returns the attributes of `RuledHead` in `csrc/ops/ruled_head.h`."""
    distance = min(mask.window or 2**32, 2**32) - 1
    threshold, gain = dropout.threshold_and_gain(rate)
    numbers = {"behind": distance, "ahead": 0 if mask.causal else distance}
    return numbers | {"threshold": threshold, "gain": gain, "masks_queries": mask.masks_queries}


def _for_kernel(
    *operands: Array, axes: Any, rules: Any, rate: float, form: Any = None, **settings: Any
) -> tuple[Any, Any]:
    query, key, _, seeds, *others = operands
    mask, bias = jax.tree.unflatten(rules, others[: rules.num_leaves]), _bias_of(operands, form)
    time, length, kept = query.shape[-2], key.shape[-2], mask.kept(positions_of(key).mT)

    def spread(array: Array | None, dtype: Any, *core: int) -> Array | None:
        if array is None:
            return None
        return jnp.broadcast_to(array, (*array.shape[:-2], *core)).astype(dtype)

    arrays = [
        seeds if rate else None,
        mask.offset,
        spread(jnp.ones((1, 1), bool) if kept is None else kept, bool, 1, length),
        spread(mask.segments, jnp.int32, time, 1),
        spread(mask.key_segments, jnp.int32, 1, length),
        *(bias.pairs, bias.dense, bias.by_distance),
    ]
    return arrays, settings | rule_numbers(mask, rate)


def _bias_of(operands: Sequence[Any], form: Any) -> Bias:
    """Returns the last of an op's operands, or of any values that stand for them, by name."""
    return jax.tree.unflatten(form, operands[-form.num_leaves :]) if form else Bias()


def _biases(*operands: Any, form: Any = None, **settings: Any) -> tuple[int | None, ...]:
    numbers = _bias_of(range(len(operands)), form)
    return numbers.dense, numbers.by_distance


def _is_backward_faster(*types: Any, heads: int, learned: Any = (), **settings: Any) -> bool:
    """The kernel writes a dense bias's gradient for each row and head, even if they share it."""
    (query, key), (dense, _) = types[:2], _biases(*types, **settings)
    if dense not in learned or not is_long(query, key):
        return True
    *shared, width = types[dense or 0].shape
    return width == key.shape[-2] or shared == [*query.shape[:-2], heads]


def _of_heads(others: Any, first: Array, query: Array, key: Array) -> Any:
    """Moves dropout's first seed, so that a shard's heads draw what they would on one device."""
    seeds, *mask_arrays = others
    skipped = first.astype(jnp.uint32) * jnp.uint32(query.shape[-2] * key.shape[-2] % 2**32)
    return seeds.at[..., 0].add(skipped), *mask_arrays


def _why_unsupported(*types: Any, **settings: Any) -> str | None:
    wide = any(mask_array.dtype.itemsize > 4 for mask_array in types[4:])
    return "it takes 32-bit segments" if wide else native.why_unsupported(*types)


def _blocks(
    *operands: Array, axes: Any, rules: Any, form: Any = None, learned: Any = (), **settings: Any
) -> Blocks | None:
    """Returns the call in blocks, or None if it is short enough for the reference."""
    if not is_long(*operands[:2]):
        return None
    mask, bias = from_operands(operands[4:], rules, form, operands[1].shape[-2])
    numbers = vars(_bias_of(range(len(operands)), form))
    names = [name for name, number in numbers.items() if number in learned]
    return Blocks(operands[:3], operands[3], mask, bias, names, **settings)


OPS = AttentionOps(
    "attention",
    reference,
    _for_kernel,
    _of_heads,
    _why_unsupported,
    cudnn.ATTENTION,
    _biases,
    _is_backward_faster,
    _blocks,
)
