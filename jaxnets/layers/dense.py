"""Affine layers."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxnets.layers.base import Layer, Params, State
from jaxnets.layers.checks import check_sizes, check_width, unpack
from jaxnets.layers.registry import register


@register
@dataclasses.dataclass(frozen=True)
class Bias(Layer):
    """Adds a learned vector: `(..., features) -> (..., features)`."""

    features: int

    def __post_init__(self) -> None:
        check_sizes(self, "features")

    def init(self, key: Array) -> Params:
        return {"bias": jnp.zeros(self.features, jnp.float32)}

    def apply(
        self, params: Params, x: Any, *, mask: Array | None = None, state: State | None = None
    ) -> Array:
        (bias,) = unpack(self, params, bias=(self.features,))
        x = check_width(self, x, self.features)
        return x + jnp.expand_dims(bias, range(x.ndim - 1))
