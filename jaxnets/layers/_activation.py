"""Activation functions."""

import dataclasses
import math
from typing import Any

from jax import Array

from jaxnets import kernels
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._checks import check_choice, check_input, check_number, unpack
from jaxnets.layers._registry import built_in
from jaxnets_kernels import NAMES, SLOPED, activate_fastest

_ALONG_LAST_AXIS: dict[str, Any] = {"softmax": kernels.softmax, "log_softmax": kernels.log_softmax}


@built_in
@dataclasses.dataclass(frozen=True)
class Activation(Layer):
    """Applies an activation function, which has no parameters: `(...) -> (...)`.

    - `name` is `linear`, `relu`, `leaky_relu`, `gelu` (exact), `gelu_tanh`, `silu`, `elu`, `selu`,
      `softplus`, `mish`, `sigmoid`, `hard_sigmoid`, `tanh`, `softsign`, `gaussian` (`exp(-x**2)`)
      or `step` (`x > 0`); or `softmax` or `log_softmax`, which work along the last axis.
    - `slope` is the slope of `leaky_relu` below 0 (0.01 by default), or that of `hard_sigmoid`,
      which is `clip(slope * x + 0.5, 0, 1)` (1/6 by default, as in JAX and PyTorch).

    >>> import jax.numpy as jnp
    >>> Activation("leaky_relu", slope=0.5).apply({}, jnp.array([-2.0, 3.0]))
    Array([-1.,  3.], dtype=float32)
    """

    name: str
    slope: float | None = None

    def __post_init__(self) -> None:
        check_choice(self, "name", [*NAMES, *_ALONG_LAST_AXIS])
        if self.slope is not None:
            if self.name not in SLOPED:
                raise ValueError(f"Activation: {self.name} has no slope; {list(SLOPED)} have one")
            check_number(self, "slope", -math.inf, math.inf)

    def init(self, key: Array) -> Params:
        return {}

    def apply(
        self, params: Params, x: Any, *, mask: Array | None = None, state: State | None = None
    ) -> Array:
        unpack(self, params)
        x = check_input(self, x, mask)
        if self.name in _ALONG_LAST_AXIS:
            return _ALONG_LAST_AXIS[self.name](x)
        return activate_fastest(x, self.name, self.slope)


def as_layer(activation: str | Layer) -> Layer:
    """Returns the layer for an `activation` setting, which is a function's name or a layer."""
    return activation if isinstance(activation, Layer) else Activation(activation)
