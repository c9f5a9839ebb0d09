"""Rounds to float32 or float64, and reports values that overflow."""

from collections.abc import Callable

import numpy as np

from jaxnets._errors import InputError


def to_dtype(values: np.ndarray, dtype: np.dtype, place: Callable[[int], str]) -> np.ndarray:
    """Casts `values`, or raises if one overflows. `place(flat_index)` locates it in the error."""
    with np.errstate(over="ignore"):
        rounded = values.astype(dtype)
    for index in np.flatnonzero(np.isinf(rounded) & np.isfinite(values))[:1]:
        raise InputError(
            f"{place(int(index))}: {values.flat[index]:g} is too large for {dtype}; "
            "use the dtype float64"
        )
    return rounded
