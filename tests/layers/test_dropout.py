import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxnets as jn
from tests.layers.support import KEY

ONES = np.ones((256, 256), np.float32)
NOISE = 5 / 256  # five standard deviations of a correlation over that many independent draws


@functools.partial(jax.jit, static_argnums=0)
def dropped(rate, key):
    return jn.Dropout(rate).apply_train({}, ONES, key=key)[0]


def correlation(a, b):
    return abs(np.corrcoef(np.ravel(a), np.ravel(b))[0, 1])


def test_keeps_about_80_percent_at_a_rate_of_a_fifth_and_scales_them():
    y = np.asarray(dropped(0.2, KEY))
    assert np.unique(y).tolist() == [0, 1.25]
    assert np.mean(y > 0) == pytest.approx(0.8, abs=0.006)
    for axis in (0, 1):  # no row or column is favoured
        assert np.mean(y > 0, axis).std() == pytest.approx(0.4 / 16, rel=0.2)


def test_neighbours_are_independent():
    y = dropped(0.2, KEY)
    for shift in (1, 2, 3, 16, 255, 256, 257, 4096):
        assert correlation(y, np.roll(np.asarray(y), shift)) < NOISE


def test_keys_are_independent_and_vmap_draws_the_same():
    keys = jax.vmap(jax.random.key)(np.arange(4))
    mapped = np.asarray(jax.vmap(functools.partial(dropped, 0.2))(keys))
    assert_array_equal(mapped[0], dropped(0.2, KEY))
    assert all(correlation(mapped[i], mapped[j]) < NOISE for i in range(4) for j in range(i))


@pytest.mark.parametrize("rate", [0, 1])
def test_the_extreme_rates(rate):
    def total(x):
        return jn.Dropout(rate).apply_train({}, x, key=KEY)[0].sum()

    value, gradient = jax.jit(jax.value_and_grad(total))(np.float32([2, 3]))
    assert (value, gradient.tolist()) == (5 * (1 - rate), [1 - rate] * 2)


def test_inference_changes_nothing():
    assert_array_equal(jn.Dropout(0.9).apply({}, ONES), ONES)


def test_mistakes():
    with pytest.raises(ValueError, match=r"Dropout's rate.*0 to 1, got 20"):
        jn.Dropout(20)
    with pytest.raises(TypeError, match=r"Dropout\(0.5\): expected key="):
        jn.Dropout(0.5).apply_train({}, ONES, key=None)
