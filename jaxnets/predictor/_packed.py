"""A model's weights, packed once for the CPU's kernels instead of in every call."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._composite import Composite
from jaxnets.layers._convolution import _Conv
from jaxnets.layers._dense import Dense
from jaxnets.layers._int8 import Int8Dense
from jaxnets.layers._language import LanguageModel
from jaxnets_kernels import _convolution, _native
from jaxnets_kernels._arguments import is_traced
from jaxnets_kernels._packing import pack, using_packed

_FEWEST_WEIGHTS = 1 << 14  # XLA multiplies by fewer sooner than a kernel can be called


def runs_native_kernels(devices: Sequence[Any]) -> bool:
    return devices[0].platform == "cpu" and _native.is_in_use()


def _weighted(layer: Layer, params: Any, path: str = "") -> Iterator[tuple[str, Layer, list[Any]]]:
    """The layers that multiply by a weight, and their arrays. The model reports wrong params."""
    if isinstance(layer, Composite) and isinstance(params, dict):
        for name, child in layer._children.items():
            yield from _weighted(child, params.get(name), f"{path}/{name}")
    with contextlib.suppress(KeyError, TypeError, ValueError):
        if isinstance(layer, Dense | Int8Dense | _Conv):
            yield path, layer, layer._unpack(params)
        elif isinstance(layer, LanguageModel) and layer.head is None:
            yield path, layer, layer._tied(params)


def _pack(layer: Layer, weight: Any, *rows: Any) -> Any:
    """None for a layer that would gain nothing."""
    if any(row.dtype != np.float32 for row in rows):
        return None
    if isinstance(layer, _Conv):
        is_known = weight.dtype == np.float32 and not is_traced(weight)
        return _convolution.pack(weight, layer.groups) if is_known else None
    is_large = weight.size >= _FEWEST_WEIGHTS and min(weight.shape) >= 16
    if not is_large or weight.dtype not in (np.float32, np.int8):
        return None
    if isinstance(layer, LanguageModel):
        return pack(weight, None, *rows, transposed=True)
    return pack(weight, *rows)


def pack_weights(
    model: Layer, params: Params, devices: Sequence[Any], traced: bool = False
) -> dict[str, Any]:
    """What `apply_packed` takes; empty where these devices have no use for it.

    Traced weights are packed whenever their program runs, so only with `traced`, for a long loop.
    """
    has_use = runs_native_kernels(devices) and (traced or not is_traced(params))
    found = _weighted(model, params) if has_use else ()
    packed = {path: _pack(layer, *arrays) for path, layer, arrays in found}
    return {path: array for path, array in packed.items() if array is not None}


def with_packed(model: Layer, params: Params, packed: dict[str, Any]) -> Any:
    """In this context, the model's layers read the packed form of these very arrays."""
    found = _weighted(model, params) if packed else ()
    return using_packed((arrays, packed[path]) for path, _, arrays in found if path in packed)


def apply_packed(
    model: Layer, fixed: tuple[Params, State | None, dict[str, Any]], x: Any, **keywords: Any
) -> Any:
    """`model.apply`, with its params, its state and their packed weights."""
    params, state, packed = fixed
    with with_packed(model, params, packed):
        return model.apply(params, x, state=state, **keywords)
