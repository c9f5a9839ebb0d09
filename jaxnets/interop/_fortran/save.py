"""Writes FKB's text format."""

import dataclasses
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxnets._io import PathLike
from jaxnets._io.writing import write_atomically
from jaxnets._trees import has_float64
from jaxnets.interop._fortran.export import SUFFIXES
from jaxnets.interop._fortran.network import FKB, FKB_EPS
from jaxnets.interop._fortran.parts import Part
from jaxnets.layers._activation import Activation
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._checks import check_model
from jaxnets.layers._dense import Bias, Dense
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._normalization import BatchNorm
from jaxnets.layers._scaling import Standardize
from jaxnets_kernels._activations import slope_of

# FKB itself would take a fork's `gelu` for a sigmoid.
_NAMES = {activation.name: name for name, activation in FKB.items() if name != "gelu"}
_LINEAR = "linear\t0"
_LEARNING_RATE = "0.001"  # FKB's default; inference ignores it


@dataclasses.dataclass
class _Entry:
    """A layer of the file. Its arrays are a weight and a bias, or a batch norm's four, or none."""

    part: Part
    name: str
    value: float = 0
    arrays: tuple[np.ndarray, ...] = ()
    activation: str | None = None


def _dense(part: Part, weight: np.ndarray, bias: np.ndarray | None = None) -> _Entry:
    bias = np.zeros(weight.shape[1]) if bias is None else bias
    return _Entry(part, "dense", len(bias), (weight, bias), _LINEAR)


def _scaling(part: Part) -> _Entry:
    """As a batch norm. Folding an offset into the next layer's bias would cancel digits away."""
    layer, shape = part.layer, (part.layer.features,)
    zeros, unit = np.zeros(shape), np.full(shape, 1 - FKB_EPS)
    if isinstance(layer, BatchNorm):
        gamma, beta = part.arrays("params", scale=shape, bias=shape)
        mean, variance = part.arrays("state", mean=shape, variance=shape)
        # Moving the difference in eps to the variance would swamp a small one.
        if layer.eps != FKB_EPS:
            gamma = gamma * np.sqrt((variance + FKB_EPS) / (variance + layer.eps))
        arrays = beta, gamma, mean, variance
    elif isinstance(layer, Standardize):
        offset, scale = part.arrays("state", offset=shape, scale=shape)
        arrays = (offset, scale, zeros, unit) if layer.inverse else (zeros, 1 / scale, offset, unit)
    else:
        arrays = part.arrays("params", bias=shape)[0], np.ones(shape), zeros, unit
    return _Entry(part, "batchnormalization", 0, arrays)


def _activate(entries: list[_Entry], part: Part, width: int) -> None:
    """FKB applies an activation only straight after a dense layer's product."""
    name, slope = part.layer.name, slope_of(part.layer.name, part.layer.slope)
    if name not in _NAMES or slope > 1:
        part.refuse(f"its activations are {', '.join(_NAMES)} with a slope of at most 1")
    if name == "linear":
        return
    last = max((i for i, entry in enumerate(entries) if entry.name == "dense"), default=None)
    if last is None or entries[last].activation != _LINEAR:
        last = len(entries)
        entries.append(_dense(part, np.eye(width)))
    dense, between = entries[last], entries[last + 1 :]
    for beta, gamma, mean, variance in (entry.arrays for entry in between if entry.arrays):
        (weight, bias), factor = dense.arrays, gamma / np.sqrt(variance + FKB_EPS)
        dense.arrays = weight * factor, (bias - mean) * factor + beta
    entries[last + 1 :] = [entry for entry in between if entry.name == "dropout"]
    dense.activation = f"{_NAMES[name]}\t{slope or 0}"


def _entries(parts: list[Part], width: int) -> list[_Entry]:
    entries: list[_Entry] = []
    for part in parts:
        layer = part.layer
        part.check_follows(width)
        if isinstance(layer, Dense):
            width = layer.outputs
            bias = {"bias": (width,)} if layer.bias else {}
            arrays = part.arrays("params", weight=(layer.inputs, width), **bias)
            entries.append(_dense(part, *arrays))
        elif isinstance(layer, Activation):
            _activate(entries, part, width)
        elif isinstance(layer, Dropout):
            entries.append(_Entry(part, "dropout", float(layer.rate)))
        else:
            entries.append(_scaling(part))
    return entries


def _lines(width: int, entries: list[_Entry], dtype: Any) -> Iterator[str]:
    heads = [f"input\t{width}"]
    for entry in entries:
        heads += filter(None, [f"{entry.name}\t{entry.value}", entry.activation])
        for array in entry.arrays:
            entry.part.check_finite(array, dtype)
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
    if (suffix := Path(path).suffix.lower()) in (*SUFFIXES, ".nc"):
        remedy = "name it .txt" if suffix == ".nc" else "for source code, use export_fortran"
        warnings.warn(
            f"{path} will hold FKB's text format, despite its name; {remedy}", stacklevel=2
        )
    whole = Part(model, params, state, "FKB")
    parts = list(whole.in_turn())
    for part in parts:
        if type(part.layer) not in (Dense, Activation, Dropout, BatchNorm, Standardize, Bias):
            part.refuse("it has only Dense, Activation, BatchNorm, Dropout and Standardize")
    width = whole.input_width()
    if width is None:
        whole.refuse("no layer has weights")
    dtype = np.float64 if has_float64(params, state) else np.float32
    with np.errstate(all="ignore"):  # what is not finite is refused by name
        text = "".join(f"{line}\n" for line in _lines(width, _entries(parts, width), dtype))
    write_atomically(Path(path), text.encode())
