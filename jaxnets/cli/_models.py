"""Loads a model file of any format, and infers the width of its input from its first layer."""

from pathlib import Path

from jaxnets import checkpoint
from jaxnets._errors import InputError
from jaxnets.layers._activation import Activation
from jaxnets.layers._base import Layer
from jaxnets.layers._containers import Residual, Sequential
from jaxnets.layers._dense import MLP, Dense
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._int8 import Int8Dense
from jaxnets.layers._normalization import BatchNorm, LayerNorm, RMSNorm
from jaxnets.layers._scaling import Standardize


def existing(name: str) -> Path:
    if not (path := Path(name)).exists():
        raise InputError(f"{path} does not exist; give a run folder or a model file")
    return path


def is_ours(path: Path) -> bool:
    """Whether `jn.save` wrote it, rather than a Fortran library."""
    from jaxnets.interop._fortran.load import is_safetensors

    with path.open("rb") as file:
        return is_safetensors(file.read(9)) or path.suffix == ".safetensors"


def load_model(path: Path, dtype: str | None = None) -> checkpoint.Checkpoint:
    from jaxnets.interop._fortran.load import load_fortran

    ours = is_ours(path)
    if ours and dtype:
        raise InputError(f"--dtype is for Fortran models; {path} has its own")
    return checkpoint.load(path) if ours else load_fortran(path, dtype=dtype or "float32")


def first_sized_layer(layer: Layer) -> Layer | None:
    """The first layer that constrains the input, looking past activations and dropout."""
    if not (isinstance(layer, Sequential | Residual | MLP) and layer._shares_input_type):
        return layer
    children = layer._children.values()
    shaped = (child for child in children if not isinstance(child, Activation | Dropout))
    return next(map(first_sized_layer, shaped), None)


def input_width(model: Layer) -> int | None:
    """The number of features that the model takes, or None if its first layer does not say."""
    layer = first_sized_layer(model)
    if isinstance(layer, Standardize | BatchNorm | LayerNorm | RMSNorm):
        return layer.features
    return layer.inputs if isinstance(layer, Dense | Int8Dense) else None
