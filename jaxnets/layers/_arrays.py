"""What layers do to their arrays: draw new weights, choose a dtype, and broadcast a vector."""

import math

import jax
import jax.numpy as jnp
from jax import Array


def new_weights(key: Array, shape: tuple[int, ...], fan_in: int) -> Array:
    """Uniform with variance `1 / fan_in` (LeCun's), so that a product keeps its input's scale."""
    limit = math.sqrt(3 / fan_in)
    # Drawn flat, the same numbers compile up to ten times as fast for a convolution's shape.
    return jax.random.uniform(key, (math.prod(shape),), jnp.float32, -limit, limit).reshape(shape)


def in_one_dtype(x: Array, *params: Array) -> list[Array]:
    """All in the dtype to compute in: a 16-bit input's, and otherwise the widest among them."""
    arrays = [x, *map(jnp.asarray, params)]
    widest = max((a.dtype for a in arrays), key=lambda dtype: dtype.itemsize)
    return [a.astype(x.dtype if x.dtype.itemsize < 4 else widest) for a in arrays]


def as_row(vector: Array, x: Array) -> Array:
    """`vector` with leading axes of size 1, up to the rank of `x`."""
    return jnp.expand_dims(vector, range(x.ndim - jnp.ndim(vector)))
