"""Rewrites a traced program to use our ops, and fuses them. See docs/architecture.md."""

from collections.abc import Callable
from typing import Any, TypeVar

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
from jaxnets_kernels.tracing import through_jaxpr

T = TypeVar("T")


def run_rewritten(function: Callable[[], T]) -> T:
    """Records `function()` in the program that is being traced, as the patterns rewrite it."""

    def evaluate(closed: Any) -> Any:
        graph = rewrite(closed)
        return graph.evaluate() if is_rewritten(graph) else core.jaxpr_as_fun(closed)()

    return through_jaxpr(function, evaluate, function) if is_for_our_kernels() else function()
