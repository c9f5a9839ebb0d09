"""The CUDA kernels of layer norm and RMS norm.

x is (groups, rows, width), and the scale and the bias are (groups, 1, width). A row that fits in
registers is read once; a longer one is read again for each round of sums.

The normalised x is `((x - mean_hi) - mean_lo) * gain`, where `gain` is the inverse standard
deviation. With the mean in two parts, a large offset costs no digits. RMS norm has only the gain.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxnets_kernels.pallas.tiles import Lines, Part, Tile, Write

Term = Callable[..., Array]  # (*values, *stats) -> what to add up along a row
Average = Callable[..., list[Array]]  # (terms, *stats) -> each term's mean in each row


def _moments(average: Average, eps: float, centre: bool) -> list[Array]:
    """Returns `[gain]`, or with `centre`, `[gain, mean_hi, mean_lo]`."""
    if not centre:
        return [lax.rsqrt(average([lambda x, *_: x * x])[0] + eps)]
    (mean_hi,) = average([lambda x, *_: x])
    # The select rounds the mean, so that no multiply-add sees more digits of it than another.
    mean_hi = jnp.where(mean_hi == mean_hi, mean_hi, jnp.float32(0))
    terms = [lambda x, *more: x - more[-1], lambda x, *more: (x - more[-1]) * (x - more[-1])]
    mean_lo, square = average(terms, mean_hi)
    return [
        lax.rsqrt(jnp.maximum(square - mean_lo * mean_lo, jnp.float32(0)) + eps),
        mean_hi,
        mean_lo,
    ]


def _normalized(x: Array, gain: Array, *mean: Array) -> Array:
    return ((x - mean[0]) - mean[1] if mean else x) * gain


def _write_rows(
    lines: Lines, statistics: Callable[[Average], list[Array]], write: Write, saved: int = 0
) -> list[Array]:
    """Acts as `Lines.write`, for statistics that take several rounds of sums."""
    share = 1 / lines.shape[1]

    def in_tile(tile: Tile) -> list[Array]:
        return statistics(lambda terms, *stats: [tile.sum(t, *stats) * share for t in terms])

    def over_pieces(terms: Sequence[Term], *stats: Array) -> list[Array]:
        sums = lines.summarize(lambda tile, *s: [tile.sum(t, *s) for t in terms], len(terms), stats)
        return [pieces.sum(1) * share for pieces in sums]

    if lines.pieces == 1:
        return lines.write(write, summarize=in_tile, saved=saved)
    stats = statistics(over_pieces)
    return [*lines.write(write, stats), *stats[:saved]]


def layer_norm(x: Array, scale: Array, bias: Array, *, eps: float, centre: bool) -> Array:
    def write(_: Part, x: Array, scale: Array, bias: Array, *moments: Array) -> Array:
        return _normalized(x, *moments) * scale + bias

    lines = Lines("layer_norm", [x, scale, bias], (2,))
    return _write_rows(lines, lambda average: _moments(average, eps, centre), write)[0]


def layer_norm_backward(x: Array, scale: Array, g: Array, *, eps: float, centre: bool) -> Any:
    """One kernel gives the gradient of `x` by rows, and another the parameters' by columns."""
    count = 3 if centre else 1

    def statistics(average: Average) -> list[Array]:
        moments = _moments(average, eps, centre)
        terms: list[Term] = [lambda x, scale, g, *moments: g * scale * _normalized(x, *moments)]
        if centre:
            terms.append(lambda x, scale, g, *_: g * scale)
        return moments + average(terms, *moments)

    def write(_: Part, x: Array, scale: Array, g: Array, *stats: Array) -> Array:
        moments, (slope, *shift) = stats[:count], stats[count:]
        centred = g * scale - shift[0] if centre else g * scale
        return (centred - _normalized(x, *moments) * slope) * moments[0]

    def column_sums(tile: Tile) -> list[Array]:
        d_scale = tile.sum(lambda x, g, *moments: g * _normalized(x, *moments))
        return [d_scale, tile.sum(lambda x, g, *_: g)]

    rows = Lines("layer_norm_backward", [x, scale, g], (2,))
    dx, *moments = _write_rows(rows, statistics, write, saved=count)
    each_row = [moment.reshape(*x.shape[:2], 1) for moment in moments]
    columns = Lines("layer_norm_parameters", [x, g, *each_row], (1,))
    return dx, *(pieces.sum(1) for pieces in columns.summarize(column_sums, 2))
