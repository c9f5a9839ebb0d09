"""Row-sparse updates: a step differentiates and optimises only the table rows that it reads.

A dense gradient would be as large as the table, and the optimiser would sweep all of it.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets._trees import is_float
from jaxnets.layers._base import Layer, Params, TablePath
from jaxnets.layers._embedding import Rows, take
from jaxnets.training import _optimizers
from jaxnets.training._data import Batch

FEW_IDS = 16384  # with this few in a batch, a slot for each costs less than compiling again
# The states of optimisers that apply a step's gradient, or undo its update, in a later step.
_DEFERRING = "MultiStepsState", "ApplyEvery", "LookaheadState", "SAMState", "ScheduleFreeState"
# A miniature table's rows, and those that a batch reads. Adafactor factors from 128 up.
_ROWS, _ROWS_READ = 211, 131


def _keys(path: Any) -> tuple[Any, ...]:
    return tuple(getattr(key, "key", None) for key in path)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Selection:
    """The rows of one table that a batch reads."""

    ids: Any  # the distinct rows, padded with -1
    places: Any  # for each of the batch's ids, where it is in `ids`
    path: TablePath = dataclasses.field(metadata={"static": True})
    size: int = dataclasses.field(metadata={"static": True})  # of the table

    def is_in(self, params: Params) -> bool:
        return any(_keys(path) == self.path for path, _ in jax.tree.leaves_with_path(params))

    def _on_tables(self, function: Any, params: Params, tree: Any, *others: Any) -> Any:
        """Maps over the table and over the optimiser's arrays for it; elsewhere keeps `tree`."""
        parameters = {_keys(path) for path, _ in jax.tree.leaves_with_path(params)}

        def visit(path: Any, leaf: Any, *rest: Any) -> Any:
            # An optimiser's array belongs to the parameter with the longest path that ends its own.
            endings = (_keys(path[i:]) for i in range(len(path)))
            owner = next((keys for keys in endings if keys in parameters), None)
            return function(leaf, *rest) if owner == self.path else leaf

        return jax.tree.map_with_path(visit, tree, *others)

    def gather(self, full: tuple[Params, Any]) -> Any:
        """Parameters and optimiser state, with only these rows of the table."""

        def read(table: Array) -> Array:
            return take(table, self.ids, 0) if table.shape[:1] == (self.size,) else table

        return self._on_tables(read, full[0], full)

    def as_table(self, params: Params) -> Any:
        """Gathered parameters in the form that the model can apply."""
        return self._on_tables(lambda rows: Rows(rows, self.places, self.size), params, params)

    def scatter(self, part: Any, full: tuple[Params, Any]) -> Any:
        """`part`, with its rows written back into the tables of `full`."""

        def write(rows: Array, table: Array) -> Array:
            if table.shape[:1] != (self.size,):
                return rows
            return table.at[self.ids].set(rows, mode="drop", wrap_negative_indices=False)

        return self._on_tables(write, full[0], part, full)


def updates_rows_alone(optimizer: Any, trained: Params, opt_state: Any, table: TablePath) -> bool:
    """Whether the optimiser gives the rows that a batch reads the update that they get densely.

    It does not if it defers updates, or looks across rows as LAMB does. The second is tried out on
    a miniature of the parameters, some steps into a run.
    """
    selection = Selection(np.arange(_ROWS_READ), None, table, _ROWS)
    if not selection.is_in(trained):
        return True
    if _optimizers.find_states(opt_state, *_DEFERRING):
        return False

    def filled(scale: Any, phase: Any, rows: int = _ROWS) -> Params:
        def fill(path: Any, like: Any) -> Array:
            if _keys(path) != table:
                return scale * _optimizers.probe_values((2,) * like.ndim, phase)
            values = scale * _optimizers.probe_values((_ROWS, min(like.shape[1], 2 * _ROWS)), phase)
            return values.at[rows:].set(0)

        return jax.tree.map_with_path(fill, trained)

    def step(gradients: Params, params: Params, state: Any) -> tuple[Params, Any]:
        return _optimizers.update(optimizer, gradients, state, params, {"value": jnp.ones(())})

    def densely(before: tuple[Params, Any], number: Array) -> tuple[tuple[Params, Any], None]:
        updates, state = step(filled(1 + jnp.cos(number), number), *before)
        return (jax.tree.map(jnp.add, before[0], updates), state), None

    def both_ways() -> tuple[Any, Any]:
        params, gradients = filled(1.0, 0.0), filled(10.0, 0.5, _ROWS_READ)
        full, _ = jax.lax.scan(densely, (params, optimizer.init(params)), jnp.arange(8.0))
        sparse = step(selection.gather((gradients, ()))[0], *selection.gather(full))
        return sparse, selection.gather(step(gradients, *full))

    try:
        with jax.numpy_dtype_promotion("standard"):
            sparse, dense = map(jax.tree.leaves, jax.jit(both_ways)())
    except Exception:  # the real step says so if it cannot take a part of the table either
        return True
    return all(
        a.shape == b.shape and np.abs(a - b).max(initial=0) <= 1e-3 * np.abs(b).max(initial=0)
        for a, b in (map(np.asarray, p) for p in zip(sparse, dense, strict=True) if is_float(p[0]))
    )


class Selector:
    """Finds each batch's rows on the host, while the device works on the batch before.

    `capacities` holds the size of the selection for each table and large shape of batch. Sizes
    change how sums round, so a checkpoint keeps them.
    """

    def __init__(self, model: Layer, capacities: dict[str, int] | None = None) -> None:
        self._model = model
        self._claims: dict[TablePath, np.ndarray] = {}  # scratch space, never cleared
        self._capacities = {} if capacities is None else capacities

    def __call__(self, batch: Batch) -> list[Selection]:
        lookups = self._model._lookups(batch.x, batch.mask)
        return [self._select(path, ids, size) for path, (ids, size) in lookups.items()]

    def _select(self, path: TablePath, ids: np.ndarray, size: int) -> Selection:
        if path not in self._claims:
            self._claims[path] = np.empty(size + 1, np.int32)  # -1 lands in the last
        # Finds the distinct ids without sorting. Each position writes its own number into its
        # id's slot, and the positions whose number survives are one for each id.
        claims, flat, numbers = self._claims[path], ids.ravel(), np.arange(ids.size, dtype=np.int32)
        claims[flat] = numbers
        winners = claims.take(flat)
        distinct = np.flatnonzero(winners == numbers)
        numbers[distinct] = np.arange(len(distinct))
        rows = np.full(self._capacity(path, ids, size, len(distinct)), -1, np.int32)
        rows[: len(distinct)] = flat[distinct]
        return Selection(rows, numbers.take(winners).reshape(ids.shape), path, size)

    def _capacity(self, path: TablePath, ids: np.ndarray, size: int, needed: int) -> int:
        most = min(ids.size, size + 1)
        if ids.size <= FEW_IDS:
            return most
        # A new size means a new compilation, so there is room to spare and it never shrinks.
        name = f"{'/'.join(path)} {ids.shape}"
        if needed > (current := self._capacities.get(name, 0)):
            spare = needed // 16 + 8 * math.isqrt(needed)
            self._capacities[name] = min(max(needed + spare, current * 3 // 2), most)
        return self._capacities[name]
