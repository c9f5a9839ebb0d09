"""Small convex problems, which are solved outright instead of by the training loop."""

from collections.abc import Callable
from typing import Any

import numpy as np


def minimize(
    value_and_grad: Callable[..., Any], start: np.ndarray, *fixed: Any, **options: Any
) -> tuple[np.ndarray, list[float]]:
    """Minimises a function of `(x, *fixed)` over `x` with L-BFGS.

    Returns the best `x`, and the function's value after each step. `options` may have `bounds`, a
    pair for each element of `x`, and the options of SciPy's L-BFGS-B.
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
