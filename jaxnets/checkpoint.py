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
    """What `load` returns. It unpacks as `model, params, state`; `metadata` is read by name.

    Attributes:
        model: A layer.
        params: A nested dict of arrays, shaped as by `model.init`.
        state: Likewise, as by `model.init_state`; `{}` for none.
        metadata: A dict of what JSON can hold. With `input_names`, a `Predictor` of this model
            matches a data frame's columns by name.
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
        """The three: `model`, `params` and `state`."""
        return iter((self.model, self.params, self.state))


def save(
    path: PathLike,
    model: Layer,
    params: Params,
    state: State | None = None,
    *,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Writes one `.safetensors` file. A file already there is replaced whole or not at all.

    Args:
        path: The file to write.
        model: A layer whose classes are all registered.
        params: Nested dicts, lists and tuples of arrays of any shape, scalars and PRNG keys.
        state: Likewise.
        metadata: Anything that JSON can hold.
    """
    check_model(model)
    trees = {"params": params, "state": state or {}}
    _model_file.write(
        Path(path), describe(model), trees, metadata=model._input_metadata | dict(metadata or {})
    )


def load(path: PathLike) -> Checkpoint:
    """Reads a file that `save` wrote, in this release or an earlier one. It runs no code.

    Arrays keep their shapes and dtypes. 64-bit ones come back as NumPy arrays unless JAX's 64-bit
    mode is on, so nothing is rounded.
    """
    with _model_file.reading(Path(path)) as (header, tree):
        params, state = tree("params"), tree("state")
        return Checkpoint(from_json(header["model"]), params, state, header["metadata"])
