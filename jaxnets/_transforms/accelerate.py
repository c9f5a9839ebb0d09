"""Gives anyone's JAX code the fused kernels. See docs/accelerate.md."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from jaxnets.layers._pass import call_rewritten
from jaxnets_kernels import is_staging

P = ParamSpec("P")
T = TypeVar("T")


def accelerate(function: Callable[P, T]) -> Callable[P, T]:
    """Returns the same function, which under `jit` on a CPU runs on the fused kernels of jaxnets.

    `function` is any function that JAX can trace, such as the `apply` of a Flax model, or an
    Equinox or NNX module. Its arguments and results may have any shapes and structure. Jit the
    result as usual, with any of `grad` and `vmap`. Outside `jit`, on other devices, and in dtypes
    other than float32 and bfloat16, it runs as it is.

    >>> import jax, jax.numpy as jnp
    >>> layer = accelerate(lambda weight, x: jax.nn.relu(x @ weight - 1))
    >>> jax.jit(layer)(jnp.eye(2), jnp.array([[3.0, 0.5]]))
    Array([[2., 0.]], dtype=float32)
    """
    if not callable(function):
        raise TypeError(f"function: expected a function, got {type(function).__name__}")

    @functools.wraps(function, updated=())
    def accelerated(*arguments: P.args, **keywords: P.kwargs) -> T:
        if not is_staging():
            return function(*arguments, **keywords)
        if "flax.nnx" in sys.modules:
            return _with_copies_of_modules(function, arguments, keywords)
        return call_rewritten(lambda: function(*arguments, **keywords))

    return accelerated


def _with_copies_of_modules(function: Callable[..., T], arguments: Any, keywords: Any) -> T:
    """NNX lets a module change only in the trace that made it, so the call gets copies.

    What it changes in them, such as a batch norm's statistics, is then written to the originals.
    """
    from flax import nnx

    owner = getattr(function, "__self__", None)
    if isinstance(owner, nnx.Pytree):  # a module's method
        function, arguments = function.__func__, (owner, *arguments)  # type: ignore[attr-defined]
    given = dict(enumerate([function, *arguments])) | keywords
    modules = {place: value for place, value in given.items() if isinstance(value, nnx.Pytree)}
    structure, state = nnx.split(modules)
    before = {path: variable.get_raw_value() for path, variable in nnx.to_flat_state(state)}

    def call() -> tuple[T, Any]:
        copies = nnx.merge(structure, state, copy=True)
        own = given | copies
        first, *others = (own.pop(place) for place in range(1 + len(arguments)))
        y, after = first(*others, **own), nnx.to_flat_state(nnx.state(copies))
        return y, {path: a for path, a in after if a.get_raw_value() is not before.get(path)}

    y, changed = call_rewritten(call)
    nnx.update(modules, nnx.from_flat_state(changed))
    return y
