import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnets as jn
from tests.layers.sequences import assert_close, normal, value_and_gradients

LEARNED = jn.LearnedPositions(4, 3)
TABLE = normal(4, 3)
PARAMS = {"table": TABLE}


def waves(times, features, base=10_000):
    def wave(time, column):
        return (math.sin, math.cos)[column % 2](time / base ** (column // 2 * 2 / features))

    return np.array([[wave(time, column) for column in range(features)] for time in times])


def test_learned_positions_add_the_first_rows():
    x = normal(2, 3, 3)
    assert_close(jax.jit(LEARNED.apply)(PARAMS, x), x + TABLE[:3])


def test_a_packed_row_may_be_longer_than_the_table():
    positions, x = np.array([[0, 1, 2, 3, 0, 1], [0, 0, 1, 2, 0, 1]]), normal(2, 6, 3)

    def train(params):
        return LEARNED.apply_train(params, x, key=jax.random.key(0), positions=positions)[0]

    y, (gradient,) = value_and_gradients(train, np.ones_like(x), PARAMS)
    assert_close(y, x + TABLE[positions])
    assert_close(gradient["table"], np.repeat([[5], [4], [2], [1]], 3, 1))


def test_narrow_integers_index_a_long_table():
    table, positions = normal(300, 3), np.int8([127, 0])
    apply = jax.jit(jn.LearnedPositions(300, 3).apply)
    assert_close(apply({"table": table}, np.zeros((2, 3)), positions=positions), table[positions])


def test_a_sequence_longer_than_the_table_is_an_error():
    with pytest.raises(ValueError, match=r"LearnedPositions.*at most 4 positions, got 5"):
        jax.jit(LEARNED.apply)(PARAMS, normal(5, 3))


@pytest.mark.parametrize("wrong", [-1, 4])
def test_a_position_outside_the_table_never_reads_another_row(wrong):
    x, positions, apply = normal(2, 3), np.array([3, wrong]), jax.jit(LEARNED.apply)
    with pytest.raises(IndexError, match=f"LearnedPositions.*from 0 to 3, got {wrong}"):
        LEARNED.apply(PARAMS, x, positions=positions)
    assert np.isnan(apply(PARAMS, x, positions=positions)).tolist() == [[False] * 3, [True] * 3]
    for run in (LEARNED.apply, apply):
        y = run(PARAMS, x, positions=positions, mask=np.array([True, False]))
        assert_close(y, np.stack([x[0] + TABLE[3], np.zeros(3)]))


@pytest.mark.parametrize(("features", "base"), [(1, 10_000), (6, 10_000), (7, 50)])
def test_sinusoids_follow_the_formula(features, base):
    x, layer = normal(2, 40, features), jn.SinusoidalPositions(features, base=base)
    assert_close(jax.jit(layer.apply)({}, x), x + waves(range(40), features, base), 1e-5)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_sinusoids_keep_late_positions_apart_in_16_bits(dtype):
    positions = np.array([257, 4099, 70_001])
    y = jax.jit(jn.SinusoidalPositions(6).apply)(
        {}, np.zeros((2, 3, 6), dtype), positions=positions
    )
    assert y.dtype == dtype
    assert_close(np.asarray(y, np.float64)[1], waves(positions, 6), 4e-3)


@pytest.mark.parametrize(("layer", "params"), [(LEARNED, PARAMS), (jn.SinusoidalPositions(3), {})])
def test_errors(layer, params):
    name, x = type(layer).__name__, normal(2, 4, 3)
    with pytest.raises(TypeError, match=f"{name}.*integer positions, got dtype float64"):
        layer.apply(params, x, positions=np.zeros(4))
    with pytest.raises(ValueError, match=rf"{name}.*positions of shape \(2, 4\).*got \(2, 1\)"):
        layer.apply(params, x, positions=[[0], [1]])
    with pytest.raises(ValueError, match=rf"{name}.*\(..., time, 3\), got \(3,\)"):
        layer.apply(params, x[0, 0])


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_positions_multiply_each_pair_as_a_complex_number(interleaved):
    layer = jn.RotaryPositions(6, base=50.0, interleaved=interleaved, rotated=4, scales=(1, 0.25))
    x, positions = (
        np.random.default_rng(0).standard_normal((3, 2, 6), np.float32),
        np.array([7, 0, 2]),
    )
    real, imaginary = ([0, 2], [1, 3]) if interleaved else ([0, 1], [2, 3])
    turns = np.exp(1j * positions[:, None, None] * [1, 0.25 / 50**0.5])
    turned, expected = (x[..., real] + 1j * x[..., imaginary]) * turns, x.copy()
    expected[..., real], expected[..., imaginary] = turned.real, turned.imag
    y = layer.apply({}, x.reshape(3, 12), positions=positions)
    np.testing.assert_allclose(y, expected.reshape(3, 12), atol=1e-5)
