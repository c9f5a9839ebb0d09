"""The real kernel bodies in Mosaic's interpreter, against float64, with bounds and race checks."""

import functools

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl

from jaxnets_kernels import _cross_entropy
from jaxnets_kernels.pallas import compat, ops, tiles, tiling

from ..cases import BY_NAME, assert_close, cross_entropy, labels_for, log_softmax, normal

# Every one is ragged both ways, where its regime can be.
SHAPES = {
    "packed": ((19, 84), 1),
    "packed-odd": ((5, 999), 1),
    "packed-tiny": ((3, 5), 1),
    "row": ((2, 1032), 1),
    "split": ((2, 8200), 1),
    "split-odd": ((1, 8203), 1),
    "columns": ((150, 136), 0),
    "columns-wide": ((37, 264), 0),
    "columns-middle": ((2, 9, 7), 1),
}
KERNELS = {
    **{name: getattr(ops, name) for name in ("softmax", "log_softmax", "sum", "max", "logsumexp")},
    "softmax_backward": lambda x, axes: ops.softmax_backward(x * x, x / 8, axes=axes),
    "log_softmax_backward": lambda x, axes: ops.log_softmax_backward(x * x, x / 8, axes=axes),
}
DTYPES = ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)]


def interpret(function, *args, **settings):
    # The interpreter's own code mixes dtypes and ranks.
    with (
        compat.interpreted(),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        return jax.block_until_ready(jax.jit(functools.partial(function, **settings))(*args))


def check(name, x, axis):
    case = BY_NAME[name]
    actual, expected = interpret(KERNELS[name], x, axes=(axis,)), case.expected(x, axis)
    assert_close(actual.reshape(expected.shape), expected, slack=case.slack * 3)


@pytest.mark.parametrize("regime", SHAPES)
def test_the_shapes_reach_their_regimes(regime):
    shape, axis = SHAPES[regime]
    lines = tiles.Lines("", [np.zeros(shape, np.float32)], (axis,))
    assert lines.tiling.regime == regime.partition("-")[0]


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("regime", SHAPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_values(name, regime, dtype):
    shape, axis = SHAPES[regime]
    check(name, normal(shape, 0, dtype), axis)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "max", "logsumexp"])
@pytest.mark.parametrize("width", [40, 8200])
def test_infinities_and_nan(name, width):
    x = normal((3 if "softmax" in name else 4, width))
    x[0, : width * 3 // 4], x[1, -1], x[2], x[3:, 5] = -np.inf, np.nan, -np.inf, np.inf
    check(name, x, 1)


@pytest.mark.parametrize("shape", [(19, 84), (3, 1032), (3, 8203)])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("dtype", DTYPES)
def test_cross_entropy_and_its_gradient(shape, smoothing, dtype):
    x, labels, g = normal(shape, 0, dtype), labels_for(shape), normal((shape[0], 1), 1, dtype)
    mask = (np.arange(shape[0]) != 1)[:, None]
    loss = cross_entropy(x.astype(float), mask, smoothing)
    target = (1 - smoothing) * (labels[:, None] == np.arange(shape[1])) + smoothing / shape[1]
    gradient = mask * g.astype(float) * (np.exp(log_softmax(x.astype(float), 1)) - target)
    x[1], labels[2], loss[2], gradient[2] = np.nan, shape[1], np.nan, np.nan

    def both(x, labels, **settings):
        loss, *stats = _cross_entropy.FORWARD.kernels["pallas"](x, labels, mask, **settings)
        return loss, _cross_entropy.BACKWARD.kernels["pallas"](
            x, labels, *stats, g, mask, **settings
        )

    actual = interpret(both, x, labels.astype(np.int32)[:, None], axes=(1,), smoothing=smoothing)
    assert_close(actual[0][:, 0], loss)
    assert_close(actual[1], gradient)


# The checks above can fail: each of these plants a fault in the real kernels.


def test_a_read_past_the_edge_is_caught(monkeypatch):
    monkeypatch.setattr(tiles, "_slide", lambda start, size, total: start)
    with pytest.raises(Exception, match=r"(?i)out.of.bounds"):
        check("sum", normal((2, 8200)), 1)


def test_an_overlap_counted_twice_is_caught(monkeypatch):
    monkeypatch.setattr(tiles.Part, "offsets", lambda part: np.int32(1 << 20))
    with pytest.raises(AssertionError, match="Not equal"):
        check("sum", normal((2, 8200)), 1)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="races between blocks raise from 0.12")
def test_two_blocks_writing_one_place_are_caught(monkeypatch):
    def to_the_top(ref, window, layout, value):
        compat.store(ref.at[pl.ds(0, window[0].size), window[1]], value)

    assert tiling.choose(32, 80, 1, 4).tile[0] < 32
    monkeypatch.setattr(compat, "store_window", to_the_top)
    with pytest.raises(Exception, match=r"(?i)\braces?\b"):
        interpret(ops.softmax, normal((32, 80)), axes=(1,))
