"""Layers with the names of their tensors, from which comes one table for reading and writing."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxnets._trees import name_of
from jaxnets.layers._base import Layer
from jaxnets.layers._composite import Composite
from jaxnets.layers._containers import Sequential
from jaxnets.layers._dropout import Dropout

# PyTorch's names for our arrays. It calls any other "weight".
_ARRAY_NAMES = {"bias": "bias", "mean": "running_mean", "variance": "running_var"}
# By a weight's rank, the order of PyTorch's axes that gives ours.
_AXES = {2: (1, 0), 4: (2, 3, 1, 0)}


class Module(NamedTuple):
    """The PyTorch module that holds a layer's arrays.

    Attributes:
        name: Such as `"encoder.layer.0.output.dense"`.
        number: Which of `parts` equal slices of its outputs the layer is, as in a fused QKV.
        parts: How many layers the module fuses.
        is_in_out: Whether its weight is `(in, out)` like ours, and not `(out, in)`.
        copies: Other modules that are always tied to it. A file may have any of them.
        tied_to: The embedding that stands in for its weight, if a file has none.
        shares_bias: Whether the module that holds it has a copy of its bias.
    """

    name: str
    number: int = 0
    parts: int = 1
    is_in_out: bool = False
    copies: tuple[str, ...] = ()
    tied_to: str = ""
    shares_bias: bool = False


class Rows(NamedTuple):
    """One array, which is the tensor `name` of this `shape`, or its rows from `first` on."""

    name: str
    shape: tuple[int, ...]
    first: int = 0


Names = Mapping[str, str | Module | Rows]  # by the path of a layer, or for `Rows`, of an array


class Part:
    """A layer with the names of its tensors. A layer with no children needs just one name."""

    def __init__(self, layer: Layer, names: str | Module | Names = "") -> None:
        self.layer = layer
        given = names if isinstance(names, Mapping) else {"": names} if names else {}
        self.names = {p: Module(own) if isinstance(own, str) else own for p, own in given.items()}

    def under(self, path: str, prefix: str = "") -> dict[str, Module | Rows]:
        """Returns the names for where the layer is at `path`, and its module is within `prefix`."""
        return {
            f"{path}/{inner}".strip("/"): own._replace(name=prefix + own.name)
            for inner, own in self.names.items()
        }


def joined(layer: Composite, *children: Part) -> Part:
    """Returns a composite with the names of its children, which are given in its own order."""
    pairs = zip(layer._children, children, strict=True)
    return Part(layer, {p: own for name, child in pairs for p, own in child.under(name).items()})


def chain(*parts: Part) -> Part:
    return joined(Sequential(*(part.layer for part in parts)), *parts)


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """Where one of our arrays, of `shape`, lies in a tensor.

    Attributes:
        names: The tensor's name, and then those of its copies.
        stored_shape: The tensor's shape.
        shape: The array's.
        source: What the architecture says of it.
        axes: The order in which to read the tensor's axes.
        index: The array's part of the result.
        stand_in: The tensor to read if a file has none of `names`.
    """

    names: tuple[str, ...]
    stored_shape: tuple[int, ...]
    shape: tuple[int, ...]
    source: Module | Rows
    axes: tuple[int, ...] | None = None
    index: tuple[Any, ...] = ()
    stand_in: str = ""

    def read(self, tensor: np.ndarray) -> np.ndarray:
        return self._view(tensor).reshape(self.shape)

    def write(self, tensor: np.ndarray, array: np.ndarray) -> None:
        view = self._view(tensor)
        view[...] = array.reshape(view.shape)

    def _view(self, tensor: np.ndarray) -> np.ndarray:
        return (tensor.transpose(self.axes) if self.axes else tensor)[self.index]


def entries_of(part: Part) -> tuple[Any, Any]:
    """Returns the model's parameters and state, with an `Entry` in place of each array."""

    def entry(keys: Any, like: Any) -> Entry:
        path = name_of(keys[1:], "/")
        layer, _, array = path.rpartition("/")
        source = part.names.get(path) or part.names[layer]
        if isinstance(source, Module):
            return _in_module(source, array, like.shape)
        rows = slice(source.first, source.first + math.prod(like.shape[:-1]))
        index = (..., rows, slice(None)) if len(source.shape) > 1 else ()
        return Entry((source.name,), source.shape, like.shape, source, index=index)

    return jax.tree.map_with_path(entry, _types_of(part.layer))


def _in_module(module: Module, array: str, shape: tuple[int, ...]) -> Entry:
    suffix, owners = _ARRAY_NAMES.get(array, "weight"), [module.name, *module.copies]
    if module.shares_bias and array == "bias" and "." in module.name:
        owners.append(module.name.rpartition(".")[0])
    axes = _AXES[len(shape)] if array == "weight" and not module.is_in_out else None
    whole = (*shape[:-1], shape[-1] * module.parts)
    return Entry(
        tuple(f"{owner}.{suffix}" for owner in owners),
        tuple(whole[axes.index(axis)] for axis in range(len(axes))) if axes else whole,
        shape,
        module,
        axes,
        (..., slice(module.number * shape[-1], (module.number + 1) * shape[-1])),
        f"{module.tied_to}.weight" if module.tied_to and array == "weight" else "",
    )


@functools.lru_cache(256)
def _types_of(layer: Layer) -> tuple[Any, Any]:
    """Returns the shapes of a layer's parameters and state. Equal layers are traced only once."""
    params, state = dict[str, Any](), dict[str, Any]()
    if isinstance(layer, Composite):
        for name, child in layer._children.items():
            params[name], own = _types_of(child)
            state |= {name: own} if own else {}
        if not layer._overrides("init"):
            return params, state
        for name in params:  # so that only its own arrays are traced
            layer = layer._with_child(name, Dropout(0))
    own_params, own_state = jax.eval_shape(
        lambda: (layer.init(jax.random.key(0)), layer.init_state())
    )
    return own_params | params, own_state | state
