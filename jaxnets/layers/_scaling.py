"""Layers that scale each feature, by fixed numbers or by learned ones."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxnets.layers._arrays import as_row, to_common_dtype
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._checks import check_choice, check_input, check_number, check_sizes, unpack
from jaxnets.layers._registry import built_in
from jaxnets_kernels import widen


@built_in
@dataclasses.dataclass(frozen=True)
class Standardize(Layer):
    """Computes `(x - offset) / scale` with fixed vectors: `(..., features) -> (..., features)`.

    With `inverse` it computes `x * scale + offset`. `"offset"` and `"scale"` are in the state, so
    training leaves them alone. They start as zeros and ones.

    >>> state = {"offset": jnp.array([1.0, 10.0]), "scale": jnp.array([2.0, 5.0])}
    >>> Standardize(2).apply({}, jnp.array([5.0, 5.0]), state=state)
    Array([ 2., -1.], dtype=float32)
    """

    features: int
    inverse: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        check_sizes(self, "features")
        check_choice(self, "inverse", (False, True))

    def init(self, key: Array) -> Params:
        return {}

    def init_state(self) -> State:
        ones = jnp.ones(self.features, jnp.float32)
        return {"offset": jnp.zeros_like(ones), "scale": ones}

    def apply(
        self, params: Params, x: Any, *, mask: Array | None = None, state: State | None = None
    ) -> Array:
        x = check_input(self, x, mask, self.features)
        wide, offset, scale = to_common_dtype(widen(x), *self._unpack(params, state))
        offset, scale = as_row(offset, x), as_row(scale, x)
        return (wide * scale + offset if self.inverse else (wide - offset) / scale).astype(x.dtype)

    def _unpack(self, params: Params, state: State | None) -> list[Array]:
        unpack(self, params)
        return unpack(self, state, "state", offset=(self.features,), scale=(self.features,))


@built_in
@dataclasses.dataclass(frozen=True)
class LayerScale(Layer):
    """Multiplies each feature by a learned number: `(..., features) -> (..., features)`.

    The numbers start as `init_scale`. Small ones at the end of each residual branch let a deep
    network begin close to the identity.
    """

    features: int
    init_scale: float = 1e-5

    def __post_init__(self) -> None:
        check_sizes(self, "features")
        check_number(self, "init_scale", -math.inf, math.inf)

    def init(self, key: Array) -> Params:
        return {"scale": jnp.full(self.features, self.init_scale, jnp.float32)}

    def apply(
        self, params: Params, x: Any, *, mask: Array | None = None, state: State | None = None
    ) -> Array:
        x = check_input(self, x, mask, self.features)
        x, scale = to_common_dtype(x, *unpack(self, params, scale=(self.features,)))
        return x * as_row(scale, x)
