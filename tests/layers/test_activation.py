"""The activations that Flax lacks; `test_flax_equivalence.py` has the rest."""

import math

import jax
import numpy as np
import pytest

import jaxnets as jn
from tests.layers.support import assert_trees_close

X = np.linspace(-4.1, 4.2, 24)
DEFINITIONS = {
    jn.Activation("linear"): lambda x: x,
    jn.Activation("gaussian"): lambda x: np.exp(-(x**2)),
    jn.Activation("step"): lambda x: 1.0 * (x > 0),
    jn.Activation("mish"): lambda x: x * np.tanh(np.log1p(np.exp(x))),
    jn.Activation("gelu"): lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    jn.Activation("leaky_relu", slope=0.3): lambda x: np.maximum(x, 0.3 * x),
    jn.Activation("hard_sigmoid", slope=0.2): lambda x: np.clip(0.2 * x + 0.5, 0, 1),
}


@pytest.mark.parametrize("layer", DEFINITIONS, ids=repr)
def test_matches_numpy_and_keeps_a_nan(layer):
    f = DEFINITIONS[layer]
    both = jax.jit(jax.vmap(jax.value_and_grad(lambda x: layer.apply({}, x))))
    y, slopes = jax.device_get(both(np.float32([*X, np.nan])))
    assert_trees_close((y[:-1], slopes[:-1]), (f(X), (f(X + 1e-6) - f(X - 1e-6)) / 2e-6), 2e-6)
    assert np.isnan(y[-1])


def test_mistakes():
    with pytest.raises(ValueError, match=r"Activation: expected name .*'relu'.*got 'rleu'"):
        jn.Activation("rleu")
    with pytest.raises(ValueError, match="relu has no slope"):
        jn.Activation("relu", slope=0.1)
