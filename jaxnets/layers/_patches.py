"""The layers that turn an image into a sequence for a transformer."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnets.layers._arrays import as_row, initial_weights, to_common_dtype
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._checks import (
    check_choice,
    check_dtype,
    check_input,
    check_sizes,
    is_count,
    unpack,
)
from jaxnets.layers._registry import built_in
from jaxnets_kernels import project

_INIT_SCALE = 0.02  # the standard deviation of a new token or position, as in ViT


def _random(key: Array, shape: tuple[int, ...]) -> Array:
    return _INIT_SCALE * jax.random.normal(key, shape, jnp.float32)


@built_in
@dataclasses.dataclass(frozen=True)
class Patches(Layer):
    """Projects each patch of an image: `(..., height, width, inputs) -> (..., patches, features)`.

    The patches are in reading order, and pixels beyond the last whole patch are left out. The
    output's mask keeps the patches that have no masked pixel.

    - `size` is a patch's side in pixels, or its `(height, width)`.
    - `grid` adds a learned position to each patch. It is the number of patches along a side, or
      `(rows, columns)`. For an image of another size, the positions are interpolated bicubically.
    - `dtype` is the output's dtype, as for `Embedding`.

    The weight is `(*size, inputs, features)`, as for `Conv2D`.

    >>> layer = Patches(3, 8, 4, grid=2)
    >>> layer.apply(layer.init(jax.random.key(0)), jnp.ones((5, 8, 12, 3))).shape
    (5, 6, 8)
    """

    inputs: int
    features: int
    size: Any
    _: dataclasses.KW_ONLY
    grid: Any = None
    dtype: str | None = None

    def __post_init__(self) -> None:
        check_sizes(self, "inputs", "features")
        for name in ("size",) if self.grid is None else ("size", "grid"):
            given = getattr(self, name)
            pair = tuple(given) if isinstance(given, tuple | list) else (given, given)
            if len(pair) != 2 or not all(is_count(n, 1) for n in pair):
                raise ValueError(
                    f"Patches: expected {name} to be one or two positive integers, got {given!r}"
                )
            object.__setattr__(self, name, tuple(map(int, pair)))
        check_dtype(self)

    @property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {"weight": (*self.size, self.inputs, self.features), "bias": (self.features,)}
        return shapes | ({"positions": (*self.grid, self.features)} if self.grid else {})

    def init(self, key: Array) -> Params:
        first, second = jax.random.split(key)
        weight = initial_weights(first, self._shapes["weight"], "lecun_uniform")
        params = {"weight": weight, "bias": jnp.zeros(self.features, jnp.float32)}
        if self.grid:
            params["positions"] = _random(second, self._shapes["positions"])
        return params

    def apply(
        self, params: Params, x: Any, *, mask: Array | None = None, state: State | None = None
    ) -> Array:
        x = check_input(self, x, mask, self.inputs, ("height", "width"))
        if x.shape[-3] < self.size[0] or x.shape[-2] < self.size[1]:
            raise ValueError(f"{self!r}: expected an image of at least a patch, got {x.shape}")
        weight, bias, *positions = unpack(self, params, "params", **self._shapes)
        x, weight, bias = to_common_dtype(x.astype(self.dtype or x.dtype), weight, bias)
        y = project(self._cut(x), weight.reshape(-1, self.features), bias)
        if positions:
            y += as_row(_resized(positions[0], *y.shape[-3:-1]).astype(y.dtype), y)
        return lax.collapse(y, y.ndim - 3, y.ndim - 1)

    def output_mask(self, mask: Array | None) -> Array | None:
        if mask is None:
            return None
        return lax.collapse(self._cut(jnp.asarray(mask)[..., None]).all(-1), mask.ndim - 2)

    def _cut(self, x: Array) -> Array:
        """Returns `(..., rows, columns, all the values of a patch)`."""
        (*batch, height, width, inputs), (down, across) = x.shape, self.size
        rows, columns = height // down, width // across
        whole = x[..., : rows * down, : columns * across, :]
        patches = whole.reshape(*batch, rows, down, columns, across * inputs).swapaxes(-3, -2)
        return lax.collapse(patches, patches.ndim - 2)

    @property
    def _mixes_steps(self) -> bool:
        return True


def _resized(table: Any, rows: int, columns: int) -> Array:
    if table.shape[:2] == (rows, columns):
        return jnp.asarray(table)
    weights = (_bicubic(*sizes) for sizes in zip(table.shape, (rows, columns), strict=False))
    down, across = (jnp.asarray(a, table.dtype) for a in weights)
    return jnp.einsum("ri,cj,ijf->rcf", down, across, table, precision="highest")


def _bicubic(old: int, new: int) -> Any:
    """Returns the weights, `(new, old)`, with which PyTorch interpolates along an axis.

    `jax.image.resize` has another cubic, and treats the edges differently.
    """
    xp: Any = np if isinstance(new, int) else jnp  # an exported size is symbolic
    count = xp.asarray(new).astype(float)
    centres = (xp.arange(new, dtype=float)[:, None] + 0.5) * old / count - 0.5
    taps = xp.floor(centres) + xp.arange(-1.0, 3)[None]
    d, a = abs(centres - taps), -0.75
    shares = xp.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a)
    is_read = taps.clip(0, old - 1)[..., None] == xp.arange(old, dtype=float)[None, None]
    return xp.where(is_read, shares[..., None], 0).sum(1)


@built_in
@dataclasses.dataclass(frozen=True)
class ClassToken(Layer):
    """Puts a learned vector first: `(..., time, features) -> (..., 1 + time, features)`.

    A transformer gathers the whole sequence there, and `FirstStep` takes it out again. With
    `position`, the vector is the sum of two, `"token"` and `"position"`, as ViT's files have it.
    """

    features: int
    position: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        check_sizes(self, "features")
        check_choice(self, "position", (False, True))

    @property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(("token", "position")[: 1 + self.position], (self.features,))

    def init(self, key: Array) -> Params:
        pairs = zip(self._shapes.items(), jax.random.split(key), strict=False)
        return {name: _random(own, shape) for (name, shape), own in pairs}

    def apply(
        self, params: Params, x: Any, *, mask: Array | None = None, state: State | None = None
    ) -> Array:
        x = check_input(self, x, mask, self.features, ("time",))
        token, *position = unpack(self, params, "params", **self._shapes)
        x, token = to_common_dtype(x, sum(position, token))
        return jnp.concatenate([jnp.broadcast_to(token, (*x.shape[:-2], 1, self.features)), x], -2)

    def output_mask(self, mask: Array | None) -> Array | None:
        if mask is None:
            return None
        return jnp.concatenate([jnp.ones((*mask.shape[:-1], 1), bool), mask], -1)

    @property
    def _mixes_steps(self) -> bool:
        return True
