"""Layers that arrange other layers."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxnets.layers._base import Layer, Lookups
from jaxnets.layers._checks import check_input
from jaxnets.layers._composite import Composite, Pass, numbered
from jaxnets.layers._registry import register


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class _Chain(Composite):
    layers: tuple[Layer, ...]

    def __init__(self, *layers: Layer) -> None:
        for layer in layers:
            if not isinstance(layer, Layer):
                kind = type(self).__name__
                raise TypeError(f"{kind}: expected layers as separate arguments, got {layer!r}")
        object.__setattr__(self, "layers", layers)

    @property
    def _children(self) -> dict[str, Layer]:
        return numbered(self.layers)


@register
class Sequential(_Chain):
    """Applies layers one after another, handing each its own key, state and mask.

    It takes the shape that the first layer takes, and gives the one that the last gives.
    Parameters and state are keyed by position, padded with zeros so that they sort in order.
    """

    _steps = Composite._steps_in_turn

    def _lookups(self, x: Any, mask: Any) -> Lookups:
        for name, first in self._children.items():  # only the first one's input is known ahead
            return {(name, *path): read for path, read in first._lookups(x, mask).items()}
        return {}


@register
class Residual(_Chain):
    """`x + Sequential(*layers)(x)`: `(...) -> (...)`. The layers must keep the shape of `x`."""

    def _forward(self, child: Pass, x: Any, mask: Array | None) -> Array:
        x = check_input(self, x, mask)
        y = super()._forward(child, x, mask)
        if jnp.shape(y) != x.shape:
            raise ValueError(
                f"{self!r}: expected its layers to keep the shape {x.shape}, got {jnp.shape(y)}"
            )
        return x.astype(y.dtype) + y
