"""Dropout."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnets.layers._base import Layer, Params, State, warn_if_training
from jaxnets.layers._checks import check_input, check_key, check_number, unpack
from jaxnets.layers._registry import built_in
from jaxnets_kernels import dropped


def drop(x: Array, rate: float, key: Array) -> Array:
    """Zeroes each element with probability `rate`, and scales the rest to keep the mean."""
    if not rate:
        return x
    positions = lax.iota(jnp.uint32, x.size).reshape(x.shape)
    return dropped(x, rate, positions, *jax.random.bits(key, (2,), jnp.uint32))


@built_in
@dataclasses.dataclass(frozen=True)
class Dropout(Layer):
    """Zeroes each element with probability `rate` in training: `(...) -> (...)`.

    The other elements are scaled up to keep the mean. At inference nothing is dropped.
    """

    rate: float

    def __post_init__(self) -> None:
        check_number(self, "rate", 0, 1)

    def init(self, key: Array) -> Params:
        return {}

    def apply(
        self, params: Params, x: Any, *, mask: Array | None = None, state: State | None = None
    ) -> Array:
        unpack(self, params)
        warn_if_training(self)
        return check_input(self, x, mask)

    def apply_train(
        self,
        params: Params,
        x: Any,
        *,
        key: Array,
        mask: Array | None = None,
        state: State | None = None,
    ) -> tuple[Array, State]:
        x = self.apply(params, x, mask=mask)
        return drop(x, float(self.rate), check_key(self, key)), state or {}

    @property
    def _has_training_mode(self) -> bool:
        return self.rate > 0 or type(self).apply_train is not Dropout.apply_train
