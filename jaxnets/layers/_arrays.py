"""What layers do to their arrays: draw new weights, choose a dtype, and broadcast a vector."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

Initializer = str | float | Callable[..., Array]
_BY_FAN = [f"{name}_{draw}" for name in ("lecun", "he", "glorot") for draw in ("uniform", "normal")]
_INITIALIZERS = *_BY_FAN, "orthogonal", "zeros"


def check_initializer(layer: Any) -> None:
    given = layer.initializer
    is_deviation = isinstance(given, numbers.Real) and 0 <= float(given) < math.inf
    if not (is_deviation or callable(given) or given in _INITIALIZERS):
        raise ValueError(
            f"{type(layer).__name__}: expected initializer to be one of {list(_INITIALIZERS)}, a "
            f"standard deviation, or a function of (key, shape, dtype), got {given!r}"
        )


def initial_weights(key: Array, shape: tuple[int, ...], initializer: Initializer) -> Array:
    """Draws a float32 weight whose last two axes are the inputs and the outputs."""
    if initializer == "lecun_uniform":
        return lecun_uniform(key, shape, math.prod(shape[:-1]))
    if isinstance(initializer, str):
        named = getattr(jax.nn.initializers, initializer)
        initializer = named if initializer == "zeros" else named()
    elif not callable(initializer):
        initializer = jax.nn.initializers.normal(float(initializer))
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return initializer(key, shape, jnp.float32)


def lecun_uniform(key: Array, shape: tuple[int, ...], fan_in: int) -> Array:
    """Draws uniform weights of variance `1 / fan_in`, so that a product keeps its input's scale."""
    limit = math.sqrt(3 / fan_in)
    # A flat draw gives the same numbers, and for a convolution compiles up to ten times as fast.
    return jax.random.uniform(key, (math.prod(shape),), jnp.float32, -limit, limit).reshape(shape)


def to_common_dtype(x: Array, *params: Array) -> list[Array]:
    """Casts all the arrays to the dtype of `x` if that is 16-bit, and otherwise to the widest."""
    arrays = [x, *map(jnp.asarray, params)]
    widest = max((a.dtype for a in arrays), key=lambda dtype: dtype.itemsize)
    return [a.astype(x.dtype if x.dtype.itemsize < 4 else widest) for a in arrays]


def as_row(vector: Array, x: Array) -> Array:
    """Adds leading axes of size 1 to `vector`, up to the rank of `x`."""
    return jnp.expand_dims(vector, range(x.ndim - jnp.ndim(vector)))
