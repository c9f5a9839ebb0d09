"""Where the windows of a convolution or a pooling lie, and what they do to a mask."""

import abc
import dataclasses
import math
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array, lax

from jaxnets.layers._base import Layer
from jaxnets.layers._checks import (
    MOST_FACTOR,
    MOST_SIZE,
    MOST_WINDOW,
    check_input,
    check_limit,
    check_mask,
    is_count,
)
from jaxnets_kernels import Window, Windows

Sizes = int | tuple[int, ...]
Padding = str | int | tuple[int | tuple[int, int], ...]
AXES = {1: ("time",), 2: ("height", "width")}


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list | tuple) else value


class Windowed(Layer):
    """A layer that slides a window over the `_rank` axes before the last."""

    _rank: ClassVar[int]

    @property
    def _mixes_steps(self) -> bool:
        return True

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            object.__setattr__(self, field.name, _tuples(getattr(self, field.name)))
        windows = self._windows()  # which checks the settings
        reach = math.prod(max(w.span, *w.padding) for w in windows)
        check_limit(self, "the number of positions in its window or padding", reach, MOST_WINDOW)
        check_limit(
            self, "the factor of enlarging", math.prod(w.spread for w in windows), MOST_FACTOR
        )
        check_limit(self, "stride", max(w.stride for w in windows), MOST_SIZE)

    @abc.abstractmethod
    def _windows(self) -> Windows:
        """Returns the window along each axis."""

    def _sizes(self, name: str) -> tuple[int, ...]:
        """Checks the setting `name`, and returns its value for each axis."""
        value = getattr(self, name)
        sizes = value if isinstance(value, tuple) else (value,) * self._rank
        if len(sizes) != self._rank or not all(is_count(size, 1) for size in sizes):
            raise ValueError(
                f"{type(self).__name__}: expected {name} to be a positive integer, or one for each "
                f"of {AXES[self._rank]}, got {value!r}"
            )
        return tuple(map(int, sizes))

    def _paddings(self, padding: Any) -> list[Any]:
        """Checks `padding`, and returns a name or `(before, after)` for each axis."""
        names = ["same", "valid", "causal"] if self._rank == 1 else ["same", "valid"]
        if isinstance(padding, str) and padding in names:
            return [padding] * self._rank
        one = not isinstance(padding, tuple) or (self._rank == 1 and len(padding) == 2)
        each = (padding,) * self._rank if one else padding
        pairs = [pair if isinstance(pair, tuple) else (pair, pair) for pair in each]
        counts = all(len(pair) == 2 and all(is_count(n, 0) for n in pair) for pair in pairs)
        if len(pairs) != self._rank or not counts:
            raise ValueError(
                f"{type(self).__name__}: expected padding to be one of {names}, a count, or a "
                f"count or (before, after) for each of {AXES[self._rank]}, got {padding!r}"
            )
        return [(int(before), int(after)) for before, after in pairs]

    def _check_input(self, x: Any, mask: Any, width: int | None = None) -> Array:
        x = check_input(self, x, mask, width, AXES[self._rank])
        least = [max(1, math.ceil(w.core / w.spread)) for w in self._windows()]
        sizes = x.shape[-1 - self._rank : -1]
        for name, size, needed in zip(AXES[self._rank], sizes, least, strict=True):
            if size < needed:
                raise ValueError(
                    f"{self!r}: expected input whose {name} is at least {needed}, got shape "
                    f"{x.shape}. Features go in the last axis."
                )
        return x

    def output_mask(self, mask: Array | None) -> Array | None:
        """Returns a mask of the outputs that the input would give without its masked end.

        The shapes are booleans `(..., time) -> (..., new time)`, and likewise for height and width.
        """
        if mask is None:
            return None
        mask = jnp.asarray(check_mask(self, mask, jnp.shape(mask)))
        for axis, window in enumerate(self._windows(), mask.ndim - self._rank):
            mask = _slide(jnp.repeat(mask, window.spread, axis), axis, window)
        return mask


def _slide(mask: Array, axis: int, window: Window) -> Array:
    """Returns the output's mask along one axis. `window.core` inputs give the first output."""

    def along(value: Any, elsewhere: Any) -> list[Any]:
        return [value if d == axis else elsewhere for d in range(mask.ndim)]

    strides, core = along(window.stride, 1), window.core
    if core >= 1:  # an output is kept if `core` consecutive inputs are all kept
        return lax.reduce_window(mask, True, lax.bitwise_and, along(core, 1), strides, "VALID")
    # Padding this wide adds outputs, and each is kept if any input near it is.
    padding = along((1 - core, 1 - core), (0, 0))
    return lax.reduce_window(mask, False, lax.bitwise_or, along(2 - core, 1), strides, padding)


def strided(taps: int, stride: int, padding: Any, dilation: int = 1) -> Window:
    """Returns the window of an ordinary convolution or a pooling along one axis."""
    # XLA divides "same" padding between the ends by the input's length, so lengthening a sequence
    # would move its windows. We always use XLA's division for a length that the stride divides.
    window = Window(taps, stride, (0, 0), dilation)
    before, total = max(window.span - stride, 0) // 2, window.span - 1
    named = {"valid": (0, 0), "same": (before, total - before), "causal": (total, 0)}
    return window._replace(padding=named.get(padding, padding))


def transposed(taps: int, stride: int, padding: Any, dilation: int = 1) -> Window:
    """Returns the window of a transposed convolution along one axis.

    The named paddings are those of `lax.conv_transpose`, and counts crop the output.
    """
    window = Window(taps, 1, (0, 0), dilation, stride)
    span = window.span
    if not isinstance(padding, str):
        return window._replace(padding=(span - 1 - padding[0], span - 1 - padding[1]))
    total = span + stride - 2 + (max(span - stride, 0) if padding == "valid" else 0)
    before = min(span - 1, math.ceil(total / 2)) if padding == "same" else span - 1
    return window._replace(padding=(before, total - before))
