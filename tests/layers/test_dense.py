import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxnets as jn
from jaxnets.layers._dense import Bias
from tests.layers.cases import VECTORS
from tests.layers.support import KEY, assert_same_function, random_params


def test_bias_adds():
    params = {"bias": np.float32([1, 2, 3, 4])}
    assert_array_equal(Bias(4).apply(params, VECTORS), VECTORS + params["bias"])


@pytest.mark.parametrize(
    ("layer", "fan_in"), [(jn.Dense(50, 80), 50), (jn.Conv2D(20, 80, (3, 2), groups=2), 60)]
)
def test_new_weights_keep_the_scale_of_the_input(layer, fan_in):
    params = jax.device_get(jax.jit(layer.init)(KEY))
    assert params["weight"].var() == pytest.approx(1 / fan_in, rel=0.05)
    assert not params["bias"].any()


def test_residual_adds_its_input():
    layer = jn.Residual(jn.Dense(4, 4, bias=False), jn.Activation("tanh"))
    assert_same_function(
        layer.apply,
        lambda params, x: x + jax.numpy.tanh(x @ params["0"]["weight"]),
        random_params(layer),
        VECTORS,
    )


def test_residual_refuses_a_shape_that_would_broadcast():
    layer = jn.Residual(jn.Dense(4, 1))
    with pytest.raises(ValueError, match=r"Residual.*keep the shape \(2, 3, 4\), got \(2, 3, 1\)"):
        jax.eval_shape(layer.apply, random_params(layer), VECTORS)
