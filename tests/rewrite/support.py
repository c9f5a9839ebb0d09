"""What a program becomes, and whether it still computes what it did."""

import collections
from unittest import mock

import jax
import numpy as np

import jaxnets as jn
from jaxnets.layers import _pass
from jaxnets_kernels.rewrite.passes import inline_calls, rewrite
from jaxnets_kernels.rewrite.views import is_view


def operations(function, *arguments):
    """Counts the nodes of the rewritten program by kind, without its inputs and views."""
    with _pass.one_program():
        graph = rewrite(jax.make_jaxpr(function)(*arguments))
    inline_calls(graph)
    nodes = (a for a in graph.nodes() if a.kind not in ("input", "constant", "result"))
    return collections.Counter(node.kind for node in nodes if not is_view(node))


def in_float64(function, *arguments):
    """Runs `function` as it was written: in float64, and with no block traced only once."""
    wide = jax.tree.map(lambda a: np.asarray(a, float) if a.dtype.kind == "f" else a, arguments)
    with jax.enable_x64(True), mock.patch.object(_pass, "is_staging", return_value=False):
        return jax.device_get(jax.jit(lambda *a: function(*a))(*wide))


def with_gradients(function):
    """Returns a function that also gives the gradients of an uneven sum of its result."""

    def both(*arguments):
        y, pull_back = jax.vjp(function, *arguments)
        return y, pull_back(np.cos(np.arange(y.size)).reshape(y.shape).astype(y.dtype))

    return both


def assert_same(actual, expected, tolerance=2e-5):
    """Compares pytrees. A gradient that should be 0 is judged by the size of the others."""
    pairs = list(zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True))
    sizes = [np.abs(b)[np.isfinite(b)].max(initial=1e-20) for _, b in pairs]
    for (a, b), size in zip(pairs, sizes, strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * max(size, max(sizes) / 10))


def assert_unchanged(function, *arguments):
    """Checks the accelerated function's values and gradients against the plain one in float64."""
    fast = jax.jit(with_gradients(jn.accelerate(function)))(*arguments)
    expected = in_float64(with_gradients(function), *arguments)
    assert_same(fast, expected)
    assert_same(jax.jit(jn.accelerate(function))(*arguments), expected[0])
