"""Scaled dot-product attention over all the heads, with its dropout, for `jaxnets.layers`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnets_kernels import _native, _random
from jaxnets_kernels._maths import widen
from jaxnets_kernels._op import Op
from jaxnets_kernels._softmax import softmax


@jax.jit(static_argnames=("heads", "quiet", "rate", "backend"), inline=True)
def attend(
    query: Array,
    key: Array,
    value: Array,
    visible: Array | None,
    random_key: Array | None = None,
    *,
    heads: int,
    quiet: bool = False,
    rate: float = 0.0,
    backend: str | None = None,
) -> Array:
    """The weighted values, shaped like `query`.

    Args:
        query: `(..., time, features)`. Each head has consecutive features.
        key: `(..., length, features)`.
        value: Like `key`.
        visible: Booleans of that rank that broadcast to `(..., time, length)`; None for all.
        random_key: For dropout on the weights; None for none.
        heads: How many.
        quiet: Use quiet softmax.
        rate: Of the dropout.
        backend: As for the public ops.
    """
    shape = (*query.shape[:-2], 1, 2)
    if random_key is None or not rate:
        seeds, rate = jnp.zeros(shape, jnp.uint32), 0.0
    else:
        seeds = jax.random.bits(random_key, shape, jnp.uint32)
    settings = {"axes": (query.ndim - 1,), "heads": heads, "quiet": quiet, "rate": rate}
    return FORWARD(query, key, value, seeds, visible, backend=backend, **settings)


def _forward(
    query: Array, key: Array, value: Array, seeds: Array, visible: Array | None = None,
    *, axes: Any, heads: int, quiet: bool, rate: float,
) -> Array:  # fmt: skip
    size = query.shape[-1] // heads
    q, k, v = (a.reshape(*a.shape[:-1], heads, size) for a in (query * size**-0.5, key, value))
    # Logits overflow float16, and in bfloat16 they would lose the differences that matter.
    logits = jnp.einsum("...qhd,...khd->...hqk", q, k, preferred_element_type=widen(q).dtype)
    where = None if visible is None else visible[..., None, :, :]
    weights = softmax(logits, where=where, quiet=quiet)
    if rate:
        shape = (1,) * (logits.ndim - 3) + logits.shape[-3:]
        positions = lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
        weights = _random.dropped(weights, rate, positions, *jnp.split(seeds[..., None, :], 2, -1))
    return jnp.einsum("...hqk,...khd->...qhd", weights.astype(v.dtype), v).reshape(query.shape)


def _of_three(operands: Any, settings: Any) -> Any:
    return lambda *three: _forward(*three, *operands[3:], **settings)


def _tangent(
    d_query: Array, d_key: Array, d_value: Array, *operands: Array, **settings: Any
) -> Any:
    return jax.jvp(_of_three(operands, settings), operands[:3], (d_query, d_key, d_value))[1]


def _backward(g: Array, *operands: Array, **settings: Any) -> Any:
    return jax.vjp(_of_three(operands, settings), *operands[:3])[1](g)


def _call(
    query: Array, key: Array, value: Array, seeds: Array, visible: Array | None = None,
    *, g: Array | None = None, axes: Any, heads: int, quiet: bool, rate: float,
) -> list[Array]:  # fmt: skip
    """The forward kernel, or with `g` the backward one."""
    like = [query] if g is None else [query, key, value]
    if not key.size:
        return list(map(jnp.zeros_like, like))
    batch, lines = query.shape[:-2], 1 if visible is None else visible.shape[-2]
    visible = jnp.broadcast_to(True if visible is None else visible, (*batch, lines, key.shape[-2]))
    operands = [query, key, value, visible, jnp.broadcast_to(seeds, (*batch, 1, 2)), g]
    flat = [widen(a).reshape(-1, *a.shape[-2:]) for a in operands if a is not None]
    threshold, gain = _random.threshold_and_gain(rate)
    results = _native.call(
        "attention" if g is None else "attention_backward",
        flat,
        [_native.typed(a.shape) for a in flat[: len(like)]],
        heads=heads,
        scale=(query.shape[-1] // heads) ** -0.5,
        quiet=quiet,
        threshold=threshold,
        gain=gain,
    )
    return [
        result.reshape(a.shape).astype(a.dtype) for result, a in zip(results, like, strict=True)
    ]


def _native_backward(g: Array, *operands: Array, **settings: Any) -> list[Array]:
    return _call(*operands, g=g, **settings)


def _pays(query: Any, *others: Any, **settings: Any) -> bool:
    """The keys are packed for each head, which a few queries do not repay."""
    return query.shape[-2] >= 4


_op = functools.partial(Op, whole=2, pays=_pays)
FORWARD = _op("attention", _forward, {"native": _call}, broadcasts=[3, 4])
TANGENT = _op("attention_tangent", _tangent, broadcasts=[6, 7])
BACKWARD = _op("attention_backward", _backward, {"native": _native_backward}, broadcasts=[4, 5])


@FORWARD.define_jvp
def _jvp(tangents: Any, *operands: Array, **params: Any) -> Any:
    return FORWARD(*operands, **params), TANGENT(*tangents[:3], *operands, **params)


@TANGENT.define_transpose
def _transpose(g: Array, *operands: Any, **params: Any) -> Any:
    return BACKWARD(g, *operands[3:], **params)
