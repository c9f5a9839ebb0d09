"""The real kernel bodies in Mosaic's interpreter, against float64, with bounds and race checks."""

import functools

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl

from jaxnets_kernels.pallas import compat, norms, ops, tiles, tiling

from ..cases import BY_NAME, assert_close, cross_entropy, labels_for, log_softmax, normal
from ..test_recurrence import in_float64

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
    "quiet_softmax": functools.partial(ops.softmax, quiet=True),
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


def check(name, x, axis, *where):
    case = BY_NAME[name]
    actual = interpret(KERNELS[name], x, *where, axes=(axis,))
    expected = case.expected(x, axis, *where)
    assert_close(actual.reshape(expected.shape), expected, slack=case.slack * 3)


@pytest.mark.parametrize("regime", SHAPES)
def test_the_shapes_reach_their_regimes(regime):
    shape, axis = SHAPES[regime]
    lines = tiles.Lines("", [np.zeros(shape, np.float32)], (axis,))
    assert lines.tiling.regime == regime.partition("-")[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("regime", SHAPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_values(name, regime, dtype):
    shape, axis = SHAPES[regime]
    check(name, normal(shape, 0, dtype), axis)


def masked(shape, mask_shape, dtype="float32"):
    """NaN where the mask is False, which is all of the first line."""
    where = normal(mask_shape, 3) > -0.5
    where[(0,) * (len(shape) - 1)] = False
    return np.where(where, normal(shape, 0, dtype), np.nan).astype(dtype), where


@pytest.mark.parametrize(
    "name",
    [
        "quiet_softmax",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("softmax", "log_softmax", "sum", "max", "logsumexp")
        ),
    ],
)
@pytest.mark.parametrize(
    ("shape", "mask_shape", "axis"),
    [
        ((19, 84), (19, 84), 1),
        ((2, 2, 9, 33), (2, 1, 1, 33), 3),  # attention's padding
        ((2, 2, 17, 36), (2, 1, 17, 36), 3),  # and its causal mask
        ((2, 3, 2, 40), (1, 3, 1, 40), 3),
        ((19, 84), (19, 1), 1),
        ((2, 8200), (2, 8200), 1),
        ((2, 37, 40), (2, 37, 1), 1),
        ((2, 37, 40), (2, 1, 1), 1),
    ],
    ids=str,
)
def test_masks(name, shape, mask_shape, axis):
    x, where = masked(shape, mask_shape)
    check(name, x, axis, where)


@pytest.mark.parametrize("name", ["softmax_backward", "log_softmax_backward"])
@pytest.mark.parametrize("shape", [(19, 84), (2, 8200)])
def test_masked_backward_passes(name, shape):
    x, where = masked(shape, shape)
    actual = interpret(getattr(ops, name), x * x, x / 8, where, axes=(1,))
    assert_close(actual, where * BY_NAME[name].expected(np.where(where, x, 0), 1), slack=12)


@pytest.mark.slow
@pytest.mark.parametrize("centre", [True, False], ids=["layer", "rms"])
@pytest.mark.parametrize("shape", [(2, 19, 84), (1, 1, 5), (1, 2, 1032), (1, 2, 4203)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_norms_and_their_gradients(centre, shape, dtype):
    x, g = normal(shape, 0, dtype), normal(shape, 1, dtype)
    x += np.asarray(1000 if dtype == "float32" else 1, x.dtype)
    scale, bias = (normal((shape[0], 1, shape[2]), seed) for seed in (2, 3))

    def textbook(x, scale, bias):
        x = x - float(centre) * x.mean(-1, keepdims=True)
        return x / ((x * x).mean(-1, keepdims=True) + 1e-5) ** 0.5 * scale + bias

    def oracle(x, scale, bias, g):
        y, pull = jax.vjp(textbook, x, scale, bias)
        return y, *pull(g)

    def both(x, scale, bias, g, **settings):
        gradients = norms.layer_norm_backward(x, scale, g, **settings)
        return norms.layer_norm(x, scale, bias, **settings), *gradients

    actual = interpret(both, x, scale, bias, g, eps=1e-5, centre=centre)
    for result, value in zip(actual, in_float64(oracle, x, scale, bias, g), strict=True):
        assert_close(result.reshape(value.shape), value, slack=3)


@pytest.mark.parametrize("name", ["softmax", "quiet_softmax", "log_softmax", "max", "logsumexp"])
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
        loss, *stats = ops.cross_entropy(x, labels, mask, **settings)
        return loss, ops.cross_entropy_backward(x, labels, *stats, g, mask, **settings)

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
