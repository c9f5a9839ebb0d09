"""Layers made of other layers."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jax import Array

from jaxnets.layers.base import Layer, Lookups, Params, State
from jaxnets.layers.registry import register


@register
@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Sequential(Layer):
    """Applies layers one after another, handing each its own key, state and mask.

    Parameters and state are keyed by position, padded with zeros so that they sort in order.
    """

    layers: tuple[Layer, ...]

    def __init__(self, *layers: Layer) -> None:
        for layer in layers:
            if not isinstance(layer, Layer):
                raise TypeError(f"Sequential: expected layers as separate arguments, got {layer!r}")
        object.__setattr__(self, "layers", layers)

    def __repr__(self) -> str:
        return f"Sequential({', '.join(map(repr, self.layers))})"

    @property
    def _children(self) -> dict[str, Layer]:
        digits = len(str(len(self.layers) - 1))
        return {f"{i:0{digits}}": layer for i, layer in enumerate(self.layers)}

    def _keyed(self, key: Array) -> Iterator[tuple[str, Layer, Array]]:
        for i, (name, layer) in enumerate(self._children.items()):
            yield name, layer, jax.random.fold_in(key, i)

    def _check(self, params: Params) -> None:
        if not isinstance(params, Mapping) or params.keys() != self._children.keys():
            got = list(params) if isinstance(params, Mapping) else type(params).__name__
            raise ValueError(
                f"{self!r}: expected params with keys {list(self._children)}, got {got}. "
                "Pass model.init(key), or the params that training or loading returned."
            )

    def init(self, key: Array) -> Params:
        return {name: layer.init(own) for name, layer, own in self._keyed(key)}

    def init_state(self) -> State:
        states = {name: layer.init_state() for name, layer in self._children.items()}
        return {name: state for name, state in states.items() if state}

    def apply(
        self, params: Params, x: Any, *, mask: Array | None = None, state: State | None = None
    ) -> Any:
        self._check(params)
        for name, layer in self._children.items():
            x = layer.apply(params[name], x, mask=mask, state=(state or {}).get(name))
            mask = layer.output_mask(mask)
        return x

    def apply_train(
        self,
        params: Params,
        x: Any,
        *,
        key: Array,
        mask: Array | None = None,
        state: State | None = None,
    ) -> tuple[Any, State]:
        self._check(params)
        states = dict(state or {})
        for name, layer, own in self._keyed(key):
            x, updated = layer.apply_train(
                params[name], x, key=own, mask=mask, state=states.get(name)
            )
            mask = layer.output_mask(mask)
            if updated:
                states[name] = updated
        return x, states

    def output_mask(self, mask: Array | None) -> Array | None:
        for layer in self.layers:
            mask = layer.output_mask(mask)
        return mask

    def _lookups(self, x: Any, mask: Any) -> Lookups:
        for name, first in self._children.items():  # only the first one's input is known ahead
            return {(name, *path): read for path, read in first._lookups(x, mask).items()}
        return {}
