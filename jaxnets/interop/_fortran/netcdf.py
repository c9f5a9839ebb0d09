"""Reads RRTMGP-NN's netCDF-4 files. They are HDF5 files, so h5py can open them."""

from pathlib import Path
from typing import Any

import numpy as np

from jaxnets._errors import InputError, import_extra
from jaxnets.checkpoint import Checkpoint
from jaxnets.interop._floats import to_dtype
from jaxnets.interop._fortran.network import MAX_SIZE, RRTMGP, ModelBuilder, find_activation
from jaxnets.layers._scaling import Standardize

_FILL = np.float32(9.969209968386869e36)  # netCDF's mark for a value that was never written


def read_netcdf(path: Path, dtype: np.dtype) -> Checkpoint:
    h5py = import_extra("h5py", "fortran", f"{path} is a netCDF file, which")
    try:
        with h5py.File(path, "r", locking=False) as file:  # cluster filesystems may lack locks
            return _read(_Variables(path, file, dtype))
    except InputError:
        raise
    except (OSError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{path} is truncated or damaged ({error}); copy it again") from error


def _text(value: bytes | str) -> str:
    text = value.decode(errors="replace") if isinstance(value, bytes) else value
    return str(text).partition("\0")[0].strip()


class _Variables:
    def __init__(self, path: Path, file: Any, dtype: np.dtype) -> None:
        self.path, self.file, self.dtype = path, file, dtype

    def _get(self, name: str) -> Any:
        variable = self.file.get(name)
        if getattr(variable, "shape", None) is None:
            raise InputError(f"{self.path} has no variable {name}, so it is no RRTMGP-NN model")
        # Unwritten values take no space, so a tiny file can declare a huge variable.
        if variable.size > max(MAX_SIZE, self.path.stat().st_size):
            raise InputError(f"{self.path}, {name}: absurd shape {variable.shape}")
        return variable

    def names(self, name: str) -> list[str]:
        """Reads the character array `{name}_char`, as Fortran does, or else the strings `name`."""
        if name in self.file and f"{name}_char" not in self.file:
            return [_text(value) for value in self._get(name)[()]]
        return [_text(row.tobytes()) for row in self._get(f"{name}_char")[()]]

    def array(self, name: str, *shape: int | None, complete: bool = True) -> np.ndarray:
        """Reads a variable in float64. None in `shape` matches any size.

        If `complete` is set, a value that was never written is an error.
        """
        variable = self._get(name)
        pairs = zip(variable.shape, shape, strict=False)
        fits = variable.ndim == len(shape) and all(size in (None, got) for got, size in pairs)
        if not (fits and variable.size and variable.dtype.kind in "fiu"):
            expected = str(shape).replace("None", "any")
            raise InputError(
                f"{self.path}, {name}: expected numbers of shape {expected}, "
                f"got {variable.dtype} of shape {variable.shape}"
            )
        values = variable[()].astype(np.float64)
        if complete and (values == _FILL).any():
            raise InputError(f"{self.path}, {name}: some values were never written")
        return values

    def rounded(self, name: str, values: np.ndarray) -> np.ndarray:
        return to_dtype(values, self.dtype, lambda _: f"{self.path}, {name}")

    def pair(self, first: str, second: str, width: int, complete: bool = True) -> list[np.ndarray]:
        """Reads two vectors, or returns `[]` if both are absent. One alone is an error."""
        wanted = first in self.file or second in self.file
        return [self.array(name, width, complete=complete) for name in (first, second) if wanted]


def _read(variables: _Variables) -> Checkpoint:
    path, file, rounded = variables.path, variables.file, variables.rounded
    model, metadata = ModelBuilder(path), {}
    width = len(variables.array("nn_weights_1", None, None))

    if "nn_inputs_char" in file or "nn_inputs" in file:
        names = metadata["input_names"] = variables.names("nn_inputs")
        if len(names) != width:
            raise InputError(f"{path}, nn_inputs: expected {width} names, got {len(names)}")
    if pair := variables.pair("nn_input_coeffs_min", "nn_input_coeffs_max", width):
        low, span = (rounded("nn_input_coeffs", v) for v in (pair[0], pair[1] - pair[0]))
        for i in np.flatnonzero(span == 0)[:1]:
            raise InputError(f"{path}, nn_input_coeffs_max: input {i + 1}'s equals its minimum")
        model.add(Standardize(width), state={"offset": low, "scale": span})

    activations = variables.names("nn_activation")
    if f"nn_weights_{len(activations) + 1}" in file:
        raise InputError(f"{path}, nn_activation_char: layer {len(activations) + 1} has none")
    for i, name in enumerate(activations, 1):
        weight = rounded(f"nn_weights_{i}", variables.array(f"nn_weights_{i}", width, None))
        width = weight.shape[1]
        bias = rounded(f"nn_bias_{i}", variables.array(f"nn_bias_{i}", width))
        model.add_dense(weight, bias, find_activation(name, RRTMGP, f"{path}, layer {i}"))

    pair = variables.pair("nn_output_coeffs_mean", "nn_output_coeffs_std", width, complete=False)
    if pair:
        # A `both` model's second half of outputs, the Planck fractions, has no coefficients.
        unscaled = (np.arange(width) >= width / 2) & (pair[0][-1] == _FILL)
        if ((np.array(pair) == _FILL) != unscaled).any():
            raise InputError(f"{path}, nn_output_coeffs: some values were never written")
        pair = [np.where(unscaled, 0, pair[0]), np.where(unscaled, 1, pair[1])]
        mean, deviation = (rounded("nn_output_coeffs", values) for values in pair)
        model.add(Standardize(width, inverse=True), state={"offset": mean, "scale": deviation})

    notes = {name: file.attrs[name] for name in file.attrs if not name.startswith("_")}
    texts = {name: _text(note) for name, note in notes.items() if isinstance(note, bytes | str)}
    return model.finish(format="rrtmgp-nn-netcdf", **metadata, attributes=texts)
