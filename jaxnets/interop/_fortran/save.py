"""Writes FKB's text format."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from jaxnets._errors import InputError
from jaxnets._io import PathLike
from jaxnets._io.writing import write_atomically
from jaxnets._trees import has_float64
from jaxnets.interop._fortran.network import FKB, FKB_EPS
from jaxnets.layers._activation import Activation
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._checks import check_model, unpack
from jaxnets.layers._containers import Sequential
from jaxnets.layers._dense import MLP, Bias, Dense
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._normalization import BatchNorm
from jaxnets.layers._scaling import Standardize
from jaxnets_kernels._activations import slope_of

_NAMES = {activation.name: name for name, activation in FKB.items()}
_LINEAR = "linear\t0"
_LEARNING_RATE = "0.001"  # FKB's default; inference ignores it


@dataclasses.dataclass(frozen=True)
class _Source:
    """A layer of the model, and the keys that lead to it."""

    layer: Any
    params: Params
    state: State | None
    keys: tuple[str, ...] = ()

    def leaves(self) -> Iterator["_Source"]:
        if type(self.layer) not in (Sequential, MLP):  # a subclass may compute something else
            yield self
            return
        parts = self.layer._begin(self.params, self.state, None)
        for key, layer in parts.children.items():
            child = _Source(layer, parts.params[key], parts.state.get(key), (*self.keys, key))
            yield from child.leaves()

    def arrays(self, kind: str, **shapes: tuple[int, ...]) -> list[np.ndarray]:
        arrays = unpack(self.layer, getattr(self, kind), kind, **shapes)
        return [np.asarray(array, np.float64) for array in arrays]

    def refuse(self, reason: str) -> NoReturn:
        where = f"layer {'/'.join(self.keys)}, " if self.keys else ""
        raise InputError(f"cannot save {where}{self.layer!r}, for FKB: {reason}")


@dataclasses.dataclass
class _Entry:
    """A layer of the file. Its arrays are a weight and a bias, or a batch norm's four, or none."""

    source: _Source
    name: str
    value: float = 0
    arrays: tuple[np.ndarray, ...] = ()
    activation: str | None = None


def _dense(source: _Source, weight: np.ndarray, bias: np.ndarray | None = None) -> _Entry:
    bias = np.zeros(weight.shape[1]) if bias is None else bias
    return _Entry(source, "dense", len(bias), (weight, bias), _LINEAR)


def _scaling(source: _Source) -> _Entry:
    """As a batch norm. Folding an offset into the next layer's bias would cancel digits away."""
    layer, shape = source.layer, (source.layer.features,)
    zeros, unit = np.zeros(shape), np.full(shape, 1 - FKB_EPS)
    if isinstance(layer, BatchNorm):
        gamma, beta = source.arrays("params", scale=shape, bias=shape)
        mean, variance = source.arrays("state", mean=shape, variance=shape)
        # Moving the difference in eps to the variance would swamp a small one.
        if layer.eps != FKB_EPS:
            gamma = gamma * np.sqrt((variance + FKB_EPS) / (variance + layer.eps))
        arrays = beta, gamma, mean, variance
    elif isinstance(layer, Standardize):
        offset, scale = source.arrays("state", offset=shape, scale=shape)
        arrays = (offset, scale, zeros, unit) if layer.inverse else (zeros, 1 / scale, offset, unit)
    else:
        arrays = source.arrays("params", bias=shape)[0], np.ones(shape), zeros, unit
    return _Entry(source, "batchnormalization", 0, arrays)


def _activate(entries: list[_Entry], source: _Source, width: int) -> None:
    """FKB applies an activation only straight after a dense layer's product."""
    name, slope = source.layer.name, slope_of(source.layer.name, source.layer.slope)
    if name not in _NAMES or slope > 1:
        source.refuse(f"its activations are {', '.join(_NAMES)} with a slope of at most 1")
    if name == "linear":
        return
    last = max((i for i, entry in enumerate(entries) if entry.name == "dense"), default=None)
    if last is None or entries[last].activation != _LINEAR:
        last = len(entries)
        entries.append(_dense(source, np.eye(width)))
    dense, between = entries[last], entries[last + 1 :]
    for beta, gamma, mean, variance in (entry.arrays for entry in between if entry.arrays):
        (weight, bias), factor = dense.arrays, gamma / np.sqrt(variance + FKB_EPS)
        dense.arrays = weight * factor, (bias - mean) * factor + beta
    entries[last + 1 :] = [entry for entry in between if entry.name == "dropout"]
    dense.activation = f"{_NAMES[name]}\t{slope or 0}"


def _takes(layer: Layer) -> int | None:
    return getattr(layer, "inputs", getattr(layer, "features", None))


def _entries(sources: list[_Source], width: int) -> list[_Entry]:
    entries: list[_Entry] = []
    for source in sources:
        layer = source.layer
        if _takes(layer) not in (None, width):
            source.refuse(f"it follows a layer with {width} outputs")
        if isinstance(layer, Dense):
            width = layer.outputs
            bias = {"bias": (width,)} if layer.bias else {}
            arrays = source.arrays("params", weight=(layer.inputs, width), **bias)
            entries.append(_dense(source, *arrays))
        elif isinstance(layer, Activation):
            _activate(entries, source, width)
        elif isinstance(layer, Dropout):
            entries.append(_Entry(source, "dropout", float(layer.rate)))
        else:
            entries.append(_scaling(source))
    return entries


def _lines(width: int, entries: list[_Entry], dtype: Any) -> Iterator[str]:
    heads = [f"input\t{width}"]
    for entry in entries:
        heads += filter(None, [f"{entry.name}\t{entry.value}", entry.activation])
        if not all(np.isfinite(array.astype(dtype)).all() for array in entry.arrays):
            entry.source.refuse(f"it comes to numbers that are not finite in {np.dtype(dtype)}")
    yield from (str(len(heads)), *heads, _LEARNING_RATE)
    dense = [entry.arrays for entry in entries if entry.name == "dense"]
    norms = [array for entry in entries if entry.name != "dense" for array in entry.arrays]
    form = "{:.16e}" if dtype == np.float64 else "{:.8e}"  # the digits that identify a number
    for array in [bias for _, bias in dense] + [weight.T for weight, _ in dense] + norms:
        yield "\t".join(map(form.format, array.ravel().tolist()))


def save_fortran(path: PathLike, model: Layer, params: Params, state: State | None = None) -> None:
    """Writes FKB's text format. A file already there is replaced whole or not at all.

    What FKB lacks is rewritten as layers that compute the same at inference, or else refused.

    Args:
        path: The file to write.
        model: `Sequential` or `MLP`, nested at will, of `Dense`, `Activation`, `BatchNorm`,
            `Dropout` and `Standardize`, from `(..., inputs)` to `(..., outputs)`.
        params: Its parameters. If any array is float64, the file has float64's digits.
        state: Its state, if it has any.
    """
    check_model(model)
    whole = _Source(model, params, state)
    sources = list(whole.leaves())
    for source in sources:
        if type(source.layer) not in (Dense, Activation, Dropout, BatchNorm, Standardize, Bias):
            source.refuse("it has only Dense, Activation, BatchNorm, Dropout and Standardize")
    width = next(filter(None, (_takes(source.layer) for source in sources)), None)
    if width is None:
        whole.refuse("no layer has weights")
    dtype = np.float64 if has_float64(params, state) else np.float32
    with np.errstate(all="ignore"):  # what is not finite is refused by name
        text = "".join(f"{line}\n" for line in _lines(width, _entries(sources, width), dtype))
    write_atomically(Path(path), text.encode())
