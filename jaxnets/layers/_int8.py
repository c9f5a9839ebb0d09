"""The int8 layers that `jn.quantize` and a classifier's `max_size` put in place of others.

Their int8 arrays have names of their own, so that code which reads `params["weight"]`, as for a
tied head, fails rather than computes without the scale.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets.layers._arrays import as_row
from jaxnets.layers._base import OPTIONAL, Layer, Lookups, Params, State
from jaxnets.layers._checks import check_choice, check_input, check_mask, check_sizes, unpack
from jaxnets.layers._embedding import Embedding, EmbeddingBag, check_ids, look_up
from jaxnets.layers._registry import built_in
from jaxnets_kernels import MOST_INPUTS, keep, project, widen

_LEVELS = 32  # `init` draws integers from -_LEVELS to _LEVELS


def scale_paths(paths: Collection[str]) -> set[str]:
    """Returns, among the paths of a model's arrays, those that turn int8 values into weights."""
    layers = (p.rpartition("int8_")[0] for p in paths if p.endswith(("int8_weight", "int8_table")))
    return {layer + name for layer in layers for name in ("scale", "spread", "mean")} & {*paths}


def _new_values(key: Array, shape: tuple[int, int]) -> Array:
    return jax.random.randint(key, shape, -_LEVELS, _LEVELS + 1, jnp.int8)


def _check_int8(layer: Layer, values: Any) -> Any:
    if values.dtype != np.int8:
        raise TypeError(
            f"{layer!r}: expected int8 weights, as from jn.quantize, got {values.dtype}"
        )
    return values


@built_in
@dataclasses.dataclass(frozen=True)
class Int8Dense(Layer):
    """Approximates `x @ (int8_weight * scale) + bias`: `(..., inputs) -> (..., outputs)`.

    Each vector of `x` is first rounded to `input_bits`, 8 or 16. Derivatives pass straight through
    the rounding.
    """

    inputs: int
    outputs: int
    input_bits: int = dataclasses.field(default=8, kw_only=True, metadata=OPTIONAL)

    def __post_init__(self) -> None:
        check_choice(self, "input_bits", (8, 16))
        check_sizes(self, "inputs", "outputs")
        if self.inputs > MOST_INPUTS:
            raise ValueError(f"Int8Dense: expected at most {MOST_INPUTS} inputs, got {self.inputs}")

    def init(self, key: Array) -> Params:
        return {
            "int8_weight": _new_values(key, (self.inputs, self.outputs)),
            "bias": jnp.zeros(self.outputs, jnp.float32),
            "scale": jnp.full(self.outputs, (3 / self.inputs) ** 0.5 / _LEVELS, jnp.float32),
        }

    def apply(
        self, params: Params, x: Any, *, mask: Array | None = None, state: State | None = None
    ) -> Array:
        x, arrays = check_input(self, x, None, self.inputs), self._unpack(params)
        mask = check_mask(self, mask, x.shape[:-1])
        return project(x, *arrays, mask=mask, input_bits=self.input_bits)

    def _affine(self, params: Params) -> tuple[Array, Array | None]:
        weight, bias, scale = self._unpack(params)
        return weight.astype(scale.dtype) * scale[None], bias

    def _unpack(self, params: Params) -> list[Array]:
        shape, row = (self.inputs, self.outputs), (self.outputs,)
        weight, bias, scale = unpack(self, params, int8_weight=shape, bias=row, scale=row)
        return [_check_int8(self, weight), bias, scale]


def _new_table(layer: Any, key: Array) -> Params:
    return {
        "int8_table": _new_values(key, (layer.vocabulary, layer.features)),
        "scale": jnp.full(layer.vocabulary, layer.init_scale * 3**0.5 / _LEVELS, jnp.float32),
    }


def _table_arrays(layer: Any, params: Params, *columns: str) -> list[Array]:
    shape = layer.vocabulary, layer.features
    shapes = {"int8_table": shape, "scale": shape[:1]} | dict.fromkeys(columns, shape[1:])
    table, *others = unpack(layer, params, "params", **shapes)
    return [_check_int8(layer, table), *others]


def _as_int8(lookups: Lookups) -> Lookups:
    return {("int8_table",): lookups["table",]} if lookups else {}


def _scaled_rows(table: Array, scale: Array, ids: Array, mask: Array | None) -> Array:
    scales = widen(look_up(scale, ids, mask))[..., None]  # 0 where masked, and NaN for a wrong id
    rows = jnp.asarray(table).at[ids].get(mode="clip", wrap_negative_indices=False)
    return rows.astype(scales.dtype) * scales


@built_in
@dataclasses.dataclass(frozen=True)
class Int8Embedding(Embedding):
    """Looks up `int8_table[ids] * scale[ids]`: integers `(...) -> (..., features)`.

    With `standardized`, each feature is then multiplied by its `spread`, and its `mean` is added. A
    tied head needs that accuracy: GPT-2's largest hidden features are multiplied by columns of the
    table that barely vary.
    """

    standardized: bool = dataclasses.field(default=False, kw_only=True, metadata=OPTIONAL)

    def init(self, key: Array) -> Params:
        ones = jnp.ones(self.features, jnp.float32)
        columns = {"spread": ones, "mean": 0 * ones} if self.standardized else {}
        return _new_table(self, key) | columns

    def apply(
        self, params: Params, x: Any, *, mask: Array | None = None, state: State | None = None
    ) -> Array:
        table, scale, *columns = self._unpack(params)
        ids, mask = check_ids(self, x, mask, self.vocabulary)
        rows = _scaled_rows(table, scale, ids, mask)
        if columns:
            spread, mean = (as_row(widen(column), rows) for column in columns)
            rows = keep(rows * spread + mean, None if mask is None else mask[..., None])
        return rows.astype(self.dtype or scale.dtype)

    def _score(self, params: Params, x: Array, mask: Array | None) -> Array:
        """Returns `x @ table.T`, the logits of a tied head."""
        table, scale, *columns = self._unpack(params)
        settings: Any = {"mask": mask, "input_bits": 16}
        if not columns:
            return project(x, table.T, None, scale, **settings)
        spread, mean = (as_row(widen(column), x) for column in columns)
        y = project(widen(x) * spread, table.T, None, scale, **settings)
        return (y + (widen(x) * mean).sum(-1, keepdims=True)).astype(x.dtype)

    def _unpack(self, params: Params) -> list[Array]:
        return _table_arrays(self, params, *("spread", "mean") * self.standardized)

    def _lookups(self, x: Any, mask: Any) -> Lookups:
        return _as_int8(super()._lookups(x, mask))


@built_in
@dataclasses.dataclass(frozen=True)
class Int8EmbeddingBag(EmbeddingBag):
    """An `EmbeddingBag` that pools `int8_table[ids] * scale[ids]`.

    The shapes are integers `(..., length) -> (..., features)`.
    """

    def init(self, key: Array) -> Params:
        return _new_table(self, key)

    def _rows(self, params: Params, ids: Array, mask: Array | None) -> Array:
        table, scale = _table_arrays(self, params)
        return _scaled_rows(table, scale, ids, mask)

    def _lookups(self, x: Any, mask: Any) -> Lookups:
        return _as_int8(super()._lookups(x, mask))
