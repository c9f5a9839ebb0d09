"""A model's weights, packed once for the CPU's kernels instead of in every call."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._composite import Composite
from jaxnets.layers._convolution import _Conv
from jaxnets.layers._dense import Dense
from jaxnets.layers._int8 import Int8Dense
from jaxnets_kernels import _convolution, _native
from jaxnets_kernels._packing import pack, using_packed

_FEWEST_WEIGHTS = 1 << 14  # XLA multiplies by fewer sooner than a kernel can be called


def runs_native_kernels(devices: Sequence[Any]) -> bool:
    return devices[0].platform == "cpu" and _native.is_in_use()


def _weighted(layer: Layer, params: Any, path: str = "") -> Iterator[tuple[str, Layer, list[Any]]]:
    """The dense layers and convolutions, and their arrays. The model reports wrong params."""
    if isinstance(layer, Composite) and isinstance(params, dict):
        for name, child in layer._children.items():
            yield from _weighted(child, params.get(name), f"{path}/{name}")
    elif isinstance(layer, Dense | Int8Dense | _Conv):
        try:
            yield path, layer, layer._unpack(params)
        except (TypeError, ValueError):
            return


def _pack(layer: Layer, weight: Any, *rows: Any) -> np.ndarray | None:
    """None for a layer that would gain nothing."""
    if any(isinstance(a, jax.core.Tracer) for a in (weight, *rows)):
        return None
    if any(row.dtype != np.float32 for row in rows):
        return None
    if isinstance(layer, _Conv):
        return _convolution.pack(weight, layer.groups) if weight.dtype == np.float32 else None
    is_large = weight.size >= _FEWEST_WEIGHTS and min(weight.shape) >= 16
    return pack(weight, *rows) if is_large and weight.dtype in (np.float32, np.int8) else None


def pack_weights(model: Layer, params: Params, devices: Sequence[Any]) -> dict[str, np.ndarray]:
    """What `apply_packed` takes; empty where these devices have no use for it."""
    found = _weighted(model, params) if runs_native_kernels(devices) else ()
    packed = {path: _pack(layer, *arrays) for path, layer, arrays in found}
    return {path: array for path, array in packed.items() if array is not None}


def apply_packed(
    model: Layer, fixed: tuple[Params, State | None, dict[str, Any]], x: Any, **keywords: Any
) -> Any:
    """`model.apply`, with its params, its state and their packed weights."""
    params, state, packed = fixed
    found = _weighted(model, params) if packed else ()
    with using_packed((arrays, packed[path]) for path, _, arrays in found if path in packed):
        return model.apply(params, x, state=state, **keywords)
