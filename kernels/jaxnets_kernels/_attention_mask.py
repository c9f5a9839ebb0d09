"""Which keys each query of an attention sees, as rules that take memory linear in the length."""

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mask:
    """A query sees a key if every rule that is given allows it. Leading axes broadcast.

    Attributes:
        causal: Query `i` sees the keys up to `i + offset`.
        offset: Integers `(...)`, the key at which the first query stands; None for 0.
        keys: Booleans `(..., length)`, True for the keys to keep.
        lengths: Integers `(...)`: only this many first keys are kept.
        segments: Integers `(..., time)`. A query sees the keys of its own segment.
        key_segments: Integers `(..., length)`; None for `segments`.
        masks_queries: The queries stand where the keys do, and those at keys that are not kept
            need no answer. They get a finite one.
        window: A query sees only the keys that are fewer than this many steps from it.
    """

    causal: bool = dataclasses.field(default=False, metadata={"static": True})
    offset: Any = None
    keys: Any = None
    lengths: Any = None
    segments: Any = None
    key_segments: Any = None
    masks_queries: bool = dataclasses.field(default=False, metadata={"static": True})
    window: int | None = dataclasses.field(default=None, metadata={"static": True})

    def aligned(self, ndim: int) -> "Mask":
        """With arrays of this rank that broadcast to `(..., time, length)`, as the ops take them.

        The other methods are for such a mask.
        """

        def align(array: Any, *new_axes: int) -> Array | None:
            if array is None:
                return None
            array = jnp.expand_dims(jnp.asarray(array), new_axes)
            return jnp.expand_dims(array, range(ndim - array.ndim))

        def count(array: Any) -> Array | None:
            return None if array is None else align(jnp.asarray(array, jnp.int32), -2, -1)

        key_segments = self.segments if self.key_segments is None else self.key_segments
        offset = count(self.offset) if self.causal or self.window else None
        ids = align(self.segments, -1), align(key_segments, -2)
        kept = align(self.keys, -2), count(self.lengths)
        return Mask(self.causal, offset, *kept, *ids, self.masks_queries, self.window)

    def kept(self, key: Array) -> Array | None:
        """The keys that `keys` and `lengths` keep, `(..., 1, length)`; None for all."""
        within = None if self.lengths is None else _key_positions(key) < self.lengths
        return all_of(self.keys, within)

    def visible(self, positions: Array, key: Array) -> Array | None:
        """Booleans that broadcast to `(..., time, length)`, for queries at `(..., time, 1)`."""
        own = positions if self.offset is None else positions + self.offset
        earlier = _key_positions(key) <= own if self.causal else None
        near = abs(_key_positions(key) - own) < min(self.window, 2**31 - 1) if self.window else None
        together = None if self.segments is None else self.segments == self.key_segments
        return all_of(self.kept(key), earlier, near, together)


def positions_of(x: Array) -> Array:
    """0, 1, 2 and so on, as `(..., time, 1)`, for an array `(..., time, features)`."""
    return lax.broadcasted_iota(jnp.int32, (1,) * (x.ndim - 2) + (x.shape[-2], 1), x.ndim - 2)


def _key_positions(key: Array) -> Array:
    return positions_of(key).mT


def all_of(*rules: Array | None) -> Array | None:
    given = [rule for rule in rules if rule is not None]
    return functools.reduce(operator.and_, given) if given else None
