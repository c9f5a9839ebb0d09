"""Detects the format of a Fortran library's model file, and calls the reader for it."""

from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from jaxnets._errors import InputError
from jaxnets._io import PathLike
from jaxnets._io.decoding import open_text
from jaxnets._io.source import open_source
from jaxnets.checkpoint import Checkpoint
from jaxnets.interop._fortran.netcdf import read_netcdf
from jaxnets.interop._fortran.text import read_text


def load_fortran(path: PathLike, *, dtype: DTypeLike = "float32") -> Checkpoint:
    """Reads a network saved by FKB, neural-fortran 0.1 or 0.2, or RRTMGP-NN (text or netCDF-4).

    Returns a `Checkpoint` whose model is a flat `Sequential` from `(..., inputs)` to
    `(..., outputs)`, with each weight `(in, out)`. The format is detected from the file's content
    and is reported as `metadata["format"]`.

    `dtype` is `"float32"`, or `"float64"` to keep all of the file's digits. Float64 arrays are
    NumPy arrays unless JAX's 64-bit mode is on.
    """
    if str(getattr(dtype, "__name__", dtype)) not in ("float32", "float64"):
        raise ValueError(f"dtype: expected 'float32' or 'float64', got {dtype!r}")
    path, dtype = Path(path), np.dtype(dtype)
    with open_source(path) as source:
        start = source.head[:9]
        if start.startswith(b"\x89HDF"):
            return read_netcdf(path, dtype)
        if start.startswith(b"CDF"):
            raise InputError(f"{path} is classic netCDF; convert it with nccopy -k nc4")
        if is_safetensors(start):
            raise InputError(f"{path} is a safetensors file; read it with jn.load")
        with open_text(source, None, "a model file") as (lines, _):
            return read_text(path, lines, dtype)


def is_safetensors(start: bytes) -> bool:
    """Tests a file's first nine bytes for an 8-byte header length and the start of JSON."""
    return start[5:9] == b"\0\0\0{"
