"""A view of a model for the two Fortran writers: each layer with its arrays and its path."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from jaxnets._errors import InputError
from jaxnets.layers._base import Params, State
from jaxnets.layers._checks import unpack
from jaxnets.layers._containers import Residual, Sequential
from jaxnets.layers._dense import MLP


@dataclasses.dataclass(frozen=True)
class Part:
    """A layer with its parameters and state. `keys` is its path in the model, for errors."""

    layer: Any
    params: Params
    state: State | None
    target: str  # the output format's name, for errors
    keys: tuple[str, ...] = ()

    @property
    def inputs(self) -> int | None:
        """The layer's input width, or None if it accepts any width."""
        return getattr(self.layer, "inputs", getattr(self.layer, "features", None))

    def children(self) -> dict[str, "Part"]:
        run = self.layer._begin(self.params, self.state, None)
        return {
            key: Part(layer, run.params[key], run.state.get(key), self.target, (*self.keys, key))
            for key, layer in run.children.items()
        }

    def flatten(self) -> Iterator["Part"]:
        """Yields the layers inside nested `Sequential`s and `MLP`s in order, or else this layer."""
        if type(self.layer) not in (Sequential, MLP):  # a subclass may compute something else
            yield self
            return
        for child in self.children().values():
            yield from child.flatten()

    def input_width(self) -> int | None:
        """Returns the input width of the first layer inside that fixes one."""
        for part in self.flatten():
            inner = part.children().values() if type(part.layer) is Residual else ()
            if width := part.inputs or next(filter(None, map(Part.input_width, inner)), None):
                return width
        return None

    def arrays(self, kind: str, **shapes: tuple[int, ...]) -> list[np.ndarray]:
        """Returns the named arrays in float64. `kind` is `"params"` or `"state"`."""
        arrays = unpack(self.layer, getattr(self, kind), kind, **shapes)
        return [np.asarray(array, np.float64) for array in arrays]

    def check_follows(self, width: int) -> None:
        if self.inputs not in (None, width):
            self.refuse(f"it follows a layer with {width} outputs")

    def check_finite(self, array: np.ndarray, dtype: Any) -> None:
        if not np.isfinite(array.astype(dtype)).all():
            self.refuse(f"it comes to numbers that are not finite in {np.dtype(dtype)}")

    def refuse(self, reason: str) -> NoReturn:
        where = f"layer {'/'.join(self.keys)}, " if self.keys else ""
        raise InputError(f"cannot save {where}{self.layer!r}, for {self.target}: {reason}")
