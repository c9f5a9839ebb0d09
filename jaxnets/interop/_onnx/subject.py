"""What is exported: a model in float32 or float64, with an example and its dynamic axes."""

import copy
import dataclasses
import keyword
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnets._errors import InputError
from jaxnets._rows import convert, jax_dtype, to_array
from jaxnets._trees import is_key
from jaxnets.interop._onnx.sizes import FUNCTIONS
from jaxnets.layers._base import Layer
from jaxnets.layers._embedding import Embedding


@dataclasses.dataclass(frozen=True)
class Subject:
    model: Layer
    weights: Any  # the parameters and the state
    x: np.ndarray
    mask: np.ndarray | None
    axes: dict[int, str]  # the dynamic ones, and their names

    @property
    def sizes(self) -> dict[str, int]:
        return {name: self.x.shape[axis] for axis, name in self.axes.items()}

    def shape_at(self, sizes: Mapping[str, Any]) -> tuple[Any, ...]:
        return tuple(sizes.get(self.axes.get(i, ""), n) for i, n in enumerate(self.x.shape))

    def apply(self, weights: Any, x: Any, mask: Any = None) -> Any:
        return self.model.apply(weights[0], x, mask=mask, state=weights[1])


def prepare(model: Layer, weights: Any, example: Any, mask: Any, dynamic_axes: Any) -> Subject:
    """Checks the arguments. JAX's 64-bit mode must be on just if the model is float64."""
    try:
        x = np.asarray(to_array(example))
        x = x.astype(float if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype.newbyteorder("="))
        held = convert(x, jax_dtype(x))
    except (OverflowError, TypeError, ValueError) as error:
        raise InputError(f"example: {error}") from None
    if not x.size or x.dtype.kind == "c":
        raise InputError(f"example: expected some real numbers, got {x.dtype} of shape {x.shape}")
    if mask is not None:
        mask = np.asarray(mask)
        if mask.dtype != bool or mask.shape != x.shape[: mask.ndim]:
            raise InputError(
                f"mask: expected booleans whose shape begins that of the example, {x.shape}, "
                f"got {mask.dtype} of shape {mask.shape}"
            )
    x = held if x.dtype.kind == "f" else x
    return Subject(_widened(model), jax.tree.map(_wide, weights), x, mask, _named(dynamic_axes, x))


def _wide(leaf: Any) -> Any:
    if not hasattr(leaf, "dtype") or is_key(leaf):
        return leaf
    narrow = jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype.itemsize < 4
    return np.asarray(leaf, np.float32 if narrow else None)


def _widened(setting: Any) -> Any:
    """A copy in which no embedding rounds its rows to 16 bits."""
    if type(setting) in (tuple, list):
        return type(setting)(map(_widened, setting))
    if not (isinstance(setting, Layer) and dataclasses.is_dataclass(setting)):
        return setting
    layer = copy.copy(setting)
    for field in dataclasses.fields(layer):
        rounds = isinstance(layer, Embedding) and field.name == "dtype"
        object.__setattr__(
            layer, field.name, None if rounds else _widened(getattr(layer, field.name))
        )
    return layer


def _named(given: Any, x: np.ndarray) -> dict[int, str]:
    listed: list[Any] = list(given) if np.iterable(given) else [None]
    fits = all(isinstance(a, numbers.Integral) and -x.ndim <= int(a) < x.ndim for a in listed)
    if not fits or len(axes := [int(a) % x.ndim for a in listed]) > len(set(axes)):
        raise InputError(
            f"dynamic_axes: expected distinct axes of the example's shape {x.shape}, "
            f"such as (0,), got {given!r}"
        )
    if not isinstance(given, Mapping):
        later = sorted(set(axes) - {0})
        usual = {1: ["length"], 2: ["height", "width"]}.get(len(later), [f"axis{a}" for a in later])
        return {axis: usual[later.index(axis)] if axis else "batch" for axis in sorted(axes)}
    names = list(given.values())
    if not all(map(_is_name, names)) or len(set(names)) < len(names):
        raise InputError(f"dynamic_axes: expected distinct names such as 'batch', got {names}")
    return dict(sorted(zip(axes, names, strict=True)))


def _is_name(name: Any) -> bool:
    plain = isinstance(name, str) and name.isascii() and name.isidentifier()
    return plain and not keyword.iskeyword(name) and name not in FUNCTIONS
