"""Runs a function on every tile of some arrays, straight from global memory to registers.

Mosaic has no masked loads, so a tile that would cross an edge slides back until it ends there.
Reductions leave out the part that it shares with its neighbour. Where such a tile writes, the
neighbour's thread block processes it as a second turn, so that no two blocks write one element.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxnets_kernels._maths import keep
from jaxnets_kernels.pallas import compat, tiling

_FEWEST_ROWS = 16  # a tile never spans two batches, so a batch should have this many


@dataclasses.dataclass(frozen=True)
class Part:
    """A rectangle of a tile. A row with a ragged end has two: its whole units, and that end."""

    window: tuple[Any, Any]
    values: list[Array]  # of each array, in float32
    kept: Array | None  # the mask
    shared: Any  # how many leading positions along the lines belong to a neighbour; None for none
    axis: int
    layout: Any

    def spread(self, stat: Array) -> Array:
        """Broadcasts a statistic, which has one number for each line, along the lines."""
        spread = lax.broadcast_in_dim(stat, self.values[0].shape, (1 - self.axis,))
        return compat.in_layout(spread, self.layout)

    def offsets(self) -> Array:
        """Each element's position along its line, from the start of this part."""
        return compat.in_layout(
            lax.broadcasted_iota(jnp.int32, self.values[0].shape, self.axis), self.layout
        )

    def positions(self) -> Array:
        return self.offsets() + jnp.int32(self.window[self.axis].start)


@dataclasses.dataclass(frozen=True)
class Tile:
    """A loaded tile. A reduction calls `f(*values, *stats)` with the statistics broadcast."""

    parts: list[Part]

    def _reduce(self, reduce: Any, join: Any, identity: float, f: Any, stats: Any) -> Array:
        results = []
        for part in self.parts:
            value = f(*part.values, *map(part.spread, stats))
            if part.shared is not None:
                value = jnp.where(part.offsets() >= part.shared, value, jnp.float32(identity))
            results.append(reduce(value, part.axis))
        return functools.reduce(join, results)

    def sum(self, f: Callable[..., Array], *stats: Array) -> Array:
        return self._reduce(jnp.sum, jnp.add, 0, f, stats)

    def max(self, f: Callable[..., Array], *stats: Array) -> Array:
        return self._reduce(jnp.max, jnp.maximum, -jnp.inf, f, stats)


Summarize = Callable[..., Sequence[Array]]  # (tile, *stats)
Write = Callable[..., Array]  # (part, *values, *stats)


def _cuts(shapes: Sequence[tuple[int, ...]], axes: tuple[int, ...]) -> tuple[int, int, int]:
    """Returns the first axis of the rows, the first of the columns, and which way lines run.

    Lines run down the rows (0) or across the columns (1).
    """
    shape, begin, end = shapes[0], axes[0], axes[-1] + 1
    if math.prod(shape[end:]) > 1:
        return begin, end, 0

    def is_uniform(first: int) -> bool:
        """Whether each array broadcasts over all of these axes or none, and so needs no copy."""
        return all(math.prod(s[first:begin]) in (1, math.prod(shape[first:begin])) for s in shapes)

    first = next(first for first in range(begin + 1) if is_uniform(first))
    while first and math.prod(shape[first:begin]) < _FEWEST_ROWS:
        first -= 1
    return first, begin, 1


class Operand:
    """An array as (batch, rows, columns), without an axis that it is broadcast along."""

    def __init__(self, array: Array, full: tuple[int, ...], rows: slice, columns: slice) -> None:
        self._full_batch, self._batch = full[: rows.start], array.shape[: rows.start]
        varies = [math.prod(array.shape[g]) > 1 or math.prod(full[g]) == 1 for g in (rows, columns)]
        self._along = [d for d in (0, 1) if varies[d]] or [1]
        groups = [
            full[g] if d in self._along else array.shape[g] for d, g in enumerate((rows, columns))
        ]
        array = jnp.broadcast_to(array, self._batch + groups[0] + groups[1])
        self.array = array.reshape(-1, *(math.prod(groups[d]) for d in self._along))

    def _own_index(self, batch: Array) -> Array:
        if self._batch == self._full_batch:
            return batch
        index, stride = jnp.int32(0), 1
        for own, size in zip(self._batch[::-1], self._full_batch[::-1], strict=True):
            batch, position = _divide(batch, size)
            if own > 1:
                index, stride = index + position * stride, stride * own
        return index

    def load(self, ref: Any, batch: Array, window: Any, layout: Any) -> Array:
        index = self._own_index(batch)
        if len(self._along) == 2:
            return compat.load_window(ref.at[index], window, layout).astype(jnp.float32)
        (d,) = self._along
        vector = compat.load(ref.at[index, window[d]], compat.without(layout, 1 - d))
        shape = window[0].size, window[1].size
        return compat.in_layout(
            lax.broadcast_in_dim(vector.astype(jnp.float32), shape, (d,)), layout
        )


class Lines:
    """Arrays that broadcast to the first, seen as (batch, rows, columns) with lines along `axis`.

    Where `mask` is False, every array reads as `fill`.
    """

    def __init__(
        self,
        name: str,
        arrays: Sequence[Array],
        axes: tuple[int, ...],
        mask: Array | None = None,
        fill: float = 0,
    ) -> None:
        self.name, self.like, self._masked, self._fill = name, arrays[0], mask is not None, fill
        arrays = [*arrays] if mask is None else [*arrays, mask.astype(jnp.int8)]
        shape = self.like.shape
        first_row, first_column, self.axis = _cuts([array.shape for array in arrays], axes)
        rows, columns = slice(first_row, first_column), slice(first_column, None)
        self.operands = [Operand(array, shape, rows, columns) for array in arrays]
        self.batch, *self.shape = self.operands[0].array.shape
        self.stat_shape = tuple(1 if d in axes else size for d, size in enumerate(shape))
        crowded = self._masked or len(arrays) > 2
        self.tiling = tiling.choose(
            self.shape[0], self.shape[1], self.axis, self.like.dtype.itemsize, crowded
        )
        self.pieces = -(-self.shape[self.axis] // self.tiling.tile[self.axis])

    def summarize(
        self, summarize: Summarize, count: int, stats: Sequence[Array] = ()
    ) -> list[Array]:
        """Returns `count` statistics of each piece of each line: float32 (batch, pieces, lines)."""

        def visit(tile: Tile, given: Any, batch: Any, piece: Any, lines: Any, refs: Any) -> None:
            for ref, stat in zip(refs, summarize(tile, *given), strict=True):
                compat.store(ref.at[batch, piece, lines], stat)

        name, results = f"{self.name}_reduce", [self._stat_type(self.pieces)] * count
        return list(self._launch(name, visit, stats, results, writes=False))

    def write(
        self,
        write: Write,
        stats: Sequence[Array] = (),
        summarize: Summarize | None = None,
        *,
        fill: float = 0,
        saved: int = 0,
    ) -> list[Array]:
        """Returns an array like the first operand, and then the first `saved` statistics.

        The statistics are `stats`, or come from `summarize` if a tile holds whole lines. The array
        has `fill` where the mask is False.
        """

        def visit(tile: Tile, given: Any, batch: Any, piece: Any, lines: Any, refs: Any) -> None:
            own = summarize(tile) if summarize else given
            for part in tile.parts:
                value = keep(write(part, *part.values, *map(part.spread, own)), part.kept, fill)
                compat.store_window(refs[0].at[batch], part.window, part.layout, value)
            for ref, stat in zip(refs[1:], own, strict=False):
                compat.store(ref.at[batch, 0, lines], stat)

        like = jax.ShapeDtypeStruct((self.batch, *self.shape), self.like.dtype)
        results = [like, *[self._stat_type(1)] * saved]
        array, *rest = self._launch(self.name, visit, stats, results, writes=True)
        return [array.reshape(self.like.shape), *rest]

    def _stat_type(self, pieces: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.batch, pieces, self.shape[1 - self.axis]), jnp.float32)

    def _launch(self, name: str, visit: Any, stats: Any, results: Any, *, writes: bool) -> Any:
        sizes, tile, count = self.shape, self.tiling.tile, len(self.operands)
        arrays = [o.array for o in self.operands] + [s.reshape(self.batch, -1) for s in stats]
        inputs = len(arrays)
        # A tile that slid along a reduced line writes only its own result, so it has its own block.
        second_turn = [sizes[d] % tile[d] > 0 and (writes or d != self.axis) for d in (0, 1)]
        blocks = [-(-sizes[d] // tile[d]) - second_turn[d] for d in (0, 1)]

        def body(*refs: Any) -> None:
            rest, column = _divide(lax.axis_index("block"), blocks[1])
            batch, row = _divide(rest, blocks[0])

            def turns(d: int, first: Any, f: Callable[[Any], None]) -> None:
                if not second_turn[d]:
                    return f(first)
                is_last = jnp.asarray(first == blocks[d] - 1).astype(jnp.int32)
                return pl.loop(first, first + 1 + is_last)(f)

            def on_tile(*index: Any) -> None:
                parts = self._load(refs[:count], batch, index)
                lines = parts[0].window[1 - self.axis]
                layout = compat.without(parts[0].layout, self.axis)
                given = [compat.load(r.at[batch, lines], layout) for r in refs[count:inputs]]
                visit(Tile(parts), given, batch, index[self.axis], lines, refs[inputs:])

            turns(0, row, lambda i: turns(1, column, lambda j: on_tile(i, j)))

        grid = self.batch * blocks[0] * blocks[1]
        return compat.launch(body, name, grid, results, *arrays)

    def _load(self, refs: Any, batch: Any, index: Any) -> list[Part]:
        tile, unit, layout = self.tiling.tile, self.tiling.unit[1], compat.layout(self.tiling)
        starts = [i * size for i, size in zip(index, tile, strict=True)]
        shared = None
        for d in (0, 1):
            if self.shape[d] % tile[d]:
                slid = _slide(starts[d], tile[d], self.shape[d])
                shared = starts[d] - slid if d == self.axis else shared
                starts[d] = slid
        spans = [(starts[1], tile[1], shared)]
        if ragged := tile[1] % unit:  # only a tile of whole rows
            spans = [(0, tile[1] - ragged, None), (tile[1] - unit, unit, unit - ragged)]
        parts = []
        for start, size, overlap in spans:
            window = pl.ds(starts[0], tile[0]), pl.ds(start, size)
            pairs = zip(self.operands, refs, strict=True)
            values = [operand.load(ref, batch, window, layout) for operand, ref in pairs]
            kept = values.pop() != 0 if self._masked else None
            values = [keep(value, kept, self._fill) for value in values]
            parts.append(Part(window, values, kept, overlap, self.axis, layout))
        return parts


def _slide(start: Array, size: int, total: int) -> Array:
    return jnp.minimum(start, jnp.int32(total - size))


def _divide(number: Array, divisor: int) -> tuple[Array, Array]:
    return lax.div(number, jnp.int32(divisor)), lax.rem(number, jnp.int32(divisor))
