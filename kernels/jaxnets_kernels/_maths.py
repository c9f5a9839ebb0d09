"""What the reference definitions are written in.

Reductions keep their axes. An axis is a position, or the name of a mesh axis that the array is
split over, so a reference also serves one shard.
"""

import math
from collections.abc import Hashable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

Axes = tuple[Hashable, ...]


def widen(x: Array) -> Array:
    """`x` in the dtype to accumulate in: floats get at least 32 bits."""
    narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
    return x.astype(jnp.float32) if narrow else x


def keep(x: Array, mask: Array | None, fill: float = 0) -> Array:
    return x if mask is None else jnp.where(mask, x, jnp.array(fill, x.dtype))


def _split(axes: Axes) -> tuple[tuple[int, ...], Axes]:
    positions = tuple(a for a in axes if isinstance(a, int))
    return positions, tuple(a for a in axes if a not in positions)


def total(x: Array, axes: Axes) -> Array:
    positions, names = _split(axes)
    x = jnp.sum(x, positions, keepdims=True)
    return lax.psum(x, names) if names else x


def lowest(x: Array) -> float:
    if jnp.issubdtype(x.dtype, jnp.floating):
        return -jnp.inf
    return False if x.dtype == jnp.bool else jnp.iinfo(x.dtype).min


def peak(x: Array, axes: Axes) -> Array:
    """The maximum, as a constant. XLA's may lose a NaN."""
    positions, names = _split(axes)
    x = jnp.max(lax.stop_gradient(x), positions, keepdims=True, initial=lowest(x))
    return lax.pmax(x, names) if names else x


def shifted(x: Array, mask: Array | None, axes: Axes) -> Array:
    """`x` less its maximum, widened, with -inf where masked."""
    x = keep(widen(x), mask, -jnp.inf)
    return keep(x - peak(x, axes), mask, -jnp.inf)


def product(x: Array, weight: Array, dtype: DTypeLike | None = None) -> Array:
    """`x @ weight`, of one rank; a single matrix product unless `vmap` has batched the weight.

    `dtype` is the one to sum in, where it is not theirs.
    """
    if math.prod(weight.shape[:-2]) == 1:
        return jnp.dot(x, weight.reshape(weight.shape[-2:]), preferred_element_type=dtype)
    return jnp.matmul(x, weight, preferred_element_type=dtype)


def group_shape(x: Array, *weights: Array, core_ndim: int) -> tuple[int, ...]:
    """Leading axes for the weights such that each set of them serves one run of the rows of `x`.

    They are all 1 unless `vmap` has batched a weight.
    """
    varying = [d + 1 for w in weights for d, size in enumerate(w.shape[:-core_ndim]) if size > 1]
    split = max(varying, default=0)
    return (*x.shape[:split], *(1 for _ in x.shape[split:-core_ndim]))


def in_groups(x: Array, *weights: Array, core_ndim: int) -> list[Array]:
    """Each weight with a single leading axis, for those sets."""
    leading = group_shape(x, *weights, core_ndim=core_ndim)
    spread = (jnp.broadcast_to(w, leading + w.shape[-core_ndim:]) for w in weights)
    return [w.reshape(math.prod(leading), *w.shape[-core_ndim:]) for w in spread]


def sum_to(x: Array, shape: tuple[int, ...]) -> Array:
    """Undoes a broadcast from `shape`, which has the rank of `x`."""
    return total(x, tuple(d for d, size in enumerate(shape) if size != x.shape[d]))
