"""Which keys each query of an attention sees, as rules that take memory linear in the length."""

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnets_kernels._arguments import is_traced


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mask:
    """A query sees a key if every rule that is given allows it. Leading axes broadcast.

    Attributes:
        causal: Query `i` sees the keys up to `i + offset`.
        offset: Integers `(...)`, the position of the first query among the keys; None for 0.
        keys: Booleans `(..., length)`, True for the keys to keep.
        lengths: Integers `(...)`: only the first `lengths` keys are kept.
        segments: Integers `(..., time)`. A query sees the keys of its own segment.
        key_segments: Integers `(..., length)`; None for `segments`.
        masks_queries: The queries have the same positions as the keys, and the output of a query
            whose key is not kept is unused. It may be any finite value.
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

    @property
    def differs_among_queries(self) -> bool:
        return self.causal or self.window is not None or self.segments is not None

    def aligned(self, ndim: int, needs_offset: bool = False) -> "Mask":
        """Returns this mask as the ops take it, and as `kept` and `visible` require.

        Its arrays have rank `ndim`, and broadcast to `(..., time, length)`. The offset is dropped
        if no rule reads it, unless something else `needs_offset`.
        """

        def align(array: Any, *new_axes: int) -> Array | None:
            if array is None:
                return None
            array = jnp.expand_dims(jnp.asarray(array), new_axes)
            return jnp.expand_dims(array, range(ndim - array.ndim))

        def count(array: Any) -> Array | None:
            return None if array is None else align(jnp.asarray(array, jnp.int32), -2, -1)

        key_segments = self.segments if self.key_segments is None else self.key_segments
        offset = count(self.offset) if self.causal or self.window or needs_offset else None
        ids = align(self.segments, -1), align(key_segments, -2)
        kept = align(self.keys, -2), count(self.lengths)
        return Mask(self.causal, offset, *kept, *ids, self.masks_queries, self.window)

    def kept(self, keys: Array) -> Array | None:
        """Returns which keys are kept, given their positions `(..., 1, length)`; None for all."""
        within = None if self.lengths is None else keys < self.lengths
        return all_of(self.keys, within)

    def visible(self, positions: Array, keys: Array) -> Array | None:
        """Returns which of the `keys` the queries at `positions`, `(..., time, 1)`, can see.

        The result broadcasts to `(..., time, length)`. It is None if no rule applies.
        """
        own = positions if self.offset is None else positions + self.offset
        earlier = keys <= own if self.causal else None
        near = abs(keys - own) < min(self.window, 2**31 - 1) if self.window else None
        together = None if self.segments is None else self.segments == self.key_segments
        return all_of(self.kept(keys), earlier, near, together)


def narrow_segments(segments: Any) -> Any:
    """Renumbers 64-bit ids from 0, in their order, since JAX would keep only their low bits."""
    if segments is None or is_traced(segments):
        return segments
    ids = segments if isinstance(segments, Array) else np.asarray(segments)
    if ids.dtype not in (np.int64, np.uint64):
        return ids
    return np.unique(ids, return_inverse=True)[1].reshape(ids.shape).astype(np.int32)


def positions_of(x: Array) -> Array:
    """Returns the step numbers of `x`, `(..., time, features)`, as `(..., time, 1)`."""
    return lax.broadcasted_iota(jnp.int32, (1,) * (x.ndim - 2) + (x.shape[-2], 1), x.ndim - 2)


def all_of(*rules: Array | None) -> Array | None:
    """Returns the logical AND of the masks that are not None, or None if all are."""
    given = [rule for rule in rules if rule is not None]
    return functools.reduce(operator.and_, given) if given else None
