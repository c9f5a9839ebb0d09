"""Rewrites a traced program to use our ops, and fuses them. See docs/architecture.md."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
from jax.extend import core

from jaxnets_kernels.rewrite import (  # noqa: F401 - each enters its patterns in the table
    activations,
    convolution,
    dense,
    joins,
)
from jaxnets_kernels.rewrite.passes import is_for_our_kernels, is_rewritten, rewrite
from jaxnets_kernels.rewrite.tracing import HiddenResult, hide, is_staging, show

P = ParamSpec("P")
T = TypeVar("T")


def accelerate(function: Callable[P, T]) -> Callable[P, T]:
    """Returns the same function, which under `jit` on a CPU runs on the fused kernels of jaxnets.

    `function` is any pure function of JAX arrays, such as the `apply` of a Flax or Equinox model.
    Its arguments and results may have any shapes and structure. Jit the result as usual, with any
    of `grad` and `vmap`. Outside `jit`, on other devices, and in dtypes other than float32, it runs
    as it is. See docs/accelerate.md.

    >>> import jax.numpy as jnp
    >>> layer = accelerate(lambda weight, x: jax.nn.relu(x @ weight - 1))
    >>> jax.jit(layer)(jnp.eye(2), jnp.array([[3.0, 0.5]]))
    Array([[2., 0.]], dtype=float32)
    """
    if not callable(function):
        raise TypeError(f"function: expected a function, got {type(function).__name__}")

    @functools.wraps(function, updated=())
    def accelerated(*arguments: P.args, **keywords: P.kwargs) -> T:
        def traced() -> T:
            return hide(function(*arguments, **keywords), is_result=True)

        if not (is_staging() and is_for_our_kernels()):
            return function(*arguments, **keywords)
        try:
            closed, types = jax.make_jaxpr(traced, return_shape=True)()
        except HiddenResult:
            return function(*arguments, **keywords)
        graph = rewrite(closed)
        results = graph.evaluate() if is_rewritten(graph) else core.jaxpr_as_fun(closed)()
        return show(jax.tree.unflatten(jax.tree.structure(types), results))

    return accelerated
