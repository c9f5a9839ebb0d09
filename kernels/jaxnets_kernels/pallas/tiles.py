"""Runs a function on every tile of some arrays, straight from global memory to registers.

Mosaic has no masked loads, so a tile that would cross an edge slides back until it ends there.
Reductions leave out the part that it shares with its neighbour. Where it writes, the neighbour's
block takes it as a second turn, so that no two blocks ever write one element.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxnets_kernels.pallas import compat, tiling


@dataclasses.dataclass(frozen=True)
class Part:
    """A rectangle of a tile: one, or a row's whole units and then its ragged end."""

    window: tuple[Any, Any]
    values: list[Array]  # of each array, in float32
    shared: Any  # how many leading positions along the lines belong to a neighbour; None for none
    axis: int
    layout: Any

    def spread(self, stat: Array) -> Array:
        """One number for each line, repeated along it."""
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
    """`f(*values, *stats)` gets the elements, then each statistic spread along its line."""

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


Summarize = Callable[[Tile], Sequence[Array]]
Write = Callable[..., Array]  # (part, *values, *stats)


class Lines:
    """Arrays of one shape and dtype, seen as (batch, rows, columns) with lines along `axis`."""

    def __init__(self, name: str, arrays: Sequence[Array], axes: tuple[int, ...]) -> None:
        self.name, self.like = name, arrays[0]
        shape, cuts = self.like.shape, (None, axes[0], axes[-1] + 1, None)
        outer, length, inner = (math.prod(shape[a:b]) for a, b in itertools.pairwise(cuts))
        self.axis = int(inner == 1)
        self.batch, *self.shape = (1, outer, length) if self.axis else (outer, length, inner)
        self.arrays = [array.reshape(self.batch, *self.shape) for array in arrays]
        self.stat_shape = tuple(1 if d in axes else size for d, size in enumerate(shape))
        self.tiling = tiling.choose(
            self.shape[0], self.shape[1], self.axis, self.like.dtype.itemsize
        )
        self.pieces = -(-length // self.tiling.tile[self.axis])

    def summarize(self, summarize: Summarize, count: int) -> list[Array]:
        """`count` statistics of each piece of each line: float32 (batch, pieces, lines)."""

        def visit(tile: Tile, batch: Any, piece: Any, lines: Any, refs: Any) -> None:
            for ref, stat in zip(refs, summarize(tile), strict=True):
                compat.store(ref.at[batch, piece, lines], stat)

        shape = self.batch, self.pieces, self.shape[1 - self.axis]
        results = [jax.ShapeDtypeStruct(shape, jnp.float32)] * count
        return list(self._launch(f"{self.name}_reduce", visit, [], results, writes=False))

    def write(
        self, write: Write, stats: Sequence[Array] = (), summarize: Summarize | None = None
    ) -> Array:
        """An array like the first, from given statistics or those of a tile of whole lines."""

        def visit(tile: Tile, batch: Any, piece: Any, lines: Any, refs: Any) -> None:
            layout = tile.parts[0].layout
            reduced = None if layout is None else layout.reduce(self.axis)
            own = [compat.load(ref.at[batch, lines], reduced) for ref in refs[:-1]]
            own += summarize(tile) if summarize else []
            for part in tile.parts:
                value = write(part, *part.values, *map(part.spread, own))
                compat.store_window(refs[-1].at[batch], part.window, layout, value)

        given = [stat.reshape(self.batch, -1) for stat in stats]
        results = [jax.ShapeDtypeStruct(self.arrays[0].shape, self.like.dtype)]
        return self._launch(self.name, visit, given, results, writes=True)[0].reshape(
            self.like.shape
        )

    def _launch(self, name: str, visit: Any, stats: Any, results: Any, *, writes: bool) -> Any:
        sizes, tile, count = self.shape, self.tiling.tile, len(self.arrays)
        # Along the lines of a reduction, a slid tile writes only its own result: it gets a block.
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
                visit(
                    Tile(parts),
                    batch,
                    index[self.axis],
                    parts[0].window[1 - self.axis],
                    refs[count:],
                )

            turns(0, row, lambda i: turns(1, column, lambda j: on_tile(i, j)))

        grid = self.batch * blocks[0] * blocks[1]
        return compat.launch(body, name, grid, results, *self.arrays, *stats)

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
            values = [
                compat.load_window(ref.at[batch], window, layout).astype(jnp.float32)
                for ref in refs
            ]
            parts.append(Part(window, values, overlap, self.axis, layout))
        return parts


def _slide(start: Array, size: int, total: int) -> Array:
    return jnp.minimum(start, jnp.int32(total - size))


def _divide(number: Array, divisor: int) -> tuple[Array, Array]:
    return lax.div(number, jnp.int32(divisor)), lax.rem(number, jnp.int32(divisor))
