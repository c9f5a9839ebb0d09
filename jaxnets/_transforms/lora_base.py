"""What an adapted model, and a file of adapters, remember of the base model's arrays.

The model has a checksum of each, which shows what training has changed. The file has a few of each
array's values, which recognise the base in another precision too.
"""

import collections
from collections.abc import Collection
from typing import Any

import numpy as np

from jaxnets._io.checksums import checksum
from jaxnets._trees import by_path, is_float, whole
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._int8 import scale_paths
from jaxnets.layers._lora import LoRA, factor_paths
from jaxnets.layers._paths import layers_of
from jaxnets.layers._scan import Scan
from jaxnets_kernels import is_traced

_SAMPLED = 8  # values of each array
_ROUNDING = 0.01  # relative; it allows for bfloat16


def base_arrays(params: Params, state: State | None) -> dict[str, Any]:
    """Every array but the adapters', under paths that begin with `params/` or `state/`."""
    arrays = by_path({"params": params, "state": state})
    factors = factor_paths(arrays)
    return {path: array for path, array in arrays.items() if path not in factors}


def _checksum(leaf: Any) -> str:
    array = whole(leaf)
    return checksum(array.reshape(-1).view(np.uint8))


def base_checksums(model: Layer) -> list[str]:
    """The entries that `with_base_checksums` left: each a checksum, a space and a path."""
    adapters = (layer for layer in layers_of(model).values() if isinstance(layer, LoRA))
    return [entry for layer in adapters for entry in layer._base_arrays]


def with_base_checksums(model: Layer, arrays: dict[str, Any]) -> Layer:
    """Returns an adapted model that also knows these of `base_arrays` as its base's."""
    if is_traced(arrays):
        return model
    entries = tuple(f"{_checksum(array)} {path}" for path, array in arrays.items())

    def visit(layer: Any, names: list[str]) -> Layer:
        if isinstance(layer, Scan):
            return layer._with(block=visit(layer.block, names))
        if not names:
            return layer._with(_base_arrays=tuple(dict.fromkeys(layer._base_arrays + entries)))
        return layer._with_child(names[0], visit(layer._children[names[0]], names[1:]))

    first = next(path for path, layer in layers_of(model).items() if isinstance(layer, LoRA))
    return visit(model, [name for name in first.split("/") if name])


def changed_arrays(model: Layer, arrays: dict[str, Any]) -> set[str]:
    """The paths of those of `base_arrays` that the model does not remember as its base's."""
    known = collections.defaultdict[str, list[str]](list)
    for entry in base_checksums(model):
        own, _, path = entry.partition(" ")
        known[own].append(path[path.index("/") :])

    def is_known(path: str, array: Any) -> bool:
        # The adapted model may since have been put into another, or taken out of one.
        path = path[path.index("/") :]
        return any(path.endswith(old) or old.endswith(path) for old in known[_checksum(array)])

    return {path for path, array in arrays.items() if not is_known(path, array)}


def sample_values(arrays: dict[str, Any], left_out: Collection[str] = ()) -> dict[str, list[float]]:
    """Evenly spaced values of each float array or int8 weight, and last, the step of any int8."""
    found, skipped = {}, scale_paths(arrays).union(left_out)
    for path, array in arrays.items():
        is_int8 = path.endswith("/int8_weight")
        if path in skipped or not np.size(array) or not (is_int8 or is_float(array)):
            continue
        places = np.linspace(0, np.size(array) - 1, _SAMPLED).astype(int)
        values, step = whole(array).flat[places].real.astype(float), 0.0
        if is_int8:
            layer = path.removesuffix("int8_weight")
            scales = whole(arrays[f"{layer}scale"]).astype(float)[..., None, :]
            scales = np.broadcast_to(scales, array.shape).flat[places]
            path, values, step = f"{layer}weight", values * scales, abs(scales).max()
        found[path] = [float(f"{value:.4g}") for value in (*values, step)]
    return found


def first_mismatch(saved: dict[str, list[float]], given: dict[str, list[float]]) -> str | None:
    """The path of an array whose `sample_values` differ by more than rounding, if there is one."""
    for path in filter(given.__contains__, saved):
        (*old, old_step), (*new, new_step) = saved[path], given[path]
        if not np.allclose(old, new, _ROUNDING, old_step + new_step + 1e-6, equal_nan=True):
            return path
    return None
