"""A model's dense weights, packed once for the CPU's kernels instead of in every call."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._composite import Composite
from jaxnets.layers._dense import Dense
from jaxnets.layers._int8 import Int8Dense
from jaxnets_kernels import _native
from jaxnets_kernels._packing import pack, using_packed

_FEWEST_WEIGHTS = 1 << 14  # XLA multiplies by fewer sooner than a kernel can be called


def runs_native_kernels(devices: Sequence[Any]) -> bool:
    return devices[0].platform == "cpu" and _native.is_in_use()


def _dense_arrays(layer: Layer, params: Any, path: str = "") -> Iterator[tuple[str, list[Any]]]:
    """Each dense layer's path and arrays. Wrong params are left for the model to report."""
    if isinstance(layer, Composite) and isinstance(params, dict):
        for name, child in layer._children.items():
            yield from _dense_arrays(child, params.get(name), f"{path}/{name}")
    elif isinstance(layer, Dense | Int8Dense):
        try:
            yield path, layer._unpack(params)
        except (TypeError, ValueError):
            return


def pack_weights(model: Layer, params: Params, devices: Sequence[Any]) -> dict[str, np.ndarray]:
    """What `apply_packed` takes; empty where these devices have no use for it."""

    def gains(weight: Any, *rows: Any) -> bool:
        if any(isinstance(a, jax.core.Tracer) for a in (weight, *rows)):
            return False
        is_large = weight.size >= _FEWEST_WEIGHTS and min(weight.shape) >= 16
        is_float32 = weight.dtype in (np.float32, np.int8) and all(
            a.dtype == np.float32 for a in rows
        )
        return is_large and is_float32

    found = _dense_arrays(model, params) if runs_native_kernels(devices) else ()
    return {path: pack(*arrays) for path, arrays in found if gains(*arrays)}


def apply_packed(
    model: Layer, fixed: tuple[Params, State | None, dict[str, Any]], x: Any, **keywords: Any
) -> Any:
    """`model.apply`, with its params, its state and their packed weights."""
    params, state, packed = fixed
    found = _dense_arrays(model, params) if packed else ()
    with using_packed((arrays, packed[path]) for path, arrays in found if path in packed):
        return model.apply(params, x, state=state, **keywords)
