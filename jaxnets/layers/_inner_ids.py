"""Checks the ids that reach a model's embeddings from its other layers."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxnets.layers._base import Layer, Params
from jaxnets.layers._capture import apply_watched
from jaxnets.layers._containers import Sequential
from jaxnets.layers._embedding import Embedding, EmbeddingBag, out_of_range
from jaxnets.layers._paths import walk


class InnerIds:
    """Checks the ids of the embeddings whose input is known only by running the model.

    A compiled program cannot raise for an id outside its table, and gives NaN. `Layer._lookups`
    checks a table that gets the model's own input, and this class checks all the others. An
    instance is falsy if there are no others.
    """

    def __init__(self, model: Layer) -> None:
        self._model = model
        tables = (pair for pair in walk(model) if isinstance(pair[1], Embedding | EmbeddingBag))
        first = first_path(model)
        self.tables: dict[str, Any] = {
            path: layer for path, layer in tables if path != first and layer._is_built_in
        }

    def __bool__(self) -> bool:
        return bool(self.tables)

    def find(self, params: Params, state: Any, x: Any, mask: Any, keywords: Any) -> list[Any]:
        """Returns `{path: id}` for each look-up, where the id is one out of range, or 0 if none is.

        Under `jit`, the work that the ids do not depend on is dropped.
        """
        found = []

        def watch(path: str, value: Any, inputs: Any) -> None:
            if path in self.tables and hasattr(ids := inputs[0], "dtype"):
                ids = ids if ids.dtype.itemsize >= 4 else ids.astype(jnp.int32)
                wrong = (ids < 0) | (ids >= self.tables[path].vocabulary)
                ids = jnp.where(wrong if inputs[1] is None else wrong & inputs[1], ids, 0)
                lowest = ids.min(initial=0)
                found.append({path: jnp.where(lowest < 0, lowest, ids.max(initial=0))})

        apply_watched(self._model, watch, params, x, mask=mask, state=state, **keywords or {})
        return found

    def check(self, found: list[Any]) -> None:
        """Raises if `find`, for one call or mapped over rows, found an id out of range."""
        for by_path in found:
            for path, ids in by_path.items():
                if (ids := np.asarray(ids)).any():
                    raise out_of_range(self.tables[path], ids[ids != 0][0])


def first_path(model: Layer) -> str:
    """Returns the path of the layer that gets the model's input through `Sequential`s alone."""
    names = []
    while isinstance(model, Sequential) and model._is_built_in and model._children:
        name, model = next(iter(model._children.items()))
        names.append(name)
    return "/".join(names)
