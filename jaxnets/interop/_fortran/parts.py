"""A model as the writers walk it: each layer with its arrays, and its path for errors."""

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
    layer: Any
    params: Params
    state: State | None
    target: str  # what it is being written for
    keys: tuple[str, ...] = ()

    @property
    def inputs(self) -> int | None:
        """None for a layer that takes any width."""
        return getattr(self.layer, "inputs", getattr(self.layer, "features", None))

    def children(self) -> dict[str, "Part"]:
        run = self.layer._begin(self.params, self.state, None)
        return {
            key: Part(layer, run.params[key], run.state.get(key), self.target, (*self.keys, key))
            for key, layer in run.children.items()
        }

    def in_turn(self) -> Iterator["Part"]:
        """Itself; or for nested `Sequential`s and `MLP`s, the layers inside."""
        if type(self.layer) not in (Sequential, MLP):  # a subclass may compute something else
            yield self
            return
        for child in self.children().values():
            yield from child.in_turn()

    def input_width(self) -> int | None:
        """That of the first layer inside that has one."""
        for part in self.in_turn():
            inner = part.children().values() if type(part.layer) is Residual else ()
            if width := part.inputs or next(filter(None, map(Part.input_width, inner)), None):
                return width
        return None

    def arrays(self, kind: str, **shapes: tuple[int, ...]) -> list[np.ndarray]:
        """From its `"params"` or its `"state"`, in float64."""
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
