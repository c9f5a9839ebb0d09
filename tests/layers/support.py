"""What the tests of several layers share."""

import functools

import jax
import numpy as np
from numpy.testing import assert_allclose

KEY = jax.random.key(0)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def random_params(layer):
    """Unlike `init`'s, these cost no compilation and have no zeros or ones to hide a fault."""
    random = np.random.default_rng(1)
    shapes = jax.eval_shape(layer.init, KEY)
    spreads = {"int8": 3}
    return jax.tree.map(
        lambda a: random.normal(0, spreads.get(a.dtype.name, 0.5), a.shape).astype(a.dtype), shapes
    )


def assert_trees_close(actual, expected, tolerance=2e-5):
    close = functools.partial(assert_allclose, atol=tolerance, rtol=tolerance, equal_nan=False)
    assert jax.tree.map(np.shape, actual) == jax.tree.map(np.shape, expected)
    jax.tree.map(close, actual, expected)


def assert_same_function(ours, theirs, *args):
    """Compares values, and the gradients for every argument."""

    def with_gradients(function, *args):
        y, pull_back = jax.vjp(function, *args)
        return y, pull_back(jax.tree.map(lambda a: normal(*a.shape, seed=2), y))

    both = jax.jit(lambda *args: [with_gradients(f, *args) for f in (ours, theirs)])
    assert_trees_close(*both(*args))
