"""`Reshape`, upsampling, padding modes, `GroupNorm` and initialisers, against NumPy and JAX."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxnets as jn
from tests.layers.cases import IMAGES, SEQUENCES
from tests.layers.support import KEY, random_params


def test_reshape():
    assert_array_equal(jn.Reshape((-1, 8), axes=3).apply({}, IMAGES), IMAGES.reshape(2, 3, 15, 8))
    with pytest.raises(ValueError, match=r"fill the shape, got \(2, 3, 6, 4\)"):
        jn.Reshape((3, -1)).apply({}, SEQUENCES)


@pytest.mark.parametrize("method", ["nearest", "linear"])
def test_upsampling_is_jaxs_resize(method):
    expected = jax.image.resize(IMAGES, (2, 3, 12, 15, 4), method)
    assert_allclose(jn.Upsample2D((2, 3), method).apply({}, IMAGES), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("ours", "numpys"), [("circular", "wrap"), ("reflect", "reflect"), ("replicate", "edge")]
)
def test_padding_modes_are_numpys(ours, numpys):
    padding = (2, 1), (7, 0)  # the second is wider than the image
    layer = jn.Conv2D(4, 2, 3, stride=2, padding=padding, padding_mode=ours)
    params, padded = (
        random_params(layer),
        np.pad(IMAGES, [(0, 0), (0, 0), *padding, (0, 0)], numpys),
    )
    expected = jn.Conv2D(4, 2, 3, stride=2, padding="valid").apply(params, padded)
    assert_allclose(layer.apply(params, IMAGES), expected, atol=1e-5)


def test_group_norm_is_the_formula_even_far_from_zero():
    layer, x = jn.GroupNorm(4, 2, axes=3), IMAGES + np.float32(1000)
    params = jax.device_get(random_params(layer))
    groups = np.float64(x).reshape(2, 3, 30, 2, 2)
    centred = groups - groups.mean((2, 4), keepdims=True)
    normal = centred / np.sqrt(groups.var((2, 4), keepdims=True) + 1e-5)
    expected = normal.reshape(x.shape) * params["scale"] + params["bias"]
    assert_allclose(layer.apply(params, x), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("initializer", "variance"),
    [
        ("lecun_uniform", 1 / 180),
        ("he_normal", 2 / 180),
        ("glorot_uniform", 2 / (180 + 450)),
        ("zeros", 0),
        (0.02, 0.0004),
        (jax.nn.initializers.normal(3.0), 9),
    ],
)
def test_initialisers_count_a_convolutions_taps(initializer, variance):
    weight = jn.Conv2D(20, 50, 3, initializer=initializer).init(KEY)["weight"]
    assert_allclose(np.var(weight), variance, rtol=0.05)


def test_an_unknown_initialiser_lists_the_known():
    with pytest.raises(ValueError, match=r"one of .*he_normal.*got 'kaiming'"):
        jn.MLP([2, 2], initializer="kaiming")
