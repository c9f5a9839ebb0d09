"""Row-sparse updates: a step differentiates and optimises only the table rows that it reads.

A dense gradient would be as large as the table, and the optimiser would sweep all of it.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxnets.layers.base import Params, TablePath
from jaxnets.layers.embedding import Rows, take


def _keys(path: Any) -> tuple[Any, ...]:
    return tuple(getattr(key, "key", None) for key in path)


def _put(table: Array, ids: Array, rows: Array) -> Array:
    return table.at[ids].set(rows, mode="drop", wrap_negative_indices=False)


@dataclasses.dataclass(frozen=True)
class Selection:
    """The rows of one table that a batch reads."""

    path: TablePath
    parameters: frozenset[TablePath]  # the paths of all of the model's
    ids: Array  # each row once, among -1s
    slots: Array  # for each row of the table that is read, its place in `ids`

    @classmethod
    def of(cls, params: Params, path: TablePath, ids: Array, slots: Array) -> "Selection":
        """Finds the distinct ids without sorting: each claims its row's slot, and one wins.

        `slots` is scratch space, passed from step to step because clearing it would cost more
        than the step.
        """
        ids = ids.ravel()
        places = jnp.arange(ids.size, dtype=slots.dtype)
        slots = _put(slots, ids, places)
        parameters = frozenset(_keys(path) for path, _ in jax.tree.leaves_with_path(params))
        return cls(path, parameters, jnp.where(take(slots, ids, -1) == places, ids, -1), slots)

    def _on_tables(self, function: Any, tree: Any, *others: Any) -> Any:
        """Maps over the table and over the optimiser's arrays for it; elsewhere keeps `tree`."""

        def visit(path: Any, leaf: Any, *rest: Any) -> Any:
            # An optimiser's array belongs to the parameter with the longest path that ends its own.
            endings = (_keys(path[i:]) for i in range(len(path)))
            owner = next((keys for keys in endings if keys in self.parameters), None)
            return function(leaf, *rest) if owner == self.path else leaf

        return jax.tree.map_with_path(visit, tree, *others)

    def _is_by_row(self, array: Array) -> bool:
        return array.shape[:1] == self.slots.shape

    def gather(self, tree: Any) -> Any:
        return self._on_tables(lambda a: take(a, self.ids, 0) if self._is_by_row(a) else a, tree)

    def as_table(self, gathered: Any) -> Any:
        """Gathered parameters in the form that the model can apply."""
        return self._on_tables(lambda rows: Rows(rows, self.slots), gathered)

    def scatter(self, gathered: Any, tree: Any) -> Any:
        """`gathered`, with its rows written back into the tables of `tree`."""

        def write(rows: Array, table: Array) -> Array:
            return _put(table, self.ids, rows) if self._is_by_row(table) else rows

        return self._on_tables(write, gathered, tree)
