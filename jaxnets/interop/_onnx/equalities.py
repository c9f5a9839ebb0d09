"""Finds the sizes that a user's layer singles out, as with `length == 16`.

JAX raises for an order between symbolic sizes that it cannot decide, but it answers False to such
an equality, and has no hook for it. So the operators are wrapped while the model is traced.
"""

import contextlib
import numbers
import sys
import threading
from collections.abc import Iterator
from typing import Any

import jax

from jaxnets.interop._onnx.sizes import Equality

# These compare sizes all the time, and compute the same whatever the answer.
_TRUSTED = "jax", "jaxnets", "jaxnets_kernels"
_WRAPPING = threading.RLock()


@contextlib.contextmanager
def noting_equalities(scope: jax.export.SymbolicScope) -> Iterator[list[Equality]]:
    """Yields a list that gains each test of this scope's sizes, by `==`, `!=` or truth."""
    kind, asked = type(jax.export.symbolic_shape("n")[0]), []

    def noting(operator: Any) -> Any:
        def wrapper(size: Any, other: Any = 0) -> Any:
            package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
            comparable = isinstance(other, numbers.Integral | kind)
            if package not in _TRUSTED and size.scope is scope and comparable:
                asked.append((str(size), str(other)))
            return operator(size, other)

        return wrapper

    with _WRAPPING:
        # A size has no truth value of its own, so `if length % 16:` always holds.
        operators = {"__eq__": kind.__eq__, "__ne__": kind.__ne__, "__bool__": lambda *_: True}
        originals = {name: vars(kind).get(name) for name in operators}
        for name, operator in operators.items():
            setattr(kind, name, noting(operator))
        try:
            yield asked
        finally:
            for name, original in originals.items():
                setattr(kind, name, original) if original else delattr(kind, name)
