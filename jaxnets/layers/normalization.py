"""Layers that rescale their input by its own statistics."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxnets import kernels
from jaxnets.layers.base import Layer, Params, State
from jaxnets.layers.checks import check_input, check_number, check_sizes, unpack
from jaxnets.layers.registry import register


@register
@dataclasses.dataclass(frozen=True)
class LayerNorm(Layer):
    """Gives each vector mean 0 and variance 1, then a learned scale and bias.

    `(..., features) -> (..., features)`. `eps` is added to the variance.
    """

    features: int
    eps: float = dataclasses.field(default=1e-5, kw_only=True)

    def __post_init__(self) -> None:
        check_sizes(self, "features")
        check_number(self, "eps", 0, math.inf)

    def init(self, key: Array) -> Params:
        ones = jnp.ones(self.features, jnp.float32)
        return {"scale": ones, "bias": jnp.zeros_like(ones)}

    def apply(
        self, params: Params, x: Any, *, mask: Array | None = None, state: State | None = None
    ) -> Array:
        x = check_input(self, x, mask, self.features)
        scale, bias = unpack(self, params, scale=(self.features,), bias=(self.features,))
        return kernels.layer_norm(x, scale, bias, eps=self.eps)
