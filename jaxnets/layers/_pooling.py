"""Layers that shrink or join the axes of a sequence or an image."""

import dataclasses
import functools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxnets.layers._base import OPTIONAL, Layer, Params, State
from jaxnets.layers._checks import check_input, is_count, unpack
from jaxnets.layers._registry import built_in
from jaxnets.layers._windows import AXES, Padding, Sizes, Windowed, strided
from jaxnets_kernels import (
    Windows,
    internal_max,
    internal_mean,
    internal_sum,
    keep,
    masked_max_pool,
    pool,
    widen,
)


@dataclasses.dataclass(frozen=True)
class _Pool(Windowed):
    _takes_max: ClassVar[bool]

    window: Sizes
    _: dataclasses.KW_ONLY
    stride: Sizes | None = None
    padding: Padding = "valid"

    def _windows(self) -> Windows:
        strides = self._sizes("window" if self.stride is None else "stride")
        return tuple(map(strided, self._sizes("window"), strides, self._paddings(self.padding)))

    def init(self, key: Array) -> Params:
        return {}

    def apply(
        self, params: Params, x: Any, *, mask: Array | None = None, state: State | None = None
    ) -> Array:
        unpack(self, params)
        x = self._check_input(x, mask)
        over_windows = functools.partial(pool, windows=self._windows(), takes_max=self._takes_max)
        if mask is None:
            return over_windows(x)
        kept = jnp.asarray(mask)[..., None]
        share = over_windows(kept.astype(widen(x).dtype))
        if self._takes_max:
            return keep(masked_max_pool(self._windows(), x, kept), share > 0)
        return (over_windows(widen(x)) / jnp.where(share > 0, share, 1)).astype(x.dtype)


@built_in
@dataclasses.dataclass(frozen=True)
class MaxPool1D(_Pool):
    """Takes the maximum in each window: `(..., time, features) -> (..., new time, features)`.

    `window` is the length of a window, and `stride` is the distance between windows, by default
    their length. `padding` is as for `Conv1D`. Padding and masked positions are left out, and a
    window with nothing else gives zeros.

    >>> MaxPool1D(2).apply({}, jnp.array([[1.0], [3.0], [2.0], [0.0]])).tolist()
    [[3.0], [2.0]]
    """

    _rank, _takes_max = 1, True


@built_in
@dataclasses.dataclass(frozen=True)
class MaxPool2D(_Pool):
    """Takes the maximum in each window of an image.

    The shapes are `(..., height, width, features) -> (..., new height, new width, features)`. The
    settings are those of `MaxPool1D`. Give a size once, or for each axis.
    """

    _rank, _takes_max = 2, True


@built_in
@dataclasses.dataclass(frozen=True)
class AvgPool1D(_Pool):
    """Takes the mean in each window: `(..., time, features) -> (..., new time, features)`.

    The settings are those of `MaxPool1D`. Padding and masked positions do not count in the divisor.
    """

    _rank, _takes_max = 1, False


@built_in
@dataclasses.dataclass(frozen=True)
class AvgPool2D(_Pool):
    """Takes the mean in each window of an image.

    The shapes are `(..., height, width, features) -> (..., new height, new width, features)`. The
    settings are those of `AvgPool1D`. Give a size once, or for each axis.
    """

    _rank, _takes_max = 2, False


class _GlobalPool(Layer):
    _rank: ClassVar[int]
    _reduce: ClassVar[Any]

    @property
    def _mixes_steps(self) -> bool:
        return True

    def init(self, key: Array) -> Params:
        return {}

    def apply(
        self, params: Params, x: Any, *, mask: Array | None = None, state: State | None = None
    ) -> Array:
        unpack(self, params)
        x = check_input(self, x, mask, axes=AXES[self._rank])
        axes = tuple(range(x.ndim - 1 - self._rank, x.ndim - 1))
        if x.size == 0:
            return x.sum(axes)
        if mask is not None:  # unmask a fully masked example, so that it pools to zeros
            mask = jnp.asarray(mask)[..., None]
            mask |= ~mask.any(axes, keepdims=True)
        return self._reduce(x, axes, where=mask)

    def output_mask(self, mask: Array | None) -> None:
        return None


class _SequencePool(_GlobalPool):
    """A pool over time that also takes packed rows, in which sequences lie end to end.

    `starts=`, increasing integers `(..., n)`, gives the first step of each of a row's `n`
    sequences. The output is then `(..., n, features)`.
    """

    _rank, skip = 1, 0
    _mode: ClassVar[str]

    def apply(
        self,
        params: Params,
        x: Any,
        *,
        mask: Array | None = None,
        state: State | None = None,
        starts: Any = None,
    ) -> Array:
        if starts is not None:
            unpack(self, params)
            return _pool_packed(self, [self._mode], x, mask, starts, self.skip)
        if self.skip:
            x = check_input(self, x, mask, axes=AXES[1])
            mask = jnp.ones(x.shape[:-1], bool) if mask is None else mask
            mask = mask & (jnp.cumsum(mask, -1, jnp.int32) > self.skip)
        return super().apply(params, x, mask=mask)


def _pool_packed(
    layer: Layer, modes: Any, x: Any, mask: Any, starts: Any, skipped: Any = 0
) -> Array:
    """Applies `_pool_modes` to each of the sequences that begin at `starts` in a packed row."""
    x, starts = check_input(layer, x, mask, axes=AXES[1]), jnp.asarray(starts)
    if not jnp.issubdtype(starts.dtype, jnp.integer):
        raise TypeError(f"{layer!r}: expected integer starts, got dtype {starts.dtype}")
    if not starts.ndim or starts.shape[:-1] != x.shape[:-2]:
        shape = ", ".join(map(str, [*x.shape[:-2], "sequences"]))
        raise ValueError(f"{layer!r}: expected starts of shape ({shape}), got {starts.shape}")

    def of_row(x: Array, mask: Array, starts: Array, skipped: Array) -> Array:
        steps = jnp.arange(len(x), dtype=jnp.int32)
        segment_ids = jnp.sum(steps[:, None] >= starts[None], -1, jnp.int32) - 1
        total, peak = (
            functools.partial(reduce, segment_ids=segment_ids, num_segments=len(starts))
            for reduce in (jax.ops.segment_sum, jax.ops.segment_max)
        )
        if modes == ["first"]:  # unlike "cls", it gives zeros if that step is masked
            return total(keep(x, (steps == starts[segment_ids])[:, None]))
        counted = (mask & (segment_ids >= 0)).astype(jnp.int32)[:, None]
        lengths = total(counted)
        ranks = (jnp.cumsum(counted, 0) - (jnp.cumsum(lengths, 0) - lengths)[segment_ids]) * counted
        return _pool_modes(modes, x, ranks, lengths[segment_ids], skipped, total, peak)

    of_rows: Any = of_row
    for _ in x.shape[:-2]:
        of_rows = jax.vmap(of_rows)
    mask = jnp.ones(x.shape[:-1], bool) if mask is None else jnp.asarray(mask)
    skipped = jnp.broadcast_to(jnp.asarray(skipped, jnp.int32), x.shape[:-2])
    return of_rows(widen(x), mask, starts.astype(jnp.int32), skipped).astype(x.dtype)


def _pool_modes(
    modes: Any, x: Array, ranks: Array, lengths: Array, skipped: Any, total: Any, peak: Any
) -> Array:
    """Pools each sequence in each mode, and joins the results along the last axis.

    `ranks` numbers the unmasked steps of a sequence from 1 to `lengths`, and is 0 elsewhere. The
    first `skipped` of them are left out. `total` and `peak` take the sum and the maximum over the
    steps of each sequence.
    """
    kept = ranks > skipped
    weights = {
        "cls": ranks == skipped + 1,
        "lasttoken": kept & (ranks == lengths),
        "weightedmean": jnp.where(kept, ranks, 0),
    }

    def pooled(mode: str) -> Array:
        weight = weights.get(mode, kept).astype(x.dtype)
        if mode == "max":
            return keep(peak(keep(x, kept, -math.inf)), total(weight) > 0)
        size, sums = jnp.maximum(total(weight), 1), total(keep(x, weight > 0) * weight)
        return sums / (jnp.sqrt(size) if mode == "mean_sqrt_len_tokens" else size)

    return jnp.concatenate(list(map(pooled, modes)), -1)


@built_in
@dataclasses.dataclass(frozen=True)
class GlobalMaxPool1D(_SequencePool):
    """Takes the maximum over the unmasked steps: `(..., time, features) -> (..., features)`.

    A fully masked sequence gives zeros. For rows that each hold `n` sequences end to end, `apply`
    takes their first steps as `starts=`, increasing integers `(..., n)`, and gives
    `(..., n, features)`.
    """

    _mode, _reduce = "max", staticmethod(internal_max)


@built_in
@dataclasses.dataclass(frozen=True)
class GlobalMaxPool2D(_GlobalPool):
    """Takes the maximum over the unmasked pixels of an image.

    The shapes are `(..., height, width, features) -> (..., features)`.
    """

    _rank, _reduce = 2, staticmethod(internal_max)


@built_in
@dataclasses.dataclass(frozen=True)
class GlobalAvgPool1D(_SequencePool):
    """Takes the mean over the unmasked steps: `(..., time, features) -> (..., features)`.

    A fully masked sequence gives zeros. `apply` takes `starts=` as in `GlobalMaxPool1D`. `skip`
    leaves out that many of a sequence's first steps, such as a `ClassToken`.
    """

    skip: int = dataclasses.field(default=0, kw_only=True, metadata=OPTIONAL)
    _mode, _reduce = "mean", staticmethod(internal_mean)

    def __post_init__(self) -> None:
        if not is_count(self.skip, 0):
            raise ValueError(f"GlobalAvgPool1D: expected skip to be 0 or more, got {self.skip!r}")


@built_in
@dataclasses.dataclass(frozen=True)
class GlobalAvgPool2D(_GlobalPool):
    """Takes the mean over the unmasked pixels of an image.

    The shapes are `(..., height, width, features) -> (..., features)`.
    """

    _rank, _reduce = 2, staticmethod(internal_mean)


@built_in
@dataclasses.dataclass(frozen=True)
class FirstStep(_SequencePool):
    """Takes the first step of a sequence: `(..., time, features) -> (..., features)`.

    It gives zeros if that step is masked. `apply` takes `starts=` as in `GlobalMaxPool1D`.
    """

    _mode = "first"

    @staticmethod
    def _reduce(x: Array, axes: Any, where: Any) -> Array:
        return x[..., 0, :]


@built_in
@dataclasses.dataclass(frozen=True)
class SentencePooling(Layer):
    """Pools as sentence-transformers does: `(..., time, features) -> (..., len(modes) * features)`.

    `apply` takes `starts=` as in `GlobalMaxPool1D`, and leaves out the first `prompt_length=`
    tokens.
    """

    MODES: ClassVar = "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"

    modes: tuple[str, ...] = ("mean",)

    def __post_init__(self) -> None:
        if not self.modes or not set(self.modes) <= set(self.MODES):
            raise ValueError(f"SentencePooling: expected modes of {self.MODES}, got {self.modes!r}")

    def init(self, key: Array) -> Params:
        return {}

    def apply(
        self,
        params: Params,
        x: Any,
        *,
        mask: Array | None = None,
        state: State | None = None,
        starts: Any = None,
        prompt_length: Any = 0,
    ) -> Array:
        unpack(self, params)
        if starts is not None:
            return _pool_packed(self, self.modes, x, mask, starts, prompt_length)
        x = check_input(self, x, mask, axes=AXES[1])
        counted = jnp.broadcast_to(True if mask is None else mask, x.shape[:-1])
        counted = counted.astype(jnp.int32)[..., None]
        ranks, lengths = jnp.cumsum(counted, -2) * counted, counted.sum(-2, keepdims=True)
        skipped = jnp.broadcast_to(jnp.asarray(prompt_length, jnp.int32), x.shape[:-2])
        total, peak = (functools.partial(f, axis=-2) for f in (internal_sum, internal_max))
        y = _pool_modes(self.modes, widen(x), ranks, lengths, skipped[..., None, None], total, peak)
        return y.astype(x.dtype)

    def output_mask(self, mask: Array | None) -> None:
        return None
