"""The CUDA kernels of the softmax family, the reductions and cross-entropy.

A line that fits in registers is read once, by one kernel. A longer one takes two stages: a kernel
reduces each piece, XLA merges those few numbers, and a second kernel writes. Nothing is atomic.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxnets_kernels._maths import keep
from jaxnets_kernels.pallas.tiles import Lines, Part, Summarize, Tile, Write

Axes = tuple[int, ...]
_MASKED = -2  # the label that marks a masked row


def _same(x: Array) -> Array:
    return x


def _shift(top: Array) -> Array:
    """Replaces a maximum of -inf by 0, so that a piece that is all -inf adds 0 and not NaN."""
    return jnp.where(top == -jnp.inf, jnp.float32(0), top)


def _exp_stats(tile: Tile) -> list[Array]:
    top = tile.max(_same)
    return [top, tile.sum(lambda x, shift: jnp.exp(x - shift), _shift(top))]


def _merge_exp_stats(tops: Array, totals: Array) -> list[Array]:
    top = tops.max(1, keepdims=True)
    return [top[:, 0], (totals * jnp.exp(tops - _shift(top))).sum(1)]


def _softmax_like(
    lines: Lines, finish: Callable[..., Sequence[Array]], write: Write, fill: float
) -> Array:
    """Writes `write(part, x, *finish(top, total))`; `total` is the line's `sum(exp(x - top))`."""
    if lines.pieces == 1:
        return lines.write(write, summarize=lambda tile: finish(*_exp_stats(tile)), fill=fill)[0]
    stats = finish(*_merge_exp_stats(*lines.summarize(_exp_stats, 2)))
    return lines.write(write, stats, fill=fill)[0]


def softmax(x: Array, mask: Array | None = None, *, axes: Axes, quiet: bool = False) -> Array:
    def finish(top: Array, total: Array) -> Sequence[Array]:
        if not quiet:
            return _shift(top), 1 / total
        shift = jnp.maximum(top, jnp.float32(0))  # the 1 acts as an extra logit of 0
        return shift, 1 / (total * jnp.exp(top - shift) + jnp.exp(-shift))

    lines = Lines("softmax", [x], axes, mask, -jnp.inf)
    return _softmax_like(lines, finish, lambda _, x, top, share: jnp.exp(x - top) * share, 0)


def log_softmax(x: Array, mask: Array | None = None, *, axes: Axes) -> Array:
    def finish(top: Array, total: Array) -> Sequence[Array]:
        return _shift(top), jnp.log(total)

    lines = Lines("log_softmax", [x], axes, mask, -jnp.inf)
    return _softmax_like(lines, finish, lambda _, x, top, log: (x - top) - log, -jnp.inf)


def _backward(lines: Lines, term: Callable[..., Array], write: Write) -> Array:
    """Writes `write(part, g, y, total)`, where `total` is the line's sum of `term(g, y)`."""
    summarize: Summarize = lambda tile: [tile.sum(term)]  # noqa: E731
    if lines.pieces == 1:
        return lines.write(write, summarize=summarize)[0]
    return lines.write(write, [lines.summarize(summarize, 1)[0].sum(1)])[0]


def softmax_backward(g: Array, y: Array, mask: Array | None = None, *, axes: Axes) -> Array:
    lines = Lines("softmax_backward", [g, y], axes, mask)
    return _backward(lines, jnp.multiply, lambda _, g, y, dot: y * (g - dot))


def log_softmax_backward(g: Array, log_y: Array, mask: Array | None = None, *, axes: Axes) -> Array:
    def write(_: Part, g: Array, log_y: Array, total: Array) -> Array:
        return g - jnp.exp(log_y) * total

    lines = Lines("log_softmax_backward", [g, log_y], axes, mask)
    if lines.pieces == 1:
        return _backward(lines, lambda g, _: g, write)
    return lines.write(write, [sum(g, mask, axes=axes)])[0]  # the first stage need not read log_y


def sum(x: Array, mask: Array | None = None, *, axes: Axes) -> Array:
    lines = Lines("sum", [x], axes, mask)
    return lines.summarize(lambda tile: [tile.sum(_same)], 1)[0].sum(1).reshape(lines.stat_shape)


def max(x: Array, mask: Array | None = None, *, axes: Axes) -> Array:
    lines = Lines("max", [x], axes, mask, -jnp.inf)
    return lines.summarize(lambda tile: [tile.max(_same)], 1)[0].max(1).reshape(lines.stat_shape)


def logsumexp(x: Array, mask: Array | None = None, *, axes: Axes) -> Array:
    lines = Lines("logsumexp", [x], axes, mask, -jnp.inf)
    top, total = _merge_exp_stats(*lines.summarize(_exp_stats, 2))
    return jnp.where(top == jnp.inf, top, top + jnp.log(total)).reshape(lines.stat_shape)


def cross_entropy(
    logits: Array, labels: Array, mask: Array | None = None, *, axes: Axes, smoothing: float
) -> Any:
    """Reads the logits once; XLA fetches the one logit of each row that its label names."""
    lines = Lines("cross_entropy", [logits], axes)

    def summarize(tile: Tile) -> list[Array]:
        return _exp_stats(tile) + ([tile.sum(_same)] if smoothing else [])

    tops, totals, *sums = lines.summarize(summarize, 3 if smoothing else 2)
    top, total = (stat.reshape(labels.shape) for stat in _merge_exp_stats(tops, totals))
    named = jnp.take_along_axis(logits, labels, -1, mode="clip").astype(jnp.float32)
    gap = (1 - smoothing) * (top - named)
    if smoothing:
        gap += smoothing * (top - sums[0].sum(1).reshape(labels.shape) / logits.shape[-1])
    loss = keep(jnp.log(total) + gap, (labels >= 0) & (labels < logits.shape[-1]), jnp.nan)
    return keep(loss, mask).astype(logits.dtype), top, total


def cross_entropy_backward(
    logits: Array,
    labels: Array,
    top: Array,
    total: Array,
    g: Array,
    mask: Array | None = None,
    *,
    axes: Axes,
    smoothing: float,
) -> Array:
    """Reads the logits and writes their gradient once, using the forward kernel's statistics."""
    classes = logits.shape[-1]
    valid = (labels >= 0) & (labels < classes)
    g = keep(g.astype(jnp.float32), valid, jnp.nan)

    def write(part: Part, x: Array, label: Array, top: Array, scale: Array, g: Array) -> Array:
        miss = jnp.float32(smoothing / classes)
        target = jnp.where(part.positions() == label, miss + (1 - smoothing), miss)
        slope = jnp.exp(x - top) * scale - g * target
        return slope if mask is None else jnp.where(label == _MASKED, jnp.float32(0), slope)

    stats = keep(keep(labels, valid, -1), mask, _MASKED), top, g / total, g
    return Lines("cross_entropy_backward", [logits], axes).write(write, stats)[0]
