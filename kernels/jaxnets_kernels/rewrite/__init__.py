"""Rewrites a traced program to use our ops, and fuses them. See docs/architecture.md."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxnets_kernels.rewrite import (  # noqa: F401 - each enters its patterns in the table
    activations,
    attention,
    attention_cache,
    convolution,
    convolution_chain,
    dense,
    joins,
    norms,
    padding,
    softmax,
)
from jaxnets_kernels.rewrite.passes import is_for_our_kernels, is_rewritten, rewrite
from jaxnets_kernels.rewrite.tracing import HiddenResult, hide, show

T = TypeVar("T")


def run_rewritten(function: Callable[[], T]) -> T:
    """Records `function()` in the program that is being traced, as the patterns rewrite it."""
    if not is_for_our_kernels():
        return function()
    try:
        closed, types = jax.make_jaxpr(
            lambda: hide(function(), is_result=True), return_shape=True
        )()
    except HiddenResult:
        return function()
    graph = rewrite(closed)
    results = graph.evaluate() if is_rewritten(graph) else core.jaxpr_as_fun(closed)()
    arrays = (a if isinstance(a, jax.core.Tracer) else jnp.asarray(a) for a in results)
    return show(jax.tree.unflatten(jax.tree.structure(types), arrays))
