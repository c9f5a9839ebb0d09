"""Lets the built-in layers take arrays that are split over an explicit mesh."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from jaxnets_kernels import (
    is_split_explicitly,
    like_rows_of,
    partitioned_automatically,
    spec_of,
    specs_like,
)

F = TypeVar("F", bound=Callable[..., Any])


def on_any_mesh(method: F) -> F:
    """Wraps `apply`, `apply_train` or `run`, so that XLA decides how its inner values are split.

    A user's code in a composite keeps the explicit axes, which it may rely on. The layers that it
    calls then each decide for themselves.
    """

    @functools.wraps(method)
    def wrapper(self: Any, *arguments: Any, **keywords: Any) -> Any:
        is_explicit = is_split_explicitly((arguments, keywords)) and len(arguments) == 2
        if not is_explicit or (self._is_composite and not self._is_all_built_in):
            return method(self, *arguments, **keywords)

        def specs_of(results: Any) -> Any:
            of_output = functools.partial(_output_spec, *arguments)
            if method.__name__ == "apply":
                return jax.tree.map(of_output, results)
            old = keywords.get("carry", keywords.get("state"))
            return jax.tree.map(of_output, results[0]), specs_like(old, results[1])

        def call(arguments: Any, keywords: Any) -> Any:
            return method(self, *arguments, **keywords)

        return partitioned_automatically(call, (arguments, keywords), specs_of)

    wrapper.takes_any_mesh = True  # type: ignore[attr-defined]
    return cast(F, wrapper)


def _output_spec(params: Any, x: Any, y: Any) -> jax.P:
    """Splits an output's rows like the input's, and its features like the weight that gives them.

    That is taken to be the last matrix with as many columns, or as many rows if it is a tied table.
    """
    rows = like_rows_of(next(iter(jax.tree.leaves(x)), None), y)
    for matrix in reversed([a for a in jax.tree.leaves(params) if a.ndim > 1 and y.ndim]):
        for axis in -1, -2:
            if matrix.shape[axis] == y.shape[-1]:
                last, taken = spec_of(matrix)[axis], jax.tree.leaves(tuple(rows)[:-1])
                is_free = set(taken).isdisjoint(jax.tree.leaves(last))
                return jax.P(*tuple(rows)[:-1], last if is_free else None)
    return rows
