"""Checks of a layer's settings and arguments, with errors that say what it expected and got."""

import numbers
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxnets._errors import InputError
from jaxnets.layers._base import Layer
from jaxnets_kernels import to_float, to_number

# The limits on settings, far above any real model's. A few bytes of a model file could otherwise
# ask for gigabytes. docs/formats.md states them.
MOST_SIZE, MOST_LAYERS, MOST_DEPTH, MOST_WINDOW, MOST_FACTOR = 2**31 - 1, 50_000, 64, 2**22, 4096
_MOST_BY_NAME = {"layers": MOST_LAYERS, "axes": 64}


def check_model(model: Any) -> None:
    if not isinstance(model, Layer):
        raise TypeError(f"model: expected a jn.Layer, got {type(model).__name__}")


def is_count(value: Any, least: int) -> bool:
    """Whether `value` is an integer of at least `least`. A bool does not count."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and value >= least  # type: ignore[operator]


def check_sizes(layer: Layer, *names: str) -> None:
    """Requires the named settings to be positive integers within the limits."""
    for name in names:
        if not is_count(value := getattr(layer, name), 1):
            kind = type(layer).__name__
            raise ValueError(f"{kind}: expected {name} to be a positive integer, got {value!r}")
        check_limit(layer, name, value, _MOST_BY_NAME.get(name, MOST_SIZE))


def check_limit(layer: Layer, name: str, value: int, most: int) -> None:
    if value > most:
        raise InputError(f"{type(layer).__name__}: {name} is {value:,}, over the limit of {most:,}")


def check_number(layer: Layer, name: str, low: float, high: float) -> None:
    to_number(f"{type(layer).__name__}'s {name}", getattr(layer, name), low, high)


def check_choice(layer: Layer, name: str, choices: Any) -> None:
    if (value := getattr(layer, name)) not in choices:
        kind = type(layer).__name__
        raise ValueError(f"{kind}: expected {name} to be one of {list(choices)}, got {value!r}")


def check_dtype(layer: Any) -> None:
    """Checks a layer's `dtype`, and stores it as its name, which is all a model file can hold."""
    if isinstance(layer.dtype, type | jnp.dtype):
        object.__setattr__(layer, "dtype", jnp.dtype(layer.dtype).name)
    check_choice(layer, "dtype", (None, "float32", "bfloat16", "float16"))


def unpack(layer: Layer, tree: Any, kind: str = "params", **shapes: tuple[int, ...]) -> list[Any]:
    """Checks that `tree` has exactly the arrays in `shapes`, and returns them in that order.

    `kind` is `"params"` or `"state"`, for the error message.
    """
    is_dict = isinstance(tree, Mapping)
    actual = (
        {name: getattr(leaf, "shape", "...") for name, leaf in tree.items()} if is_dict else None
    )
    if actual != shapes:
        source = "model.init(key)" if kind == "params" else "state=model.init_state()"
        got = actual if is_dict else "None" if tree is None else type(tree).__name__
        raise ValueError(
            f"{layer!r}: expected {kind} {shapes}, got {got}. "
            f"Pass {source}, or the {kind} that training or loading returned."
        )
    return [tree[name] for name in shapes]


def check_input(
    layer: Layer, x: Any, mask: Any, width: int | None = None, axes: tuple[str, ...] = ()
) -> Array:
    """Checks that `x` is `(..., *axes, width)`, and returns it as floats with zeros where masked.

    The zeros matter because padding may hold anything, even NaN. `mask` is None, or a boolean for
    each vector of `x`. A `width` of None allows any size. `axes` names the axes that must come
    before the last.
    """
    x = to_float(f"{layer!r}'s input", x)
    too_few = x.ndim <= len(axes) and (axes or mask is not None)
    if too_few or (width is not None and x.shape[-1:] != (width,)):
        shape = ", ".join(["...", *axes, str(width or "features")])
        raise ValueError(f"{layer!r}: expected input of shape ({shape}), got {x.shape}")
    mask = check_mask(layer, mask, x.shape[:-1])
    return x if mask is None else jnp.where(mask[..., None], x, 0)


def check_key(layer: Layer, key: Any) -> Array:
    if not hasattr(key, "dtype"):
        raise TypeError(f"{layer!r}: expected key=jax.random.key(...) in training, got {key!r}")
    return key


def check_mask(layer: Layer, mask: Any, shape: tuple[int, ...]) -> Array | None:
    if mask is None:
        return None
    mask = mask if hasattr(mask, "dtype") else jnp.asarray(mask)
    if mask.dtype != jnp.bool:
        raise TypeError(f"{layer!r}: expected a boolean mask (True means keep), got {mask.dtype}")
    if mask.shape != shape:
        raise ValueError(f"{layer!r}: expected a mask of shape {shape}, got {mask.shape}")
    return mask
