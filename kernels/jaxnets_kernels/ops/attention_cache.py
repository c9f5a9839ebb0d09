"""The cache of keys and values: appending steps to it, alone or fused with attention.

The ops take the cache as `keys`, `values`, `kept` `(..., 1, length)` and `count` `(..., 1, 1)`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnets_kernels import native
from jaxnets_kernels._backends import Implementation, always
from jaxnets_kernels._maths import typed, widen
from jaxnets_kernels.ops.attention import attend, rule_numbers
from jaxnets_kernels.ops.attention_bias import Bias
from jaxnets_kernels.ops.attention_mask import Mask, positions_of
from jaxnets_kernels.ops.op import Op
from jaxnets_kernels.ops.rotary import Rotation, rotate
from jaxnets_kernels.precision import rounds


@jax.jit(inline=True)
def append(
    cache: dict[str, Array], query: Array, key: Array, value: Array, mask: Array | None
) -> tuple[Array, Array, dict[str, Array]]:
    """Writes the next steps into a cache, which is as `MultiHeadAttention.init_carry` makes it.

    Returns the query in the cache's dtype, the index of the first new step, and the new cache. A
    row whose steps do not fit overwrites its last ones, and its query is NaN, since a compiled
    program cannot raise.
    """
    old = (
        cache["keys"],
        cache["values"],
        cache["kept"][..., None, :],
        cache["count"][..., None, None],
    )
    steps = None if mask is None else mask[..., None, :]
    query, keys, values, kept, count, start = APPEND(
        query, key, value, *old, steps, axes=(query.ndim - 1,), backend=None
    )
    new = {"keys": keys, "values": values, "kept": kept.squeeze(-2)}
    return query, start.squeeze((-2, -1)), new | {"count": count.squeeze((-2, -1))}


def next_positions(count: Array, x: Array) -> Array:
    """Returns the positions, `(..., time)`, of the steps of `x` that follow `count`, `(...)`."""
    return count[..., None] + positions_of(x).squeeze(-1).astype(count.dtype)


def _append(
    query: Array,
    key: Array,
    value: Array,
    keys: Array,
    values: Array,
    kept: Array,
    count: Array,
    mask: Array | None = None,
    *,
    axes: Any,
) -> list[Array]:
    time = key.shape[-2]
    start = jnp.clip(count, 0, keys.shape[-2] - time)
    mask = jnp.ones_like(kept, shape=(*kept.shape[:-1], time)) if mask is None else mask
    return [
        jnp.where(start == count, query, jnp.nan).astype(keys.dtype),
        _write(keys, key, start),
        _write(values, value, start),
        _write(kept.mT, mask.mT, start).mT,
        count + time,
        start,
    ]


def _write(array: Array, steps: Array, start: Array) -> Array:
    """Writes `steps` into `array`, `(..., length, width)`, from each row's `start`."""
    if start.size != 1:  # `vmap` makes a scatter, which costs several more calls than a slice
        return jax.vmap(_write)(array, steps, start)
    return lax.dynamic_update_slice_in_dim(array, steps.astype(array.dtype), start.reshape(()), -2)


def _types(query: Array, key: Array, value: Array, *arrays: Array, **settings: Any) -> list[Array]:
    return [query.astype(arrays[0].dtype), *arrays[:4]]


APPEND = Op(
    "append_to_cache",
    _append,
    core_ndim=2,
    results_like=lambda *arrays, axes: [*_types(*arrays), arrays[6]],
)


def attend_with_cache(
    *arrays: Array,
    mask: Array | None,
    positions: Array | None,
    distance_bias: Array | None = None,
    backend: str | None = None,
    **settings: Any,
) -> list[Array]:
    """Computes `rotate`, `append` and causal `attend` as one op, and returns the output and cache.

    Args:
        *arrays: The query, the key, the value and the cache, as `APPEND` takes them.
        mask: That of the new steps, `(..., 1, time)`.
        positions: `(..., time, 1)`; None for `next_positions`.
        distance_bias: As `Bias.by_distance`.
        backend: As for every op.
        **settings: `rotation`, which may be None; `window`; and `heads`, `scale` and `quiet`.
    """
    others, form = jax.tree.flatten((mask, positions, distance_bias))
    axes = (arrays[0].ndim - 1,)
    return list(CACHED(*arrays, *others, axes=axes, form=form, backend=backend, **settings))


def _separately(
    query: Array,
    key: Array,
    *arrays: Array,
    axes: Any,
    form: Any,
    rotation: Rotation | None,
    window: int | None,
    **settings: Any,
) -> list[Array]:
    mask, positions, distance_bias = jax.tree.unflatten(form, arrays[5:])
    if rotation:
        count = arrays[4].squeeze((-2, -1))
        steps = next_positions(count, query) if positions is None else positions.squeeze(-1)
        query, key = (rotate(x, steps, rotation) for x in (query, key))
    mask = None if mask is None else jnp.broadcast_to(mask, (*key.shape[:-2], 1, key.shape[-2]))
    query, *cache, start = APPEND(query, key, *arrays[:5], mask, axes=axes, backend=None)
    rules = Mask(True, start.squeeze((-2, -1)), cache[2].squeeze(-2), window=window)
    return [
        attend(query, *cache[:2], rules, bias=Bias(by_distance=distance_bias), **settings),
        *cache,
    ]


def _native(
    *arrays: Array,
    axes: Any,
    form: Any,
    rotation: Rotation | None,
    window: int | None,
    **settings: Any,
) -> list[Array]:
    query, (mask, positions, distance_bias) = arrays[0], jax.tree.unflatten(form, arrays[7:])
    if mask is not None:
        mask = jnp.broadcast_to(mask, (*query.shape[:-2], *mask.shape[-2:]))
    rotation = rotation or Rotation(query.shape[-1] // settings["heads"])
    angles, numbers = rotation.for_kernel(positions, query)
    steps = [native.in_rows(widen(a), query) for a in arrays[:3]]
    # XLA would copy an array that is reshaped and then updated, so these have the carry's shapes.
    cache = [*arrays[3:5], arrays[5].squeeze(-2), arrays[6].squeeze((-2, -1))]
    found = native.call(
        "cached_attention",
        [
            *steps,
            *cache,
            native.in_rows(mask, query),
            *angles,
            native.in_rows(distance_bias, query),
        ],
        [typed(a.shape, a.dtype) for a in (steps[0], *cache)],
        aliases={3: 1, 4: 2, 5: 3, 6: 4},
        rounds=rounds(query),
        **numbers | settings | rule_numbers(Mask(causal=True, window=window)),
    )
    return [y.reshape(a.shape) for y, a in zip(found, (query, *arrays[3:7]), strict=True)]


def _why_unsupported(*types: Any, rotation: Rotation | None, **settings: Any) -> str | None:
    if [a.dtype for a in types[3:7]] != [np.float32, np.float32, np.bool, np.int32]:
        return "it takes a float32 cache"
    # It does not round the rotated query and key to a narrower dtype.
    dtypes = {np.dtype(np.float32), *(() if rotation else [np.dtype(jnp.bfloat16)])}
    return None if {a.dtype for a in types[:3]} <= dtypes else "it takes float32"


CACHED = Op(
    "cached_attention",
    _separately,
    [Implementation(native.BACKEND, _native, _why_unsupported, always)],
    broadcasts=[7, 8, 9],
    core_ndim=2,
    results_like=_types,
)
