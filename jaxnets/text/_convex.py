"""Small convex problems, which are solved outright instead of by the training loop."""

from collections.abc import Callable
from typing import Any

import numpy as np


def minimize(
    value_and_grad: Callable[..., Any], start: np.ndarray, *fixed: Any, **options: Any
) -> tuple[np.ndarray, list[float]]:
    """L-BFGS on a function of `(x, *fixed)`: the best `x`, and the value after each step.

    The options are `bounds` for each number of `x`, and those of SciPy's L-BFGS-B.
    """
    from scipy import optimize

    def flat(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = value_and_grad(x.astype(np.float32).reshape(start.shape), *fixed)
        return float(value), np.asarray(gradient, np.float64).ravel()

    values: list[float] = []
    found = optimize.minimize(
        flat,
        start.ravel(),
        jac=True,
        method="L-BFGS-B",
        bounds=options.pop("bounds", None),
        callback=lambda intermediate_result: values.append(intermediate_result.fun),
        options=options,
    )
    return found.x.astype(np.float32).reshape(start.shape), values or [found.fun]
