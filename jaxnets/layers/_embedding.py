"""Layers that look rows up in a table."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets.layers._base import Layer, Lookups, Params, State
from jaxnets.layers._checks import (
    check_choice,
    check_dtype,
    check_mask,
    check_number,
    check_sizes,
    unpack,
)
from jaxnets.layers._registry import built_in
from jaxnets_kernels import internal_sum, is_traced, widen


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """The rows that one batch reads, standing in for a table of `size` rows in row-sparse training.

    It serves a single look-up, whose result is `values[places]`.
    """

    values: Array
    places: Array
    size: int = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size, *self.values.shape[1:])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedBags:
    """`count` bags of very different sizes, cut into chunks so that they need little padding.

    `ids` is `(chunks, width)`. `owners`, `(chunks,)`, gives the bag that each chunk belongs to.
    """

    ids: Any
    owners: Any
    count: int = dataclasses.field(metadata={"static": True})


def out_of_range(layer: Any, wrong: Any) -> IndexError:
    return IndexError(f"{layer!r}: expected ids from 0 to {layer.vocabulary - 1}, got {wrong}")


def _rows_read(layer: Layer, ids: Any, mask: Any, size: int) -> np.ndarray:
    """Returns concrete ids in NumPy, with -1 where masked. Raises for an id outside the table."""
    ids = np.asarray(ids)
    if not np.issubdtype(ids.dtype, np.integer):
        raise TypeError(f"{layer!r}: expected integer ids, got dtype {ids.dtype}")
    kept = True if mask is None else np.asarray(check_mask(layer, mask, ids.shape))
    if (wrong := ((ids < 0) | (ids >= size)) & kept).any():
        raise out_of_range(layer, ids[wrong][0])
    return np.where(kept, ids.astype(np.intp), -1)


def check_ids(layer: Layer, ids: Any, mask: Any, size: int) -> tuple[Array, Array | None]:
    """Returns the ids, in 32 bits or more, and the mask. Only concrete ids get a range check."""
    if not is_traced((ids, mask)):
        _rows_read(layer, ids, mask, size)
    ids = jnp.asarray(ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"{layer!r}: expected integer ids, got dtype {ids.dtype}")
    mask = check_mask(layer, mask, ids.shape)
    return ids if ids.dtype.itemsize >= 4 else ids.astype(jnp.int32), mask


def take(table: Any, ids: Array, fill: float) -> Array:
    """Returns `table[ids]`, with `fill` for an id outside the table. Negative ids do not wrap."""
    if isinstance(table, Rows):
        return table.values.at[table.places].get(mode="clip", wrap_negative_indices=False)
    return jnp.asarray(table).at[ids].get(mode="fill", fill_value=fill, wrap_negative_indices=False)


def look_up(table: Any, ids: Array, mask: Array | None) -> Array:
    """Returns `table[ids]`, with zeros where masked and NaN for an id outside the table."""
    rows = take(table, ids, np.nan)
    if mask is None:
        return rows
    return jnp.where(jnp.expand_dims(mask, range(ids.ndim, rows.ndim)), rows, 0)


def _pool(values: Array, bags: Any) -> Array:
    """Sums `(..., length, features)` over each bag."""
    if not isinstance(bags, PackedBags):
        return internal_sum(values, -2)
    owners = jnp.repeat(bags.owners, values.shape[1])
    return jax.ops.segment_sum(values.reshape(len(owners), -1), owners, bags.count)


def _new_table(key: Array, shape: tuple[int, int], scale: float) -> Params:
    if not scale:  # drawing millions of numbers would take longer than training
        return {"table": jnp.zeros(shape, jnp.float32)}
    return {"table": float(scale) * jax.random.normal(key, shape, jnp.float32)}


@built_in
@dataclasses.dataclass(frozen=True)
class Embedding(Layer):
    """Looks up each id's row in a learned table: integers `(...) -> (..., features)`.

    - `vocabulary` is the number of rows, and `features` is their width.
    - `init_scale` is the standard deviation of new rows.
    - `dtype` is the output's dtype, by default the table's. Layers compute in their input's dtype,
      so `"bfloat16"` here makes a model compute in bfloat16 with float32 parameters.

    A masked id gives zeros. Any other id outside the table is an error, or gives NaN under `jit`.

    >>> layer = Embedding(100, 8, dtype="bfloat16")
    >>> y = layer.apply(layer.init(jax.random.key(0)), jnp.array([5, 99]))
    >>> y.shape, y.dtype.name
    ((2, 8), 'bfloat16')
    """

    vocabulary: int
    features: int
    _: dataclasses.KW_ONLY
    init_scale: float = 1.0
    dtype: str | None = None

    def __post_init__(self) -> None:
        check_sizes(self, "vocabulary", "features")
        check_number(self, "init_scale", 0, math.inf)
        check_dtype(self)

    def init(self, key: Array) -> Params:
        return _new_table(key, (self.vocabulary, self.features), self.init_scale)

    def apply(
        self, params: Params, x: Any, *, mask: Array | None = None, state: State | None = None
    ) -> Array:
        (table,) = unpack(self, params, table=(self.vocabulary, self.features))
        rows = look_up(table, *check_ids(self, x, mask, self.vocabulary))
        return rows.astype(self.dtype or rows.dtype)

    def _lookups(self, x: Any, mask: Any) -> Lookups:
        if not self._is_built_in:
            return {}
        return {("table",): (_rows_read(self, x, mask, self.vocabulary), self.vocabulary)}


@built_in
@dataclasses.dataclass(frozen=True)
class EmbeddingBag(Layer):
    """Looks up the ids' rows and pools them: integers `(..., length) -> (..., features)`.

    - `vocabulary` is the number of rows, and `features` is their width.
    - `pooling` is `"mean"`, `"sum"` or `"idf"`. The last is a sum weighted by the state's `"idf"`,
      `(vocabulary,)`, with each bag's weights scaled to a Euclidean length of 1.
    - `init_scale` is the standard deviation of new rows.

    An empty bag gives zeros. An id outside the table is an error, or gives NaN under `jit`.
    """

    vocabulary: int
    features: int
    pooling: str = "mean"
    init_scale: float = dataclasses.field(default=1.0, kw_only=True)

    def __post_init__(self) -> None:
        check_sizes(self, "vocabulary", "features")
        check_choice(self, "pooling", ("mean", "sum", "idf"))
        check_number(self, "init_scale", 0, math.inf)

    def init(self, key: Array) -> Params:
        return _new_table(key, (self.vocabulary, self.features), self.init_scale)

    def init_state(self) -> State:
        return {"idf": jnp.ones(self.vocabulary, jnp.float32)} if self.pooling == "idf" else {}

    def apply(
        self, params: Params, x: Any, *, mask: Array | None = None, state: State | None = None
    ) -> Array:
        ids, mask = check_ids(
            self, x.ids if isinstance(x, PackedBags) else x, mask, self.vocabulary
        )
        if ids.ndim == 0:
            raise ValueError(f"{self!r}: expected ids of shape (..., length), got ()")
        rows = self._rows(params, ids, mask)
        if self.pooling == "idf":
            (idf,) = unpack(self, state, "state", idf=(self.vocabulary,))
            weights = look_up(idf, ids, mask)
        else:
            weights = jnp.ones(ids.shape, bool) if mask is None else mask
        weights = weights.astype(widen(rows).dtype)[..., None]
        total, size = _pool(widen(rows) * weights, x), _pool(weights**2, x)
        if self.pooling != "sum":
            size = jnp.where(size > 0, size, 1)
            total /= jnp.sqrt(size) if self.pooling == "idf" else size
        return total.astype(rows.dtype)

    def _rows(self, params: Params, ids: Array, mask: Array | None) -> Array:
        (table,) = unpack(self, params, table=(self.vocabulary, self.features))
        return look_up(table, ids, mask)

    def output_mask(self, mask: Array | None) -> None:
        return None

    def _lookups(self, x: Any, mask: Any) -> Lookups:
        if not self._is_built_in:
            return {}
        ids = _rows_read(self, x.ids if isinstance(x, PackedBags) else x, mask, self.vocabulary)
        return {("table",): (ids, self.vocabulary)}
