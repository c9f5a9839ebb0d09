"""Layers that add to each vector of a sequence a code for its position."""

import abc
import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets.layers._arrays import as_row, in_one_dtype
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._checks import check_input, check_number, check_sizes, unpack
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
        if positions is not None:
            # What is known stays on the host, where it can be checked even under `jit`.
            traced = any(isinstance(p, jax.core.Tracer) for p in jax.tree.leaves(positions))
            positions = jnp.asarray(positions) if traced else np.asarray(positions)
            if not jnp.issubdtype(positions.dtype, jnp.integer):
                raise TypeError(
                    f"{self!r}: expected integer positions, got dtype {positions.dtype}"
                )
            if positions.shape not in (x.shape[:-1], x.shape[-2:-1]):
                raise ValueError(
                    f"{self!r}: expected positions of shape {x.shape[:-1]}, or (time,) for all "
                    f"rows alike, got {positions.shape}"
                )
        return self._add(params, x, positions, mask)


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
    """

    max_length: int
    features: int
    init_scale: float = dataclasses.field(default=1.0, kw_only=True)

    def __post_init__(self) -> None:
        check_sizes(self, "max_length", "features")
        check_number(self, "init_scale", 0, math.inf)

    def init(self, key: Array) -> Params:
        rows = jax.random.normal(key, (self.max_length, self.features), jnp.float32)
        return {"table": float(self.init_scale) * rows}

    def _add(self, params: Params, x: Array, positions: Any, mask: Any) -> Array:
        (table,) = unpack(self, params, table=(self.max_length, self.features))
        if positions is not None:
            self._check_range(positions, mask)
            narrow = positions.dtype.itemsize < 4  # may be unable to hold the table's size
            rows = take(table, positions.astype(np.int32) if narrow else positions, np.nan)
        elif (time := x.shape[-2]) <= self.max_length:
            rows = table[:time]
        else:
            raise ValueError(
                f"{self!r}: expected at most {self.max_length} positions, got {time}. "
                "Shorten the sequences, or raise max_length."
            )
        x, rows = in_one_dtype(x, rows)
        y = x + as_row(rows, x)
        return y if mask is None else jnp.where(jnp.asarray(mask)[..., None], y, 0)

    def _check_range(self, positions: Any, mask: Any) -> None:
        if isinstance(positions, jax.core.Tracer) or isinstance(mask, jax.core.Tracer):
            return
        positions, kept = np.broadcast_arrays(positions, True if mask is None else mask)
        if (wrong := ((positions < 0) | (positions >= self.max_length)) & kept).any():
            raise IndexError(
                f"{self!r}: expected positions from 0 to {self.max_length - 1}, "
                f"got {positions[wrong][0]}"
            )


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
