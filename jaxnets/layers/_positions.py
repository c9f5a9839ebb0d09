"""Layers that add to each vector of a sequence a code for its position, or for its type."""

import abc
import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets.layers._arrays import as_row, in_one_dtype
from jaxnets.layers._base import OPTIONAL, Layer, Params, State
from jaxnets.layers._checks import check_input, check_number, check_sizes, is_count, unpack
from jaxnets.layers._embedding import take
from jaxnets.layers._registry import register


class _Positions(Layer):
    features: int

    @abc.abstractmethod
    def _add(self, params: Params, x: Array, positions: Any, mask: Any) -> Array:
        """`x` plus the codes of `positions`; None means 0, 1, 2 and so on."""

    def apply(
        self,
        params: Params,
        x: Any,
        *,
        mask: Array | None = None,
        state: State | None = None,
        positions: Any = None,
    ) -> Array:
        x = check_input(self, x, mask, self.features, ("time",))
        return self._add(params, x, _check_numbers(self, "positions", positions, x), mask)


def _check_numbers(layer: Layer, name: str, numbers: Any, x: Array) -> Any:
    """None, or an integer for each vector of `x`, or for each step of all its rows alike."""
    if numbers is None:
        return None
    # What is known stays on the host, where it can be checked even under `jit`.
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(numbers))
    numbers = jnp.asarray(numbers) if traced else np.asarray(numbers)
    if not jnp.issubdtype(numbers.dtype, jnp.integer):
        raise TypeError(f"{layer!r}: expected integer {name}, got dtype {numbers.dtype}")
    if numbers.shape not in (x.shape[:-1], x.shape[-2:-1]):
        raise ValueError(
            f"{layer!r}: expected {name} of shape {x.shape[:-1]}, or (time,) for all "
            f"rows alike, got {numbers.shape}"
        )
    return numbers


def _rows_of(layer: Layer, name: str, table: Any, numbers: Any, mask: Any) -> Array:
    """A kept number outside the table is an error where it is known, and otherwise gives NaN."""
    if not (isinstance(numbers, jax.core.Tracer) or isinstance(mask, jax.core.Tracer)):
        each, kept = np.broadcast_arrays(numbers, True if mask is None else mask)
        if (wrong := ((each < 0) | (each >= len(table))) & kept).any():
            raise IndexError(
                f"{layer!r}: expected {name} from 0 to {len(table) - 1}, got {each[wrong][0]}"
            )
    narrow = numbers.dtype.itemsize < 4  # may be unable to hold the table's size
    return take(table, numbers.astype(np.int32) if narrow else numbers, np.nan)


def _plus_rows(x: Array, rows: Array, mask: Any) -> Array:
    x, rows = in_one_dtype(x, rows)
    y = x + as_row(rows, x)
    return y if mask is None else jnp.where(jnp.asarray(mask)[..., None], y, 0)


@register
@dataclasses.dataclass(frozen=True)
class LearnedPositions(_Positions):
    """Adds a learned row for each position: `(..., time, features) -> (..., time, features)`.

    `apply` and `apply_train` also take `positions=`, integers `(..., time)` or `(time,)`, in place
    of 0, 1, 2 and so on. A position outside the table is an error; under `jit` it gives NaN.

    Args:
        max_length: The number of rows.
        features: Their width.
        init_scale: The standard deviation of new rows.
        count_kept: Count only the positions that the mask keeps, as RoBERTa does, so that padding
            may come first.
    """

    max_length: int
    features: int
    init_scale: float = dataclasses.field(default=1.0, kw_only=True)
    count_kept: bool = dataclasses.field(default=False, kw_only=True, metadata=OPTIONAL)

    def __post_init__(self) -> None:
        check_sizes(self, "max_length", "features")
        check_number(self, "init_scale", 0, math.inf)

    def init(self, key: Array) -> Params:
        rows = jax.random.normal(key, (self.max_length, self.features), jnp.float32)
        return {"table": float(self.init_scale) * rows}

    def _add(self, params: Params, x: Array, positions: Any, mask: Any) -> Array:
        (table,) = unpack(self, params, table=(self.max_length, self.features))
        if positions is not None:
            rows = _rows_of(self, "positions", table, positions, mask)
        elif (time := x.shape[-2]) <= self.max_length:
            rows = table[:time]
            if self.count_kept and mask is not None:
                rows = take(table, jnp.maximum(jnp.cumsum(mask, -1, jnp.int32) - 1, 0), np.nan)
        else:
            raise ValueError(
                f"{self!r}: expected at most {self.max_length} positions, got {time}. "
                "Shorten the sequences, or raise max_length."
            )
        return _plus_rows(x, rows, mask)


@register
@dataclasses.dataclass(frozen=True)
class TokenTypes(Layer):
    """Adds a learned row for each token's type: `(..., time, features)` to the same.

    `apply` takes `types=`, integers like `positions=`, which say which text of a pair a token is
    from; they are 0 by default. A layer with a `count` of 0 ignores them.
    """

    count: int
    features: int

    def __post_init__(self) -> None:
        check_sizes(self, "features", *() if is_count(self.count, 0) else ["count"])

    def init(self, key: Array) -> Params:
        return {"table": jnp.zeros((self.count, self.features), jnp.float32)} if self.count else {}

    def apply(
        self,
        params: Params,
        x: Any,
        *,
        mask: Array | None = None,
        state: State | None = None,
        types: Any = None,
    ) -> Array:
        x = check_input(self, x, mask, self.features, ("time",))
        types = _check_numbers(self, "types", types, x)
        if not self.count:
            unpack(self, params)
            return x
        (table,) = unpack(self, params, table=(self.count, self.features))
        rows = table[0] if types is None else _rows_of(self, "types", table, types, mask)
        return _plus_rows(x, rows, mask)


@register
@dataclasses.dataclass(frozen=True)
class SinusoidalPositions(_Positions):
    """Adds fixed waves, at any length: `(..., time, features) -> (..., time, features)`.

    At position `t`, columns `2i` and `2i + 1` gain the sine and the cosine of
    `t / base ** (2i / features)`. It takes `positions=` as `LearnedPositions` does.

    >>> SinusoidalPositions(3).apply({}, jnp.zeros((1, 3)))
    Array([[0., 1., 0.]], dtype=float32)
    """

    features: int
    base: float = dataclasses.field(default=10_000.0, kw_only=True)

    def __post_init__(self) -> None:
        check_sizes(self, "features")
        check_number(self, "base", 1, math.inf)

    def init(self, key: Array) -> Params:
        return {}

    def _add(self, params: Params, x: Array, positions: Any, mask: Any) -> Array:
        unpack(self, params)
        wide = jnp.float32 if x.dtype.itemsize < 4 else x.dtype  # bfloat16 cannot count past 256
        times = jnp.arange(x.shape[-2]) if positions is None else positions
        times = jnp.asarray(times, wide)[..., None]
        rates = float(self.base) ** (-np.arange(0, self.features, 2) / self.features)
        angles = times * as_row(jnp.asarray(rates, wide), times)
        pairs = jnp.stack([jnp.sin(angles), jnp.cos(angles)], -1)
        waves = pairs.reshape(*angles.shape[:-1], 2 * len(rates))[..., : self.features]
        return (x.astype(wide) + as_row(waves, x)).astype(x.dtype)
