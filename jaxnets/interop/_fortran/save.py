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
from jaxnets_kernels import slope_of

# Only a fork of FKB has `gelu`. FKB itself would read that name as a sigmoid.
_NAMES = {activation.name: name for name, activation in FKB.items() if name != "gelu"}
_LINEAR = "linear\t0"
_LEARNING_RATE = "0.001"  # FKB's default; inference ignores it


@dataclasses.dataclass
class _Entry:
    """One layer in the file. `arrays` is a weight and a bias, a batch norm's four, or empty."""

    part: Part
    name: str
    value: float = 0
    arrays: tuple[np.ndarray, ...] = ()
    activation: str | None = None


def _dense(part: Part, weight: np.ndarray, bias: np.ndarray | None = None) -> _Entry:
    bias = np.zeros(weight.shape[1]) if bias is None else bias
    return _Entry(part, "dense", len(bias), (weight, bias), _LINEAR)


def _scaling(part: Part) -> _Entry:
    """Writes a `BatchNorm`, `Standardize` or `Bias` as an FKB batch norm.

    Folding an offset into the next layer's bias instead would lose digits to cancellation.
    """
    layer, shape = part.layer, (part.layer.features,)
    zeros, unit = np.zeros(shape), np.full(shape, 1 - FKB_EPS)
    if isinstance(layer, BatchNorm):
        gamma, beta = part.arrays("params", scale=shape, bias=shape)
        mean, variance = part.arrays("state", mean=shape, variance=shape)
        # FKB's eps is fixed. Correct for it in gamma: a small variance would be swamped by it.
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
    """Attaches an activation to the last dense entry, the only place where FKB applies one.

    Batch norms in between are folded into that entry. If there is no such entry, or it already has
    an activation, an identity dense layer is added.
    """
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
    header = [f"input\t{width}"]
    for entry in entries:
        header += filter(None, [f"{entry.name}\t{entry.value}", entry.activation])
        for array in entry.arrays:
            entry.part.check_finite(array, dtype)
    yield from (str(len(header)), *header, _LEARNING_RATE)
    dense = [entry.arrays for entry in entries if entry.name == "dense"]
    norms = [array for entry in entries if entry.name != "dense" for array in entry.arrays]
    form = "{:.16e}" if dtype == np.float64 else "{:.8e}"  # enough digits to round-trip
    for array in [bias for _, bias in dense] + [weight.T for weight, _ in dense] + norms:
        yield "\t".join(map(form.format, array.ravel().tolist()))


def save_fortran(path: PathLike, model: Layer, params: Params, state: State | None = None) -> None:
    """Writes the model in the text format of FKB, the Fortran-Keras Bridge.

    `model` maps `(..., inputs)` to `(..., outputs)`. It may be any nesting of `Sequential` and
    `MLP` over `Dense`, `Activation`, `BatchNorm`, `Dropout` and `Standardize`. A layer that FKB
    lacks is rewritten as layers that compute the same at inference, or raises an error if that is
    impossible.

    Numbers are written with float64 precision if any array is float64, and otherwise with float32
    precision. An existing file is replaced atomically.
    """
    check_model(model)
    if (suffix := Path(path).suffix.lower()) in (*SUFFIXES, ".nc"):
        remedy = "name it .txt" if suffix == ".nc" else "for source code, use export_fortran"
        warnings.warn(
            f"{path} will hold FKB's text format, despite its name; {remedy}", stacklevel=2
        )
    root = Part(model, params, state, "FKB")
    parts = list(root.flatten())
    for part in parts:
        if type(part.layer) not in (Dense, Activation, Dropout, BatchNorm, Standardize, Bias):
            part.refuse("it has only Dense, Activation, BatchNorm, Dropout and Standardize")
    width = root.input_width()
    if width is None:
        root.refuse("no layer has weights")
    dtype = np.float64 if has_float64(params, state) else np.float32
    with np.errstate(all="ignore"):  # `check_finite` reports the layer at fault
        text = "".join(f"{line}\n" for line in _lines(width, _entries(parts, width), dtype))
    write_atomically(Path(path), text.encode())
