"""Rounding to float32 or float64, with an error for what overflows."""

from collections.abc import Callable

import numpy as np

from jaxnets._errors import InputError


def to_dtype(values: np.ndarray, dtype: np.dtype, place: Callable[[int], str]) -> np.ndarray:
    """Rounds `values`, unless one overflows. `place` names the place of a flat index."""
    with np.errstate(over="ignore"):
        rounded = values.astype(dtype)
    for index in np.flatnonzero(np.isinf(rounded) & np.isfinite(values))[:1]:
        raise InputError(
            f"{place(int(index))}: {values.flat[index]:g} is too large for {dtype}; "
            "use the dtype float64"
        )
    return rounded
