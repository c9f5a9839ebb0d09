"""Layers that mark each vector of a sequence with its position, or with its type."""

import abc
import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets.layers._arrays import as_row, to_common_dtype
from jaxnets.layers._base import OPTIONAL, Layer, Params, State
from jaxnets.layers._cells import check_carry
from jaxnets.layers._checks import check_input, check_number, check_sizes, is_count, unpack
from jaxnets.layers._embedding import take
from jaxnets.layers._registry import built_in
from jaxnets_kernels import Rotation, is_traced, rotate


class _Positions(Layer):
    features: int

    @abc.abstractmethod
    def _add(self, params: Params, x: Array, positions: Any, mask: Any) -> Array:
        """Returns `x` with its positions encoded. None for `positions` means 0, 1, 2 and so on."""

    def apply(
        self,
        params: Params,
        x: Any,
        *,
        mask: Array | None = None,
        state: State | None = None,
        positions: Any = None,
    ) -> Array:
        x = check_input(self, x, mask, self._width, ("time",))
        return self._add(params, x, check_indices(self, "positions", positions, x), mask)

    def init_carry(self, batch_shape: tuple[int, ...] = ()) -> Array:
        """Returns the next position of each sequence, as integer zeros of shape `batch_shape`."""
        return jnp.zeros(batch_shape, jnp.int32)

    def run(
        self, params: Params, x: Any, *, carry: Any, mask: Any = None, positions: Any = None
    ) -> tuple[Array, Array]:
        """Applies the layer to the next steps of a sequence, and returns the output and new carry.

        `x` is `(..., time, features)`. `carry`, `(...)`, counts the steps before these, and comes
        from `init_carry` or the previous call.
        """
        shape = check_input(self, x, mask, None, ("time",)).shape[:-1]
        carry = check_carry(self, carry, self.init_carry(shape[:-1]))
        counted = jnp.ones(shape, bool) if mask is None or not self._counts_kept else mask
        if positions is None:
            positions = jnp.maximum(carry[..., None] + jnp.cumsum(counted, -1, jnp.int32) - 1, 0)
        y = self.apply(params, x, mask=mask, positions=positions)
        return y, carry + jnp.sum(counted, -1, jnp.int32)

    @property
    def _width(self) -> int | None:
        """The width that the input must have, or None for any."""
        return self.features

    @property
    def _counts_kept(self) -> bool:
        return False


def check_indices(layer: Layer, name: str, indices: Any, x: Array) -> Any:
    """Checks that positions or token types are None, or integers `(..., time)` or `(time,)`."""
    if indices is None:
        return None
    # Concrete values stay in NumPy, so that their range can be checked even under `jit`.
    indices = jnp.asarray(indices) if is_traced(indices) else np.asarray(indices)
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(f"{layer!r}: expected integer {name}, got dtype {indices.dtype}")
    if indices.shape not in (x.shape[:-1], x.shape[-2:-1]):
        raise ValueError(
            f"{layer!r}: expected {name} of shape {x.shape[:-1]}, or (time,) for all "
            f"rows alike, got {indices.shape}"
        )
    return indices


def _table_rows(layer: Layer, name: str, table: Any, indices: Any, mask: Any) -> Array:
    """Looks up rows. An unmasked index outside the table raises if concrete, or else gives NaN."""
    if not is_traced((indices, mask)):
        each, kept = np.broadcast_arrays(indices, True if mask is None else mask)
        if (wrong := ((each < 0) | (each >= len(table))) & kept).any():
            raise IndexError(
                f"{layer!r}: expected {name} from 0 to {len(table) - 1}, got {each[wrong][0]}"
            )
    narrow = indices.dtype.itemsize < 4  # such a dtype may be too small for the table's size
    return take(table, indices.astype(np.int32) if narrow else indices, np.nan)


def _add_rows(x: Array, rows: Array, mask: Any) -> Array:
    x, rows = to_common_dtype(x, rows)
    y = x + as_row(rows, x)
    return y if mask is None else jnp.where(jnp.asarray(mask)[..., None], y, 0)


@built_in
@dataclasses.dataclass(frozen=True)
class LearnedPositions(_Positions):
    """Adds a learned row for each position: `(..., time, features) -> (..., time, features)`.

    - `max_length` is the number of rows, and `features` is their width.
    - `init_scale` is the standard deviation of new rows.
    - `count_kept` counts only the positions that the mask keeps, as RoBERTa does, so that padding
      may come first.

    `apply` and `apply_train` also take `positions=`, integers `(..., time)` or `(time,)`, in place
    of 0, 1, 2 and so on. A position outside the table is an error, or gives NaN under `jit`.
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

    @property
    def _counts_kept(self) -> bool:
        return self.count_kept

    def _add(self, params: Params, x: Array, positions: Any, mask: Any) -> Array:
        (table,) = unpack(self, params, table=(self.max_length, self.features))
        if positions is not None:
            rows = _table_rows(self, "positions", table, positions, mask)
        elif (time := x.shape[-2]) <= self.max_length:
            rows = table[:time]
            if self.count_kept and mask is not None:
                rows = take(table, jnp.maximum(jnp.cumsum(mask, -1, jnp.int32) - 1, 0), np.nan)
        else:
            raise ValueError(
                f"{self!r}: expected at most {self.max_length} positions, got {time}. "
                "Shorten the sequences, or raise max_length."
            )
        return _add_rows(x, rows, mask)


@built_in
@dataclasses.dataclass(frozen=True)
class TokenTypes(Layer):
    """Adds a learned row for each token's type: `(..., time, features)` to the same.

    `apply` takes `types=`, integers like `positions=`, which say which text of a pair a token is
    from; they are 0 by default. A layer with a `count` of 0 ignores them.
    """

    count: int
    features: int

    def __post_init__(self) -> None:
        check_sizes(self, "features")
        if not is_count(self.count, 0):  # unlike other sizes, the count may be 0
            check_sizes(self, "count")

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
        types = check_indices(self, "types", types, x)
        if not self.count:
            unpack(self, params)
            return x
        (table,) = unpack(self, params, table=(self.count, self.features))
        rows = table[0] if types is None else _table_rows(self, "types", table, types, mask)
        return _add_rows(x, rows, mask)


@built_in
@dataclasses.dataclass(frozen=True)
class SinusoidalPositions(_Positions):
    """Adds fixed sinusoids, at any length: `(..., time, features) -> (..., time, features)`.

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


@built_in
@dataclasses.dataclass(frozen=True)
class RotaryPositions(_Positions):
    """Rotates pairs of each head's features by an angle that is proportional to their position.

    The input and the output are `(..., time, heads * features)`. Pass this layer as `rotary=` to a
    `MultiHeadAttention` or a `TransformerBlock`, which applies it to the queries and the keys. It
    takes `positions=` as `LearnedPositions` does.

    - `features` is the size of a head.
    - `base` sets the frequencies: pair `i` of `n` rotates by `base ** (-i / n)` radians for each
      step.
    - `interleaved` pairs neighbouring features, as GPT-J does. By default feature `i` is paired
      with `i + n`, as in Llama's weights on the Hugging Face hub.
    - `rotated` is how many of a head's features rotate, from the first. None means all.
    - `scales` has a factor for each pair's frequency, to stretch a model's context.

    >>> first, second = RotaryPositions(2).apply({}, jnp.array([[1.0, 0.0], [1.0, 0.0]]))
    >>> first.tolist(), round(math.atan2(second[1], second[0]), 3)
    ([1.0, 0.0], 1.0)
    """

    features: int
    _: dataclasses.KW_ONLY
    base: float = 10_000.0
    interleaved: bool = False
    rotated: int | None = None
    scales: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        check_sizes(self, "features")
        if self.rotated is not None:
            check_sizes(self, "rotated")
        check_number(self, "base", 1, math.inf)
        if (count := self.rotated or self.features) % 2 or count > self.features:
            raise ValueError(
                f"RotaryPositions: expected an even number of features to turn, at most "
                f"{self.features}, got {count}"
            )
        if self.scales is not None:
            if np.shape(self.scales) != (count // 2,):
                raise ValueError(
                    f"RotaryPositions: expected {count // 2} scales, got {self.scales}"
                )
            object.__setattr__(self, "scales", tuple(map(float, self.scales)))

    def init(self, key: Array) -> Params:
        return {}

    @property
    def _width(self) -> None:
        return None

    def _add(self, params: Params, x: Array, positions: Any, mask: Any) -> Array:
        if x.shape[-1] % self.features:
            raise ValueError(
                f"{self!r}: expected input of shape (..., time, heads * {self.features}), "
                f"got {x.shape}"
            )
        unpack(self, params)
        steps = jnp.arange(x.shape[-2], dtype=jnp.int32) if positions is None else positions
        return rotate(x, steps, self._rotation(np.float32 if x.dtype.itemsize < 4 else x.dtype))

    def _rotation(self, dtype: Any) -> Rotation:
        count = (self.rotated or self.features) // 2
        # The period and its reciprocal are each rounded, as in `transformers`, because a difference
        # in a rate's last bit changes the angle noticeably at a late position.
        periods = float(self.base) ** (np.arange(count, dtype=dtype) / count).astype(np.float64)
        rates = 1 / periods.astype(dtype) * np.array(self.scales or 1, dtype)
        return Rotation(self.features, tuple(rates.tolist()), bool(self.interleaved))
