import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxnets as jn

STATE = {"offset": np.float32([1, 1000]), "scale": np.float32([2, 0.25])}


@pytest.mark.parametrize(
    ("inverse", "x", "y"), [(False, [5, 1001], [2, 4]), (True, [2, 4], [5, 1001])]
)
def test_known_answers(inverse, x, y):
    assert_array_equal(jn.Standardize(2, inverse=inverse).apply({}, np.float32(x), state=STATE), y)


def test_a_16_bit_input_does_not_round_the_offset():
    state = STATE | {"offset": np.float32([1, 1001])}  # bfloat16 has 1000 and 1004
    y = jn.Standardize(2).apply({}, jnp.array([5, 1000], jnp.bfloat16), state=state)
    assert_array_equal(np.float32(y), [2, -4])
