"""Choosing between float32 and float64, and rounding to the choice."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxnets._errors import InputError


def has_float64(*trees: Any) -> bool:
    return any(getattr(leaf, "dtype", None) == "float64" for leaf in jax.tree.leaves(trees))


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
