"""The geometry of convolution and pooling windows, and its encoding for the C++ kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array


class Window(NamedTuple):
    """A sliding window along one axis. Nothing here depends on the axis's length.

    Attributes:
        taps: How many elements it reads.
        stride: The distance between windows.
        padding: Before and after the input. A negative count crops.
        dilation: The distance between taps.
        spread: A transposed convolution first sets the input's elements this far apart. It then
            has a stride of 1.
    """

    taps: int
    stride: int
    padding: tuple[int, int]
    dilation: int = 1
    spread: int = 1

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def core(self) -> int:
        """The least value of `input length * spread` that gives an output."""
        return self.span - sum(self.padding) + self.spread - 1


Windows = tuple[Window, ...]


def last_axes(x: Any, windows: Windows) -> tuple[int, ...]:
    """Returns the axes of one example: those that the windows move along, and the channels."""
    return tuple(range(x.ndim - len(windows) - 1, x.ndim))


def output_shape(x: Any, windows: Windows, channels: int) -> tuple[int, ...]:
    sizes = zip(x.shape[-len(windows) - 1 : -1], windows, strict=True)
    lengths = ((size * w.spread - w.core) // w.stride + 1 for size, w in sizes)
    return *x.shape[: -len(windows) - 1], *lengths, channels


def image_shape(shape: Sequence[int], windows: Windows) -> tuple[int, ...]:
    """Returns `(batch, height, width, channels)`. A sequence becomes an image one pixel wide."""
    batch, example = np.prod(shape[: -len(windows) - 1], dtype=int), shape[-len(windows) - 1 :]
    return int(batch), *example[:-1], *(1,) * (2 - len(windows)), example[-1]


def as_images(x: Array, windows: Windows) -> Array:
    return x.reshape(image_shape(x.shape, windows)).astype(np.float32)


def as_operand(windows: Windows, pooling: Windows = ()) -> Any:
    """Encodes the windows for `csrc/windows.h`, which infers trailing padding from the shapes.

    `pooling` is what a convolution applies to its own result.
    """
    single = (Window(1, 1, (0, 0)),) * 2
    pairs = zip((*windows, *single)[:2], (*pooling, *single), strict=False)
    rows = [(w.taps, w.stride, w.dilation, w.spread, w.padding[0], p.taps) for w, p in pairs]
    return np.array(rows, "int32")
