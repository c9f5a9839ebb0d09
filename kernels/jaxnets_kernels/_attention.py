"""Scaled dot-product attention over all the heads, with its dropout, for `jaxnets.layers`.

For its backward pass it saves its output and two numbers for each query of each head, `top` and
`total`, from which a kernel gets any weight back as `exp(logit - top) / total`.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnets_kernels import _cudnn, _native, _random
from jaxnets_kernels._attention_mask import Mask, positions_of
from jaxnets_kernels._backends import Implementation, Rule
from jaxnets_kernels._maths import keep, peak, total, widen
from jaxnets_kernels._op import Op
from jaxnets_kernels._softmax import softmax

MOST_LOGITS = 1 << 28  # that the reference holds at once; it takes more queries in turns


@jax.jit(static_argnames=("heads", "quiet", "rate", "backend"), inline=True)
def attend(
    query: Array,
    key: Array,
    value: Array,
    mask: Mask | None = None,
    random_key: Array | None = None,
    *,
    heads: int,
    quiet: bool = False,
    rate: float = 0.0,
    backend: str | None = None,
) -> Array:
    """The weighted values, shaped like `query`; zeros for a query that sees no key.

    Args:
        query: `(..., time, features)`. Each head has consecutive features.
        key: `(..., length, features)`.
        value: Like `key`.
        mask: Which keys each query sees; None for all.
        random_key: For dropout on the weights; None for none.
        heads: How many.
        quiet: Use quiet softmax.
        rate: Of the dropout.
        backend: As for the public ops, or `"cudnn"`.
    """
    shape = (*query.shape[:-2], 1, 2)
    if random_key is None or not rate:
        seeds, rate = jnp.zeros(shape, jnp.uint32), 0.0
    else:
        seeds = jax.random.bits(random_key, shape, jnp.uint32)
    arrays, rules = jax.tree.flatten((mask or Mask()).aligned(query.ndim))
    settings = {"axes": (query.ndim - 1,), "heads": heads, "quiet": quiet, "rate": rate}
    return FORWARD(query, key, value, seeds, *arrays, rules=rules, backend=backend, **settings)


def attention_weights(query: Array, key: Array, mask: Mask, *, heads: int, quiet: bool) -> Array:
    """The weights that `attend` never stores, `(..., heads, time, length)`, before dropout."""
    visible = mask.aligned(query.ndim).visible(positions_of(query), key)
    logits, where = _logits(query, key, visible, heads)
    return softmax(logits, where=where, quiet=quiet)


def _by_head(x: Array, heads: int) -> Array:
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads)


def _logits(query: Array, key: Array, visible: Any, heads: int) -> tuple[Array, Any]:
    """`(..., heads, time, length)`, and `visible` for each head."""
    q, k = _by_head(query * (query.shape[-1] // heads) ** -0.5, heads), _by_head(key, heads)
    # Logits overflow float16, and in bfloat16 they would lose the differences that matter.
    logits = jnp.einsum("...qhd,...khd->...hqk", q, k, preferred_element_type=widen(q).dtype)
    return logits, None if visible is None else visible[..., None, :, :]


def _saving(
    query: Array, key: Array, value: Array, seeds: Array, *mask_arrays: Array,
    axes: Any, rules: Any, heads: int, quiet: bool, rate: float, saving: bool = True,
) -> list[Array]:  # fmt: skip
    """The output, and with `saving`, `top` and `total`, each `(..., heads, time)`."""
    mask = jax.tree.unflatten(rules, mask_arrays)
    time, length, kept = query.shape[-2], key.shape[-2], mask.kept(key)
    k, v = (keep(x, None if kept is None else kept.mT) for x in (key, value))
    v = _by_head(v, heads)

    def for_queries(query: Array, positions: Array, segments: Array | None) -> list[Array]:
        visible = dataclasses.replace(mask, segments=segments).visible(positions, key)
        logits, where = _logits(query, k, visible, heads)
        weights = softmax(logits, where=where, quiet=quiet)
        if rate:
            weights = _dropped(weights, rate, seeds, positions, time)
        output = jnp.einsum("...hqk,...khd->...qhd", weights.astype(v.dtype), v)
        return [output.reshape(query.shape), *(_statistics(logits, where, quiet) if saving else ())]

    per_query = math.prod(query.shape[:-2]) * heads * length
    sequences = query, positions_of(query), mask.segments
    if isinstance(per_query * time, int) and per_query * time > MOST_LOGITS:
        output, *saved = _in_turns(for_queries, sequences, max(1, MOST_LOGITS // per_query))
    else:
        output, *saved = for_queries(*sequences)
    return [output, *(stat.mT for stat in saved)]


def _dropped(weights: Array, rate: float, seeds: Array, positions: Array, time: int) -> Array:
    """Each weight of a sequence has its own draw, by its place in `(heads, time, length)`."""
    heads, _, length = weights.shape[-3:]
    shape = (1,) * (weights.ndim - 3) + (heads, 1, length)
    head, key = (lax.broadcasted_iota(jnp.uint32, shape, weights.ndim + d) for d in (-3, -1))
    line = head * jnp.uint32(time) + positions[..., None, :, :].astype(jnp.uint32)
    first, second = jnp.split(seeds[..., None, :], 2, -1)
    return _random.dropped(weights, rate, line * jnp.uint32(length) + key, first, second)


def _statistics(logits: Array, where: Array | None, quiet: bool) -> list[Array]:
    """`top` and `total`, as `(..., time, heads)`. No derivative is taken through them."""
    logits, axes = keep(lax.stop_gradient(logits), where, -jnp.inf), (logits.ndim - 1,)
    top = jnp.maximum(peak(logits, axes), 0 if quiet else jnp.finfo(logits.dtype).min)
    sums = total(jnp.exp(logits - top), axes) + (jnp.exp(-top) if quiet else 0)
    return [top.squeeze(-1).mT, sums.squeeze(-1).mT]


def _in_turns(function: Rule, sequences: Any, count: int) -> list[Array]:
    """`function` of `count` steps at a time, saving nothing of one turn for the backward pass."""

    def of_one(step: Any) -> list[Array]:
        return [y.squeeze(-2) for y in function(*jax.tree.map(lambda x: x[..., None, :], step))]

    by_time = jax.tree.map(lambda x: jnp.moveaxis(x, -2, 0), sequences)
    results = lax.map(jax.checkpoint(of_one), by_time, batch_size=count)
    return [jnp.moveaxis(y, 0, -2) for y in results]


def _forward(*operands: Array, **settings: Any) -> Array:
    return _saving(*operands, saving=False, **settings)[0]


def _of_three(operands: Any, settings: Any) -> Any:
    """The reference's derivatives compute the weights again, so that they have derivatives too."""
    return lambda *three: _forward(*three, *operands[3:], **settings)


def _tangent(
    d_query: Array, d_key: Array, d_value: Array, _output: Array, _top: Array, _total: Array,
    *operands: Array, **settings: Any,
) -> Any:  # fmt: skip
    return jax.jvp(_of_three(operands, settings), operands[:3], (d_query, d_key, d_value))[1]


def _backward(
    g: Array, _output: Array, _top: Array, _total: Array, *operands: Array, **settings: Any
) -> Any:
    return jax.vjp(_of_three(operands, settings), *operands[:3])[1](g)


def _call_native(
    name: str, results: list[Any], operands: Any, saved: Any = (),
    *, axes: Any, rules: Any, heads: int, quiet: bool, rate: float,
) -> list[Array]:  # fmt: skip
    """The kernels take float32, one leading axis, and every rule of the mask."""
    query, key, value, seeds, *mask_arrays = operands
    if not key.size:
        return [jnp.zeros(result.shape, result.dtype) for result in results]
    mask = jax.tree.unflatten(rules, mask_arrays)
    batch, time, length = query.shape[:-2], query.shape[-2], key.shape[-2]

    def spread(array: Any, otherwise: Any, *core: int) -> Array:
        return jnp.broadcast_to(otherwise if array is None else array, (*batch, *core))

    def words(ids: Array) -> Array:
        return ids.astype(jnp.int32)

    arrays = [
        *(query, key, value, spread(seeds, None, 1, 2)),
        spread(mask.offset, jnp.int32(0 if mask.causal else length), 1, 1),
        spread(mask.kept(key), True, 1, length),
        words(spread(mask.segments, 0, time, 1)),
        words(spread(mask.key_segments, 0, 1, length)),
        *saved,
    ]
    flat = [widen(array).reshape(-1, *array.shape[-2:]) for array in arrays]
    threshold, gain = _random.threshold_and_gain(rate)
    found = _native.call(
        name,
        flat,
        [_native.typed((len(flat[0]), *result.shape[-2:])) for result in results],
        heads=heads,
        scale=(query.shape[-1] // heads) ** -0.5,
        quiet=quiet,
        threshold=threshold,
        gain=gain,
        masks_queries=mask.masks_queries,
    )
    return [y.reshape(r.shape).astype(r.dtype) for y, r in zip(found, results, strict=True)]


def _native_saving(*operands: Array, **settings: Any) -> list[Array]:
    query = operands[0]
    stat = _native.typed((*query.shape[:-2], settings["heads"], query.shape[-2]))
    return _call_native("attention", [query, stat, stat], operands, **settings)


def _native_forward(*operands: Array, **settings: Any) -> Array:
    return _native_saving(*operands, **settings)[0]


def _native_backward(*arrays: Array, **settings: Any) -> list[Array]:
    saved, operands = arrays[:4], arrays[4:]
    return _call_native("attention_backward", list(operands[:3]), operands, saved, **settings)


def _op(name: str, reference: Rule, native: Rule, cudnn: Rule, first: int) -> Op:
    """`first` is the place of the query among the operands."""

    def why_unsupported(*types: Any, **settings: Any) -> str | None:
        wide = any(mask_array.dtype.itemsize > 4 for mask_array in types[first + 4 :])
        return "it takes 32-bit segments" if wide else _native.why_unsupported(*types)

    def is_faster(query: Any, *others: Any, **settings: Any) -> bool:
        """The keys are packed for each head, which a few queries do not repay."""
        return query.shape[-2] >= 4

    def why_not_cudnn(*types: Any, **settings: Any) -> str | None:
        return _cudnn.why_no_attention(*types[first:], **settings)

    implementations = [
        Implementation(_native.BACKEND, native, why_unsupported, is_faster),
        _cudnn.implementation(cudnn, why_not_cudnn),
    ]
    return Op(name, reference, implementations, broadcasts=_shared(first), core_ndim=2)


def _shared(first: int) -> range:
    """The seeds and the mask's arrays."""
    return range(first + 3, first + 4 + len(dataclasses.fields(Mask)))


FORWARD = _op("attention", _forward, _native_forward, _cudnn.attention, first=0)
SAVING = _op("attention_saving", _saving, _native_saving, _cudnn.attention_saving, first=0)
BACKWARD = _op(
    "attention_backward", _backward, _native_backward, _cudnn.attention_backward, first=4
)
TANGENT = Op("attention_tangent", _tangent, broadcasts=_shared(first=6), core_ndim=2)


@FORWARD.define_jvp
def _jvp(tangents: Any, *operands: Array, **params: Any) -> Any:
    saved = SAVING(*operands, **params)
    return saved[0], TANGENT(*tangents[:3], *saved, *operands, **params)


@TANGENT.define_transpose
def _transpose(g: Array, *operands: Any, **params: Any) -> Any:
    return BACKWARD(g, *operands[3:], **params)
