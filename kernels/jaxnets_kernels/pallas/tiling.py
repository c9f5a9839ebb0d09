"""Chooses how an array is cut into tiles, one for each block of 128 threads. Pure arithmetic.

An array is seen as (rows, columns), and its lines run along `axis`.

| Regime  | Tile                                          | Reads of the input      |
|---------|-----------------------------------------------|-------------------------|
| packed  | several whole rows; no warp shares a row      | 1                       |
| row     | one whole row, over all four warps            | 1                       |
| split   | a piece of a row                              | 1 to reduce, 2 to write |
| columns | a piece of several columns, read along rows   | 1 to reduce, 2 to write |
"""

import dataclasses
import math

WARPS, LANES = 4, 32
LOAD_BYTES = 16
PACKED_WIDTH = 1024  # 32 registers of each thread, for each operand
ROW_WIDTH = 8192  # 64 registers
PIECE = 4096

Pair = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A tile's layout. Each pair is (down the rows, across the columns).

    Spare warps and lanes repeat the work of others.
    """

    regime: str
    tile: Pair
    warps: Pair
    lanes: Pair
    vector: int  # neighbouring elements in one thread's load

    @property
    def unit(self) -> Pair:
        """What the block covers with one load; a tile is made of these."""
        return self.warps[0] * self.lanes[0], self.warps[1] * self.lanes[1] * self.vector


def _power_of_two(*limits: int) -> int:
    """Returns the largest power of two within all the limits, and at least 1."""
    return 1 << max(1, min(limits)).bit_length() - 1


def _covered(size: int, step: int) -> int:
    return -(-size // step) * step


def _best_step(size: int, steps: range) -> int:
    """Returns the largest step that covers `size` with nearly the least overlap."""
    least = min(_covered(size, step) for step in steps)
    return max(step for step in steps if _covered(size, step) <= least * 1.02)


def choose(rows: int, columns: int, axis: int, itemsize: int, crowded: bool = False) -> Tiling:
    """Returns the tiling. A `crowded` kernel holds a mask or a third array, so less fits."""
    vector = math.gcd(columns, LOAD_BYTES // itemsize)  # every row must start on a whole load
    if axis == 1 and columns > PACKED_WIDTH:
        unit = WARPS * LANES * vector
        if columns <= (ROW_WIDTH // 2 if crowded else ROW_WIDTH):
            return Tiling("row", (1, columns), (1, WARPS), (1, LANES), vector)
        piece = _best_step(columns, range(PIECE // 2, PIECE + 1, unit))
        return Tiling("split", (1, piece), (1, WARPS), (1, LANES), vector)

    if axis == 0 and vector == 8:  # Mosaic cannot add vectors this long between warps
        if columns >= WARPS * 8 * vector and rows >= 4:
            height = 4 * _power_of_two(8, rows // 4)
            return Tiling("columns", (height, WARPS * 8 * vector), (1, WARPS), (4, 8), vector)
        vector = 4

    # Use as many lanes across as fit, unless half as many would overlap much less at the edge.
    across = _power_of_two(LANES, columns // vector)
    while across * vector * itemsize > 32 and _covered(columns, across * vector) > 1.25 * columns:
        across //= 2
    down = _power_of_two(LANES // across, rows)
    warps = _power_of_two(WARPS, rows // down)
    height = warps * down
    width = columns if axis == 1 else across * vector
    # A taller tile keeps more loads in flight, and for columns leaves fewer partial results.
    wanted = (PIECE // 2 if axis == 1 else 2 * PIECE) // (height * width)
    height *= _power_of_two(wanted, rows // height, 32)
    regime = "packed" if axis == 1 else "columns"
    return Tiling(regime, (height, width), (warps, 1), (down, across), vector)
