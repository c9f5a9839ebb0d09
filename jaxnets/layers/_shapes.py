"""Layers that change only the shape of their input."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._checks import check_choice, check_input, check_sizes, is_count, unpack
from jaxnets.layers._registry import built_in
from jaxnets.layers._windows import Sizes, Windowed, transposed
from jaxnets_kernels import Windows, widen


@built_in
@dataclasses.dataclass(frozen=True)
class Flatten(Layer):
    """Joins the last `axes` axes: `Flatten(3)` is `(..., a, b, c) -> (..., a * b * c)`.

    Masked vectors become zeros, and a joined vector is kept if any part of it was.
    """

    axes: int

    def __post_init__(self) -> None:
        check_sizes(self, "axes")

    def init(self, key: Array) -> Params:
        return {}

    def apply(
        self, params: Params, x: Any, *, mask: Array | None = None, state: State | None = None
    ) -> Array:
        unpack(self, params)
        x = check_input(self, x, mask)
        if x.ndim < self.axes:
            raise ValueError(f"{self!r}: expected at least {self.axes} axes, got shape {x.shape}")
        return lax.collapse(x, x.ndim - self.axes)

    def output_mask(self, mask: Array | None) -> Array | None:
        return None if mask is None else jnp.asarray(mask).any(tuple(range(1 - self.axes, 0)))


@built_in
@dataclasses.dataclass(frozen=True)
class Reshape(Layer):
    """Gives the last `axes` axes a new shape: `Reshape((a, b))` is `(..., a * b) -> (..., a, b)`.

    One size in `shape` may be -1, and is then inferred. Masked vectors become zeros. An example's
    output vectors are all kept if any of its input vectors was.

    >>> Reshape((7, 7, -1)).apply({}, jnp.ones((32, 98))).shape
    (32, 7, 7, 2)
    """

    shape: tuple[int, ...]
    axes: int = dataclasses.field(default=1, kw_only=True)

    def __post_init__(self) -> None:
        check_sizes(self, "axes")
        sizes = tuple(self.shape) if isinstance(self.shape, tuple | list) else (self.shape,)
        known = [size for size in sizes if size != -1]
        if not sizes or len(known) < len(sizes) - 1 or not all(is_count(n, 1) for n in known):
            raise ValueError(
                f"Reshape: expected positive sizes and at most one -1, got {self.shape!r}"
            )
        object.__setattr__(self, "shape", tuple(map(int, sizes)))

    def init(self, key: Array) -> Params:
        return {}

    def apply(
        self, params: Params, x: Any, *, mask: Array | None = None, state: State | None = None
    ) -> Array:
        unpack(self, params)
        x = check_input(self, x, mask)
        size, known = math.prod(x.shape[-self.axes :]), abs(math.prod(self.shape))
        shape = [size // known if n == -1 else n for n in self.shape]
        if x.ndim < self.axes or math.prod(shape) != size:
            raise ValueError(
                f"{self!r}: expected the last {self.axes} axes to fill the shape, got {x.shape}"
            )
        return x.reshape(*x.shape[: -self.axes], *shape)

    def output_mask(self, mask: Array | None) -> Array | None:
        if mask is None:
            return None
        if -1 in self.shape[:-1]:
            raise ValueError(f"{self!r}: with a mask, expected -1 only as the last size")
        kept = jnp.asarray(mask).any(tuple(range(1 - self.axes, 0)))
        shape = *kept.shape, *self.shape[:-1]
        return lax.broadcast_in_dim(kept, shape, range(kept.ndim))


@dataclasses.dataclass(frozen=True)
class _Upsample(Windowed):
    factor: Sizes = 2
    method: str = "nearest"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self, "method", ("nearest", "linear"))

    def _windows(self) -> Windows:
        return tuple(transposed(1, factor, "same") for factor in self._sizes("factor"))

    def init(self, key: Array) -> Params:
        return {}

    def apply(
        self, params: Params, x: Any, *, mask: Array | None = None, state: State | None = None
    ) -> Array:
        unpack(self, params)
        x = self._check_input(x, mask)
        y, kept = widen(x), None if mask is None else jnp.asarray(mask)[..., None]
        for axis, factor in enumerate(self._sizes("factor"), x.ndim - 1 - self._rank):
            copies = (
                _interpolated(y, kept, axis, factor) if self.method == "linear" else [y] * factor
            )
            y = _interleaved(copies, axis)
            kept = None if kept is None else _interleaved([kept] * factor, axis)
        return y.astype(x.dtype)


def _interleaved(arrays: list[Array], axis: int) -> Array:
    return lax.collapse(jnp.stack(arrays, axis + 1), axis, axis + 2)


def _interpolated(x: Array, kept: Array | None, axis: int, factor: int) -> list[Array]:
    """Returns the values at `factor` evenly spaced points across each element.

    Beyond an end of the axis, or next to a masked element, the element's own value is held.
    """

    def shifted(array: Array, step: int) -> Array:
        return jnp.take(array, jnp.arange(array.shape[axis]) + step, axis, mode="clip")

    def neighbour(step: int) -> Array:
        if kept is None:
            return shifted(x, step)
        return jnp.where(shifted(kept, step), shifted(x, step), x)

    before, after = neighbour(-1), neighbour(1)
    offsets = ((i + 0.5) / factor - 0.5 for i in range(factor))
    return [x + abs(t) * ((after if t > 0 else before) - x) for t in offsets]


@built_in
@dataclasses.dataclass(frozen=True)
class Upsample1D(_Upsample):
    """Lengthens a sequence: `(..., time, features) -> (..., time * factor, features)`.

    `factor` is a positive integer. `method="nearest"` repeats each step, and `"linear"`
    interpolates between the steps' centres, as PyTorch does with `align_corners=False`.

    >>> Upsample1D(2, "linear").apply({}, jnp.array([[0.0], [4.0]])).ravel()
    Array([0., 1., 3., 4.], dtype=float32)
    """

    _rank = 1


@built_in
@dataclasses.dataclass(frozen=True)
class Upsample2D(_Upsample):
    """Enlarges an image, `(..., height, width, features)`, by a factor along each axis.

    The settings are those of `Upsample1D`. Give `factor` once, or for each axis.
    """

    _rank = 2
