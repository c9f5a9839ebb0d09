"""A model, its parameters and its state in one safetensors file. See docs/formats.md."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxnets import _model_file
from jaxnets._io import PathLike
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._checks import check_model
from jaxnets.layers._registry import describe, from_json

__all__ = ["Checkpoint", "load", "save"]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A checkpoint holds a model with its arrays and metadata, as `load` returns them.

    It unpacks as `model, params, state`, and `metadata` is read by name.

    - `model` is a layer.
    - `params` is a nested dict of arrays, shaped like the result of `model.init`.
    - `state` is shaped like the result of `model.init_state`, and is `{}` if there is none.
    - `metadata` is a dict of values that JSON can hold. If it has `input_names`, a `Predictor` of
      this model matches a data frame's columns by name.
    """

    model: Layer
    params: Params = dataclasses.field(repr=False)
    state: State = dataclasses.field(default_factory=dict, repr=False)
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        # `Predictor(*checkpoint)` is given no metadata, so the names travel with the model.
        names = self.metadata.get("input_names") if isinstance(self.metadata, Mapping) else None
        if isinstance(names, list | tuple) and isinstance(self.model, Layer):
            object.__setattr__(self, "model", copy.copy(self.model))
            object.__setattr__(self.model, "_input_names", tuple(map(str, names)))

    def __iter__(self) -> Iterator[Any]:
        """Yields `model`, `params` and `state`."""
        return iter((self.model, self.params, self.state))


def save(
    path: PathLike,
    model: Layer,
    params: Params,
    state: State | None = None,
    *,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Writes a model, its parameters and its state to one `.safetensors` file at `path`.

    Every layer class in `model` must be registered. `params` and `state` are nested dicts, lists
    and tuples of arrays of any shape, scalars and PRNG keys. `metadata` is a mapping of values that
    JSON can hold. An existing file is replaced atomically: whole or not at all.
    """
    check_model(model)
    trees = {"params": params, "state": state or {}}
    _model_file.write(
        Path(path), describe(model), trees, metadata=model._input_metadata | dict(metadata or {})
    )


def load(path: PathLike) -> Checkpoint:
    """Reads a file that `save` wrote, in this release or an earlier one, as a `Checkpoint`.

    No code from the file is run. Arrays keep their shapes and dtypes. 64-bit arrays come back as
    NumPy arrays unless JAX's 64-bit mode is on, so nothing is rounded.
    """
    with _model_file.reading(Path(path)) as (header, tree):
        params, state = tree("params"), tree("state")
        return Checkpoint(from_json(header["model"]), params, state, header["metadata"])
