"""Attention in plain JAX, one block of queries and keys at a time, with a running softmax.

Its memory is linear in the length, forward and backward. Blocks that a causal mask or a window
hides are skipped, and so is the empty part of a cache. The products take the dtype of the inputs.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnets_kernels._maths import keep, sum_to, widen
from jaxnets_kernels.ops.attention_bias import Bias
from jaxnets_kernels.ops.attention_mask import Mask, all_of
from jaxnets_kernels.ops.attention_reference import dropped, finite, is_finite

SHORT = 512  # steps. No sequence this short is cut into blocks
_SMALLEST, _LARGEST = 128, 1024  # the side of a block
_ARRAYS = 8  # of the size of a block's logits, which the backward pass holds at once
T = TypeVar("T")


def is_long(query: Any, key: Any) -> bool:
    sizes = *query.shape, *key.shape
    is_known = all(isinstance(size, int) and size for size in sizes)
    return is_known and max(query.shape[-2], key.shape[-2]) > SHORT


class Blocks:
    """One call's arrays, as `attend` takes them, and the blocks of it that have work.

    The last block along either axis is moved back to fit, and what it repeats is masked. `room` is
    the number of bytes that a block may take. `learned` names the arrays of `bias` that need a
    gradient.
    """

    def __init__(
        self,
        three: tuple[Array, ...],
        seeds: Array,
        mask: Mask,
        bias: Bias,
        learned: Sequence[str],
        *,
        room: int,
        heads: int,
        scale: float,
        quiet: bool,
        rate: float,
    ) -> None:
        self._three, self._seeds, self._mask = three, seeds, mask
        self._bias, self._learned = bias, learned
        self._heads, self._scale, self._quiet, self._rate = heads, scale, quiet, rate
        query, key, _ = three
        self._time, self._length, self._dtype = query.shape[-2], key.shape[-2], widen(query).dtype
        self._size = query.shape[-1] // heads
        self._shared = key.shape[-1] // self._size  # the heads of keys and values

        # A query sees the keys from `behind` steps before its own position to `ahead` after it.
        self._behind = min(mask.window or math.inf, self._time + self._length + 2**30) - 1
        self._ahead = 0 if mask.causal else self._behind
        logits = room // (4 * _ARRAYS * heads * math.prod(query.shape[:-2]))
        side = min(math.isqrt(logits), _LARGEST, mask.window or _LARGEST)
        self._rows = _evenly(self._time, max(side, _SMALLEST))
        span = self._rows + int(self._behind + self._ahead)
        widest = max(min(logits // self._rows, max(_LARGEST, self._length // 8)), _SMALLEST)
        self._columns = _evenly(min(span, self._length), widest)

    def forward(self) -> list[Array]:
        """Returns the output, `top` and `total`."""

        def visit(carry: Any, row: Array, column: Array) -> Any:
            _, _, value, logits, _ = self._block(row, column)
            sums, old, total = (_cut(a, row, self._rows, -2) for a in carry)
            top = jnp.maximum(old, logits.max(-1, keepdims=True))
            weights, shrink = jnp.exp(logits - top), jnp.exp(old - top)
            kept = self._dropped(weights, row, column).astype(value.dtype)
            sums = sums * shrink + self._product("...kgql,...lkd->...kgqd", kept, value)
            new = sums, top, total * shrink + weights.sum(-1, keepdims=True)
            return [_paste(a, own, row, -2) for a, own in zip(carry, new, strict=True)]

        query = self._three[0]
        sums = jnp.zeros_like(jnp.moveaxis(self._by_head(query), -4, -2), self._dtype)
        zeros = sums[..., :1]
        # The 1 in a quiet softmax's denominator acts as one more logit, of 0.
        start = (zeros, zeros + 1) if self._quiet else (zeros + jnp.finfo(self._dtype).min, zeros)
        sums, top, total = self._each(visit, [sums, *start])
        output = jnp.moveaxis(sums / keep(total, total != 0, 1), -2, -4).astype(query.dtype)
        shape = (*query.shape[:-2], self._heads, self._time)
        return [output.reshape(query.shape), top.reshape(shape), total.reshape(shape)]

    def backward(self, g: Array, output: Array, top: Array, total: Array) -> list[Array]:
        """Returns the gradients of the query, the key, the value and the learned biases."""
        by_head = self._by_head(widen(g)) * self._by_head(widen(output))
        dots = jnp.moveaxis(by_head.sum(-1, keepdims=True), -4, -2)
        saved = top.reshape(dots.shape), keep(total, total != 0, 1).reshape(dots.shape), dots

        def visit(carry: Any, row: Array, column: Array) -> Any:
            query, key, value, logits, visible = self._block(row, column)
            top, total, dot = (_cut(a, row, self._rows, -2) for a in saved)
            own = self._by_head(_cut(g, row, self._rows, -2))
            weights = keep(jnp.exp(jnp.minimum(logits - top, 0)) / total, visible)
            pulled = self._product("...qkgd,...lkd->...kgql", own, value)
            slopes = keep(weights * (self._dropped(pulled, row, column) - dot), visible)
            narrow, kept = slopes.astype(key.dtype), self._dropped(weights, row, column)
            parts = [
                self._product("...kgql,...lkd->...qkgd", narrow, finite(key)) * self._scale,
                self._product("...kgql,...qkgd->...lkd", narrow, finite(query)),
                self._product("...kgql,...qkgd->...lkd", kept.astype(own.dtype), own),
            ]
            new = [
                _add(array, part.reshape(*array.shape[:-2], -1, array.shape[-1]), {-2: start})
                for array, part, start in zip(carry, parts, (row, column, column), strict=False)
            ]
            of_logits = self._join_heads(slopes)
            for name, sums in zip(self._learned, carry[3:], strict=True):
                new.append(self._add_bias_gradient(name, sums, of_logits, row, column))
            return new

        arrays = [*self._three, *(getattr(self._bias, name) for name in self._learned)]
        found = self._each(visit, [jnp.zeros_like(a, self._dtype) for a in arrays])
        return [gradient.astype(a.dtype) for gradient, a in zip(found, arrays, strict=True)]

    def _add_bias_gradient(
        self, name: str, sums: Array, slopes: Array, row: Array, column: Array
    ) -> Array:
        if name == "dense":
            part = sum_to(slopes, self._of_pairs(sums, row, column).shape)
            return _add(sums, part, {-2: row, -1: column})
        spread, pull = jax.vjp(lambda a: self._added(Bias(by_distance=a), row, column), sums)
        return sums + pull(sum_to(slopes, spread.shape))[0]

    def _each(self, visit: Callable[[T, Array, Array], T], carry: T) -> T:
        """Repeats `carry = visit(carry, first query, first key)` for each block that has work."""
        rows, offset = range(0, self._time, self._rows), self._mask.offset
        if offset is None:  # a loop of known length need not report to the host
            pairs = [(r, c) for r in rows for c in range(*self._keys(np, r, 0, 0), self._columns)]
            starts = tuple(np.array(pairs, np.int32).T)
            return lax.scan(lambda carry, start: (visit(carry, *start), None), carry, starts)[0]

        def of_row(carry: T, row: Array) -> tuple[T, None]:
            first, end = self._keys(jnp, row, offset.min(), offset.max())
            count = -(-(end - first) // self._columns)
            step = lambda i, carry: visit(carry, row, first + i * self._columns)  # noqa: E731
            return lax.fori_loop(jnp.int32(0), count, step, carry), None

        return lax.scan(of_row, carry, jnp.array(rows, jnp.int32))[0]

    def _keys(self, xp: Any, row: Any, least: Any, most: Any) -> tuple[Any, Any]:
        """Returns the range of keys that a block of queries may see, at these offsets."""
        first = xp.maximum(row + least - self._behind, 0) if self._mask.window else 0 * row
        if not (self._mask.window or self._mask.causal):
            return first, self._length
        return first, xp.minimum(row + most + self._rows + self._ahead, self._length)

    def _block(self, row: Array, column: Array) -> tuple[Array, ...]:
        """Returns a block's scaled query, key, value and logits, and which logits are visible."""
        mask, ndim = self._mask, self._three[0].ndim
        query = self._by_head(_cut(self._three[0], row, self._rows, -2) * self._scale)
        key, value = (_cut(a, column, self._columns, -2) for a in self._three[1:])
        queries, keys = self._positions(row, column, ndim)
        own = dataclasses.replace(
            mask,
            keys=_cut(mask.keys, column, self._columns, -1),
            segments=_cut(mask.segments, row, self._rows, -2),
            key_segments=_cut(mask.key_segments, column, self._columns, -1),
        )
        is_new = (queries >= row) & (keys >= column)
        visible = all_of(is_new, own.visible(queries, keys))[..., None, :, :]  # type: ignore[index]
        bias = self._added(self._bias, row, column)
        by_bias = None if bias is None else bias != -jnp.inf
        pairs = self._of_pairs(self._bias.pairs, row, column)
        visible = self._split_heads(all_of(visible, pairs, by_bias))

        # A weight of 0 would not hide a NaN or an infinity. Moved to the key, it is masked.
        key, value = keep(key, is_finite(value), jnp.nan), finite(value)
        key, value = (a.reshape(*a.shape[:-1], self._shared, self._size) for a in (key, value))
        logits = self._product("...qkgd,...lkd->...kgql", query, key)
        logits = logits if bias is None else logits + self._split_heads(bias.astype(self._dtype))
        return query, key, value, keep(logits, visible, -jnp.inf), visible

    def _positions(self, row: Array, column: Array, ndim: int) -> tuple[Array, Array]:
        """Returns those of a block's queries, `(..., rows, 1)`, and keys, `(..., 1, columns)`."""
        queries = jnp.minimum(row, self._time - self._rows) + lax.iota(jnp.int32, self._rows)
        keys = jnp.minimum(column, self._length - self._columns) + lax.iota(
            jnp.int32, self._columns
        )
        return jnp.expand_dims(queries, (*range(ndim - 2), -1)), jnp.expand_dims(
            keys, range(ndim - 1)
        )

    def _added(self, bias: Bias, row: Array, column: Array) -> Any:
        """Returns what a bias adds to a block's logits, or None."""
        queries, keys = self._positions(row, column, self._three[0].ndim)
        first = keys[..., :1] - queries[..., :1, :]
        first = first if self._mask.offset is None else first - self._mask.offset
        own = dataclasses.replace(bias, dense=self._of_pairs(bias.dense, row, column))
        return own.added(first, self._rows, self._columns)

    def _of_pairs(self, array: Any, row: Array, column: Array) -> Any:
        return _cut(_cut(array, row, self._rows, -2), column, self._columns, -1)

    def _dropped(self, x: Array, row: Array, column: Array) -> Array:
        if not self._rate:
            return x
        places = self._positions(row, column, x.ndim - 2)
        sizes = self._time, self._length
        return dropped(self._join_heads(x), self._rate, self._seeds, places, sizes).reshape(x.shape)

    def _product(self, subscripts: str, left: Array, right: Array) -> Array:
        return jnp.einsum(subscripts, left, right, preferred_element_type=self._dtype)

    def _by_head(self, x: Array) -> Array:
        """Reshapes queries to `(..., steps, k, g, size)`: groups of `g` share each of `k` keys."""
        return x.reshape(*x.shape[:-1], self._shared, -1, self._size)

    def _split_heads(self, x: Any) -> Array:
        return x.reshape(*x.shape[:-3], min(x.shape[-3], self._shared), -1, *x.shape[-2:])

    def _join_heads(self, x: Array) -> Array:
        return x.reshape(*x.shape[:-4], self._heads, *x.shape[-2:])


def _evenly(total: int, most: int) -> int:
    """Returns the size of the fewest equal blocks of about `most`, a multiple of 64 if it can."""
    size = -(-total // -(-total // most))
    return min(size + -size % 64, total)


def _cut(array: Any, start: Array, size: int, axis: int) -> Any:
    """Returns a block of an array, or the array if it is None or broadcasts along `axis`."""
    if array is None or array.shape[axis] == 1:
        return array
    return lax.dynamic_slice_in_dim(array, start, size, axis, allow_negative_indices=False)


def _paste(array: Array, block: Array, start: Array, axis: int) -> Array:
    return lax.dynamic_update_slice_in_dim(array, block, start, axis, allow_negative_indices=False)


def _add(array: Array, block: Array, starts: dict[int, Array]) -> Array:
    corner = [starts.get(axis - array.ndim, jnp.int32(0)) for axis in range(array.ndim)]
    old = lax.dynamic_slice(array, corner, block.shape, allow_negative_indices=False)
    return lax.dynamic_update_slice(array, old + block, corner, allow_negative_indices=False)
