"""Checks the public functions' arguments and brings them into the form that ops take."""

import functools
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxnets_kernels.meshes import like_rows_of, partitioned_automatically

Axis = int | Sequence[int] | None
P = ParamSpec("P")
T = TypeVar("T")


def compiled(*static: str, by_rows: bool = False) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Jits a public function, so that an eager call repeats neither its checks nor its tracing.

    With `by_rows`, its arguments may be split in any way over an explicit mesh. Its result is then
    split like the leading axes of the first.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def on_any_mesh(*arrays: Any, **settings: Any) -> Any:
            bound = functools.partial(function, **settings)
            return partitioned_automatically(bound, arrays, lambda y: like_rows_of(arrays[0], y))

        traced = on_any_mesh if by_rows else function
        jitted = jax.jit(traced, static_argnames=(*static, "backend"), inline=True)

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if "axis" in static:  # a static argument must be hashable
                if len(args) > 1 and type(args[-1]) is list and len(args) == axis_position + 1:
                    args = (*args[:-1], tuple(args[-1]))
                elif type(kwargs.get("axis")) is list:
                    kwargs["axis"] = tuple(kwargs["axis"])
            return jitted(*args, **kwargs)

        names = function.__code__.co_varnames
        axis_position = names.index("axis") if "axis" in static else -1
        return wrapper

    return decorate


def is_traced(tree: Any) -> bool:
    """Whether any array in `tree` is a tracer, as under `jit`, so that its value is unknown."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def to_axes(axis: Axis, x: Array) -> tuple[int, ...]:
    """Returns `axis` as a sorted tuple of non-negative axes of `x`."""
    if axis is None:
        return tuple(range(x.ndim))
    try:
        axes = [operator.index(a) for a in (axis if isinstance(axis, Sequence) else [axis])]
    except TypeError:
        raise TypeError(f"axis: expected an integer, integers or None, got {axis!r}") from None
    if any(not -x.ndim <= a < x.ndim for a in axes):
        expected = f"{-x.ndim} to {x.ndim - 1}" if x.ndim else "None"
        raise ValueError(f"axis: expected {expected} for an array of shape {x.shape}, got {axis}")
    if len(unique := {a % x.ndim for a in axes}) < len(axes):
        raise ValueError(f"axis: expected distinct axes of shape {x.shape}, got {axis}")
    return tuple(sorted(unique))


def to_real(name: str, x: ArrayLike) -> Array:
    x = jnp.asarray(x)
    if not any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool)):
        raise TypeError(f"{name}: expected real numbers, got dtype {x.dtype}")
    return x


def to_float(name: str, x: ArrayLike) -> Array:
    """Returns `x` if it is floating point, and otherwise converts it as `jnp.mean` would."""
    x = to_real(name, x)
    if jnp.issubdtype(x.dtype, jnp.floating):
        return x.astype(x.dtype)  # drops a weak type
    return x.astype(jnp.float64 if x.dtype.itemsize == 8 else jnp.float32)


def to_float_pair(name: str, y: ArrayLike, g: ArrayLike) -> tuple[Array, Array]:
    """Checks a forward result and its cotangent, and promotes them to one dtype."""
    y, g = to_float(name, y), to_float("g", g)
    if g.shape != y.shape:
        raise ValueError(f"g: expected the shape of {name}, {y.shape}, got {g.shape}")
    dtype = jnp.promote_types(y.dtype, g.dtype)
    return y.astype(dtype), g.astype(dtype)


def to_mask(name: str, mask: ArrayLike | None, shape: tuple[int, ...]) -> Array | None:
    """Checks that `mask` is boolean and broadcasts to `shape`, and gives it that rank."""
    if mask is None:
        return None
    mask = jnp.asarray(mask)
    if mask.dtype != jnp.bool:
        raise TypeError(f"{name}: expected dtype bool (True means keep), got {mask.dtype}")
    return aligned(name, mask, shape)


def to_integers(name: str, values: ArrayLike, shape: tuple[int, ...]) -> Array:
    """Checks that `values` are integers that broadcast to `shape`, and gives them that rank."""
    values = jnp.asarray(values)
    if not jnp.issubdtype(values.dtype, jnp.integer):
        raise TypeError(f"{name}: expected integers, got dtype {values.dtype}")
    return aligned(name, values, shape)


def aligned(name: str, x: Array, shape: tuple[int, ...]) -> Array:
    """Checks that `x` broadcasts to `shape`, and adds leading axes until it has that rank."""
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.ndim > len(shape) or any(size not in (1, full) for size, full in pairs):
        raise ValueError(f"{name}: expected a shape that broadcasts to {shape}, got {x.shape}")
    return jnp.expand_dims(x, range(len(shape) - x.ndim))


def to_number(name: str, value: Any, low: float, high: float) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name}: expected a Python number, got {type(value).__name__}")
    if not low <= float(value) <= high:
        raise ValueError(f"{name}: expected a number from {low} to {high}, got {value}")
    return float(value)
