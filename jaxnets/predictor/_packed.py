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
from jaxnets_kernels import native
from jaxnets_kernels._arguments import is_traced
from jaxnets_kernels.ops import convolution
from jaxnets_kernels.ops.packing import pack, using_packed

_FEWEST_WEIGHTS = 1 << 14  # below this, XLA's product takes less time than calling a kernel


def runs_native_kernels(devices: Sequence[Any]) -> bool:
    return devices[0].platform == "cpu" and native.is_in_use()


def _packable_layers(
    layer: Layer, params: Any, path: str = ""
) -> Iterator[tuple[str, Layer, list[Any]]]:
    """Yields the path, the layer and the arrays of each layer that multiplies by a weight.

    A layer with malformed parameters is skipped, so that the model's `apply` reports the error.
    """
    if isinstance(layer, Composite) and isinstance(params, dict):
        for name, child in layer._children.items():
            yield from _packable_layers(child, params.get(name), f"{path}/{name}")
    with contextlib.suppress(KeyError, TypeError, ValueError):
        if isinstance(layer, Dense | Int8Dense | _Conv):
            yield path, layer, layer._unpack(params)
        elif isinstance(layer, LanguageModel) and layer.head is None:
            yield path, layer, layer._tied(params)


def _pack(layer: Layer, weight: Any, *vectors: Any) -> Any:
    """Packs a weight with its bias or scale, or returns None if the layer would gain nothing."""
    if any(vector.dtype != np.float32 for vector in vectors):
        return None
    if isinstance(layer, _Conv):
        is_known = weight.dtype == np.float32 and not is_traced(weight)
        return convolution.pack(weight, layer.groups) if is_known else None
    is_large = weight.size >= _FEWEST_WEIGHTS and min(weight.shape) >= 16
    if not is_large or weight.dtype not in (np.float32, np.int8):
        return None
    if isinstance(layer, LanguageModel):
        return pack(weight, None, *vectors, transposed=True)
    return pack(weight, *vectors)


def pack_weights(
    model: Layer, params: Params, devices: Sequence[Any], traced: bool = False
) -> dict[str, Any]:
    """Returns the packed weights by path, for `apply_packed`; none if the devices cannot use them.

    Traced weights would be packed again each time their program runs, so they are packed only with
    `traced=True`, which pays off for a long loop.
    """
    has_use = runs_native_kernels(devices) and (traced or not is_traced(params))
    found = _packable_layers(model, params) if has_use else ()
    packed = {path: _pack(layer, *arrays) for path, layer, arrays in found}
    return {path: array for path, array in packed.items() if array is not None}


def with_packed(model: Layer, params: Params, packed: dict[str, Any]) -> Any:
    """Returns a context in which layers that are given these very arrays use their packed form."""
    found = _packable_layers(model, params) if packed else ()
    return using_packed((arrays, packed[path]) for path, _, arrays in found if path in packed)


def apply_packed(
    model: Layer, fixed: tuple[Params, State | None, dict[str, Any]], x: Any, **keywords: Any
) -> Any:
    """Calls `model.apply`, where `fixed` holds the parameters, the state and the packed weights."""
    params, state, packed = fixed
    with with_packed(model, params, packed):
        return model.apply(params, x, state=state, **keywords)
