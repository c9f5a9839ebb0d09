"""Array helpers for the ops, chiefly for their reference definitions.

Reductions keep their axes. An axis is a position, or the name of a mesh axis that the array is
split over, so a reference can also run on one shard.
"""

import math
from collections.abc import Hashable, Iterable

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.typing import DTypeLike

Axes = tuple[Hashable, ...]


def typed(shape: Iterable[int], dtype: DTypeLike = jnp.float32) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(tuple(shape), dtype)


def widen(x: Array) -> Array:
    """Returns `x` in the dtype to accumulate in: floats get at least 32 bits."""
    narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
    return x.astype(jnp.float32) if narrow else x


def keep(x: Array, mask: Array | None, fill: float = 0) -> Array:
    """Returns `x` with `fill` where `mask` is False. A mask of None keeps everything."""
    return x if mask is None else jnp.where(mask, x, jnp.array(fill, x.dtype))


def _split(axes: Axes) -> tuple[tuple[int, ...], Axes]:
    positions = tuple(a for a in axes if isinstance(a, int))
    return positions, tuple(a for a in axes if a not in positions)


def count(x: Array, axes: Axes) -> int:
    """Returns how many elements a reduction takes in, on all the shards together."""
    return math.prod(x.shape[a] if isinstance(a, int) else lax.axis_size(a) for a in axes)


def first_index(x: Array, axes: Axes) -> Array | int:
    """Returns where this shard of `x` begins along its last axis, which `axes` may split."""
    names = _split(axes)[1]
    return lax.axis_index(names) * x.shape[-1] if names else 0


def total(x: Array, axes: Axes) -> Array:
    positions, names = _split(axes)
    x = jnp.sum(x, positions, keepdims=True) if positions else x
    return lax.psum(x, names) if names else x


def lowest(x: Array) -> float:
    if jnp.issubdtype(x.dtype, jnp.floating):
        return -jnp.inf
    return False if x.dtype == jnp.bool else jnp.iinfo(x.dtype).min


def peak(x: Array, axes: Axes) -> Array:
    """Returns the maximum, with no gradient. It may miss a NaN, as XLA's maximum does."""
    positions, names = _split(axes)
    x = jnp.max(lax.stop_gradient(x), positions, keepdims=True, initial=lowest(x))
    return lax.pmax(x, names) if names else x


def shifted(x: Array, mask: Array | None, axes: Axes) -> Array:
    """Returns `x` minus its maximum, widened, with -inf where `mask` is False."""
    x = keep(widen(x), mask, -jnp.inf)
    return keep(x - peak(x, axes), mask, -jnp.inf)


def product(x: Array, weight: Array, dtype: DTypeLike | None = None) -> Array:
    """Returns `x @ weight`, for arrays of one rank, accumulated in `dtype` if that is given.

    It is a single matrix product unless `vmap` has batched the weight.
    """
    if math.prod(weight.shape[:-2]) == 1:
        return jnp.dot(x, weight.reshape(weight.shape[-2:]), preferred_element_type=dtype)
    return jnp.matmul(x, weight, preferred_element_type=dtype)


def group_shape(x: Array, *weights: Array, core_ndim: int) -> tuple[int, ...]:
    """Returns the leading shape of the groups: the sets of weights that `vmap` has batched.

    Each group serves consecutive rows of `x`. If no weight is batched, all the sizes are 1.
    """
    varying = [d + 1 for w in weights for d, size in enumerate(w.shape[:-core_ndim]) if size > 1]
    split = max(varying, default=0)
    return (*x.shape[:split], *(1 for _ in x.shape[split:-core_ndim]))


def in_groups(x: Array, *weights: Array, core_ndim: int) -> list[Array]:
    """Returns each weight broadcast to `group_shape`, with those axes merged into one."""
    leading = group_shape(x, *weights, core_ndim=core_ndim)
    spread = (jnp.broadcast_to(w, leading + w.shape[-core_ndim:]) for w in weights)
    return [w.reshape(math.prod(leading), *w.shape[-core_ndim:]) for w in spread]


def sum_to(x: Array, shape: tuple[int, ...]) -> Array:
    """Undoes a broadcast from `shape`, which has the rank of `x`."""
    return total(x, tuple(d for d, size in enumerate(shape) if size != x.shape[d]))
