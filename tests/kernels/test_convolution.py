"""Convolution, pooling and batch norm over their settings, against float64 NumPy."""

import functools
import itertools
import math
import re

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import jaxnets as jn
from jaxnets_kernels.native import library
from jaxnets_kernels.ops.batch_norm import batch_norm
from jaxnets_kernels.ops.convolution import Epilogue, convolve, pack
from jaxnets_kernels.ops.pooling import pool
from jaxnets_kernels.ops.windows import Window
from jaxnets_kernels.precision import BFLOAT16

from .cases import assert_close, every_backend, in_every_instruction_set, needs_native, normal
from .test_dense_stack import DEFINITIONS
from .test_sharding import by_rows, every_mode, run


def places(size, window):
    """The input that each tap of each output reads, `(outputs, taps)`; -1 for padding."""
    line = np.full((size - 1) * window.spread + 1, -1)
    line[:: window.spread] = range(size)
    before, after = window.padding
    line = np.pad(line, (max(before, 0), max(after, 0)), constant_values=-1)
    line = line[max(-before, 0) : len(line) + min(after, 0)]
    spans = np.lib.stride_tricks.sliding_window_view(line, window.span)
    return spans[:: window.stride, :: window.dilation]


def taps_of(x, windows):
    """For each tap, the inputs that it reads and the outputs that get them, as indices."""
    tables = [places(size, w) for size, w in zip(x.shape[1:], windows, strict=False)]
    for tap in np.ndindex(*(w.taps for w in windows)):
        read = [table[:, i] for table, i in zip(tables, tap, strict=True)]
        inputs, outputs = [r[r >= 0] for r in read], [np.flatnonzero(r >= 0) for r in read]
        yield tap, (slice(None), *np.ix_(*inputs)), (slice(None), *np.ix_(*outputs))


def shape_after(x, windows, channels):
    sizes = (len(places(size, w)) for size, w in zip(x.shape[1:], windows, strict=False))
    return len(x), *sizes, channels


def define_convolution(x, weight, g, windows, groups):
    """The result, and the gradients for the cotangent `g`."""
    y, dx, d_weight = np.zeros(g.shape), np.zeros(x.shape), np.zeros(weight.shape)
    parts = (np.split(a, groups, -1) for a in (x, weight.astype(float), g, y, dx, d_weight))
    for x_, weight_, g_, y_, dx_, d_weight_ in zip(*parts, strict=True):
        for tap, inputs, outputs in taps_of(x, windows):
            y_[outputs] += x_[inputs] @ weight_[tap]
            dx_[inputs] += g_[outputs] @ weight_[tap].T
            d_weight_[tap] = np.tensordot(
                x_[inputs].astype(float), g_[outputs], [range(x.ndim - 1)] * 2
            )
    return y, dx, d_weight


def check_convolution(backend, shape, outputs, windows, groups=1, rounds=False):
    """If it `rounds`, the products are in bfloat16, of operands that lose nothing by that."""
    x = normal(shape)
    weight = normal((*(w.taps for w in windows), shape[-1] // groups, outputs), 1)
    g, scale, shift = normal(shape_after(x, windows, outputs), 2), *normal((2, outputs), 3)
    if rounds:
        x, weight, g = (a.astype("bfloat16").astype(np.float32) for a in (x, weight, g))
    y, dx, d_weight = define_convolution(x, weight, g, windows, groups)
    f = functools.partial(convolve, windows=windows, groups=groups, backend=backend)

    @jax.jit
    @jax.default_matmul_precision(BFLOAT16 if rounds else None)
    def everything(x, weight, g, packed):
        y, pull = jax.vjp(f, x, weight)
        return y, *pull(g), f(x, packed, Epilogue(scale, shift, "leaky_relu", 0.5, residual=g))

    fused = y * scale + shift + g
    expected = y, dx, d_weight, np.maximum(fused, fused / 2)
    packed = (library.library() and pack(weight, windows=windows, groups=groups)) or weight
    for _ in in_every_instruction_set(backend):
        for pair in zip(everything(x, weight, g, packed), expected, strict=True):
            assert_close(*pair)


@st.composite
def axes(draw, pooling=False):
    """An axis's length, and a window that fits it."""
    taps, step = draw(st.integers(1, 5)), draw(st.sampled_from([1, 1, 2, 3, 5]))
    window = Window(taps, step, (0, 0), 1 if pooling else draw(st.sampled_from([1, 1, 2, 3, 7])))
    counts = st.integers(0, window.span + 1)
    if not pooling and draw(st.booleans()):
        window, counts = window._replace(stride=1, spread=step), st.integers(-2, window.span - 1)
    window = window._replace(padding=(draw(counts), draw(counts)))
    least = max(1, -(-window.core // window.spread))
    return least + draw(st.sampled_from([0, 1, 2, 5, 12, 30])), window


@every_backend
@settings(max_examples=30)
@given(
    st.lists(axes(), min_size=1, max_size=2),
    st.sampled_from([1, 2, 5]),
    st.sampled_from([(1, 1, 19), (1, 1, 3), (2, 1, 4), (1, 2, 4), (3, 5, 2), (5, 67, 2)])
    | st.tuples(st.sampled_from([1, 3, 17]), st.sampled_from([1, 5, 16, 35]), st.just(1)),
    st.booleans(),
)
def test_convolution_with_any_window(backend, drawn, batch, channels, rounds):
    (sizes, windows), (inputs, outputs, groups) = zip(*drawn, strict=True), channels
    check_convolution(
        backend, (batch, *sizes, inputs * groups), outputs * groups, windows, groups, rounds
    )


SAME, HALVING = Window(3, 1, (1, 1)), Window(3, 2, (1, 1))
THREE = functools.partial(Window, 3, 1)


@needs_native
@pytest.mark.parametrize(
    ("shape", "outputs", "windows", "groups"),
    [
        pytest.param((2, 61, 50, 3), 40, (Window(7, 2, (3, 3)),) * 2, 1, id="bands of rows"),
        pytest.param((70, 4, 4, 150), 20, (Window(4, 1, (2, 2), 1, 2),) * 2, 1, id="many images"),
        pytest.param((1, 7, 7, 140), 200, (HALVING,) * 2, 1, id="bands of columns"),
        pytest.param((3, 30, 31, 33), 70, (Window(1, 1, (0, 0)),) * 2, 1, id="pointwise"),
        pytest.param((2, 3000, 5), 18, (Window(3, 1, (800, 0), 400),), 1, id="wide dilation"),
        pytest.param((3, 45, 41, 40), 40, (HALVING,) * 2, 40, id="depthwise"),
        pytest.param((2, 1201, 33), 33, (Window(31, 1, (30, 0)),), 33, id="depthwise, long"),
        pytest.param((2, 9, 19, 9), 9, (Window(5, 2, (2, 2)),) * 2, 9, id="depthwise, 5x5"),
        pytest.param((2, 33, 20, 70), 3, (SAME,) * 2, 1, id="few outputs"),
        pytest.param((5, 30, 27, 19), 70, (SAME,) * 2, 1, id="winograd"),
        pytest.param((9, 8, 9, 16), 16, (THREE((0, 2)), THREE((2, 0))), 1, id="winograd, padded"),
        pytest.param((9, 8, 9, 16), 16, (THREE((0, 4)), THREE((3, 0))), 1, id="only padding"),
        pytest.param((2, 301, 35), 70, (SAME,), 1, id="winograd, 3 taps"),
        pytest.param((2, 401, 32), 33, (Window(4, 1, (-2, 9), 3),), 1, id="winograd, 4 taps"),
        pytest.param((1, 790, 250), 32, (Window(5, 1, (16, 16), 8),), 1, id="winograd, 5 taps"),
        pytest.param((2, 14, 14, 150), 131, (SAME,) * 2, 1, id="winograd, large weights"),
        pytest.param((20, 15, 13, 130), 135, (SAME,) * 2, 1, id="winograd, all large"),
    ],
)
def test_convolution_in_many_pieces(shape, outputs, windows, groups):
    for rounds in [False, True][: 1 + (math.prod(shape) < 300_000)]:  # emulators are slow
        check_convolution("native", shape, outputs, windows, groups, rounds)


@every_backend
@pytest.mark.parametrize("activation", ["linear", "relu", "tanh"])
def test_gradients_through_an_epilogue(backend, activation):
    x, weight, g = normal((3, 9, 4)), normal((3, 4, 5), 1) / 3, normal((3, 9, 5), 2)
    scale, shift = normal((2, 5), 3)
    y = define_convolution(x, weight, g, (SAME,), 1)[0]
    z = y * scale + shift
    slopes = np.float64(g) * {"linear": 1, "relu": z > 0, "tanh": 1 - np.tanh(z) ** 2}[activation]
    expected = (
        *define_convolution(x, weight, slopes * scale, (SAME,), 1)[1:],
        (slopes * y).sum((0, 1)),
        slopes.sum((0, 1), float),
    )

    def f(x, weight, scale, shift):
        return convolve(
            x, weight, Epilogue(scale, shift, activation), windows=(SAME,), backend=backend
        )

    actual = jax.jit(lambda *arrays: jax.vjp(f, *arrays)[1](g))(x, weight, scale, shift)
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)


@every_backend
@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0)], ids=str)
def test_gradients_of_each_example_and_of_each_weight(backend, in_axes):
    xs, weights, g = (
        normal((3, 2, 7, 6, 4)),
        normal((3, 3, 3, 2, 6), 1),
        normal((2, 4, 7 - 1, 6), 2),
    )
    windows = HALVING, SAME
    pairs = [
        [a[i if axis == 0 else 0] for a, axis in zip((xs, weights), in_axes, strict=True)]
        for i in range(3)
    ]
    expected = [
        np.stack(a)
        for a in zip(*(define_convolution(*pair, g, windows, 2) for pair in pairs), strict=True)
    ]
    arrays = [a if axis == 0 else a[0] for a, axis in zip((xs, weights), in_axes, strict=True)]

    def loss(x, weight):
        return (convolve(x, weight, windows=windows, groups=2, backend=backend) * g).sum()

    each = jax.jit(jax.vmap(jax.grad(loss, (0, 1)), in_axes))(*arrays)
    joint = jax.jit(jax.grad(lambda *a: jax.vmap(loss, in_axes)(*a).sum(), (0, 1)))(*arrays)
    for one, together, value, axis in zip(each, joint, expected[1:], in_axes, strict=True):
        assert_close(one, value)
        assert_close(together, value if axis == 0 else value.sum(0))


@every_backend
@pytest.mark.parametrize("in_axes", [(0, None, None), (None, 0, None), (None, None, 0)], ids=str)
def test_a_residual_under_vmap(backend, in_axes):
    stacks = normal((3, 2, 9, 4)), normal((3, 3, 4, 5), 1), normal((3, 2, 9, 5), 2)
    arrays = [a if axis == 0 else a[0] for a, axis in zip(stacks, in_axes, strict=True)]

    def f(x, weight, residual):
        epilogue = Epilogue(activation="relu", residual=residual)
        return convolve(x, weight, epilogue, windows=(SAME,), backend=backend)

    each = zip(*map(np.broadcast_to, arrays, map(np.shape, stacks)), strict=True)
    expected = [define_convolution(x, w, r, (SAME,), 1)[0] + r for x, w, r in each]
    assert_close(jax.jit(jax.vmap(f, in_axes))(*arrays), np.maximum(expected, 0))


@needs_native
@every_mode
def test_a_weights_gradient_is_summed_over_shards(mode):
    x, weight, g = normal((8, 6, 6, 4)), normal((3, 3, 4, 5), 1), normal((8, 6, 6, 5), 2)
    rows, cotangent = (by_rows(a, mode) for a in (x, g))
    f = functools.partial(convolve, windows=(SAME, SAME), backend="native")
    with jax.set_mesh(rows.sharding.mesh):
        actual, text = run(lambda x, w, g: jax.vjp(f, x, w)[1](g), rows, weight, cotangent)
    assert "jaxnets_convolution_weight_gradient" in text
    for pair in zip(actual, define_convolution(x, weight, g, (SAME, SAME), 1)[1:], strict=True):
        assert_close(*pair)


@needs_native
@pytest.mark.parametrize(
    ("shape", "groups"),
    [((3, 3, 5, 35), 1), ((2, 7, 32), 1), ((1, 1, 1, 1), None), ((3, 2, 51), 3)],
)
def test_a_packed_weight_is_aligned_and_unpacks_exactly(shape, groups):
    weight = normal(shape)
    packed = pack(weight, windows=(SAME,) * (len(shape) - 2), groups=groups or 1)
    if groups is None:
        assert packed is None
        return
    assert (packed.shape, packed.dtype) == (shape, np.float32)
    assert all(leaf.ctypes.data % 64 == 0 for leaf in jax.tree.leaves(packed))
    assert_array_equal(jax.device_put(packed).unpack(), weight, strict=True)


@needs_native
@every_mode
@pytest.mark.parametrize("precision", [None, "highest"])
def test_a_packed_weight_on_shards(mode, precision):
    x, weight = normal((8, 12, 12, 16)), normal((3, 3, 16, 16), 1)
    rows, windows = by_rows(x, mode), (SAME, SAME)
    with jax.set_mesh(rows.sharding.mesh), jax.default_matmul_precision(precision):
        f = functools.partial(convolve, windows=windows)
        actual, text = run(f, rows, pack(weight, windows=windows), Epilogue(residual=rows))
    assert "jaxnets_convolution" in text
    assert "all-gather" not in text
    assert_close(actual, define_convolution(x, weight, x, windows, 1)[0] + x)


def define_pool(x, g, windows, takes_max):
    y, count, dx = (
        np.full(g.shape, -np.inf if takes_max else 0.0),
        np.zeros(g.shape),
        np.zeros(x.shape),
    )
    for _, inputs, outputs in taps_of(x, windows):
        y[outputs] = (np.maximum if takes_max else np.add)(y[outputs], x[inputs])
        count[outputs] += 1
    unclaimed = g / (1 if takes_max else np.maximum(count, 1))
    for _, inputs, outputs in taps_of(x, windows):
        claimed = unclaimed[outputs] * (x[inputs] == y[outputs] if takes_max else 1)
        dx[inputs] += claimed
        unclaimed[outputs] -= claimed * takes_max
    return np.where(count > 0, y, 0) / (1 if takes_max else np.maximum(count, 1)), dx


def check_pool(backend, shape, windows):
    x = np.round(normal(shape))  # many ties
    g = normal(shape_after(x, windows, shape[-1]), 1)

    def both(x, takes_max):
        y, pull = jax.vjp(lambda x: pool(x, windows, takes_max=takes_max, backend=backend), x)
        return y, *pull(g)

    f = jax.jit(lambda x: [*both(x, True), *both(x, False)])
    expected = [*define_pool(x, g, windows, True), *define_pool(x, g, windows, False)]
    for _ in in_every_instruction_set(backend):
        for pair in zip(f(x), expected, strict=True):
            assert_close(*pair)


@every_backend
@settings(max_examples=15)
@given(st.lists(axes(pooling=True), min_size=1, max_size=2), st.sampled_from([1, 5, 16, 35]))
def test_pooling_with_any_window(backend, drawn, channels):
    sizes, windows = zip(*drawn, strict=True)
    check_pool(backend, (2, *sizes, channels), windows)


@every_backend
@pytest.mark.parametrize("window", [HALVING, Window(2, 5, (3, 0)), Window(20, 3, (1, 4))], ids=str)
def test_pooling_in_bands_of_rows(backend, window):
    check_pool(backend, (2, 83, 40, 37), (window, HALVING))


@every_backend
@pytest.mark.parametrize("value", [-np.inf, np.nan])
@pytest.mark.parametrize(
    ("size", "windows", "winners"),
    [
        ((4,), (Window(3, 3, (1, 1)),), [0, 2]),
        ((20,), (Window(17, 17, (9, 5)),), [0, 8]),
        ((3, 3), (Window(3, 2, (1, 1)), Window(2, 2, (1, 0))), [0, 1, 3, 4]),
    ],
    ids=str,
)
def test_the_first_of_a_windows_own_values_gets_the_gradient(
    backend, size, windows, winners, value
):
    x = np.full((*size, 3), value, np.float32)
    gradient = jax.jit(jax.grad(lambda x: pool(x, windows, takes_max=True, backend=backend).sum()))
    expected = np.isin(np.arange(x.size) // 3, winners).reshape(x.shape)
    for _ in in_every_instruction_set(backend):
        assert_array_equal(gradient(x), expected)


@pytest.mark.parametrize("channels", [1, 1024])
def test_a_masked_step_wins_no_tie(channels):
    x, mask = np.full((4, channels), -np.inf, np.float32), np.array([False, True, False, False])
    y, pull = jax.vjp(lambda x: jn.MaxPool1D(2).apply({}, x, mask=mask), x)
    assert y[:, 0].tolist() == [-np.inf, 0]
    assert pull(np.ones_like(y))[0][:, 0].tolist() == [0, 1, 0, 0]


@needs_native
@every_mode
@pytest.mark.parametrize("takes_max", [False, True])
def test_a_long_window_on_shards(mode, takes_max):
    windows = (Window(17, 5, (3, 2)),)
    x, g = normal((32, 64, 8)), normal((32, 11, 8), 1)

    def both(x, g):
        y, pull = jax.vjp(functools.partial(pool, windows=windows, takes_max=takes_max), x)
        return y, *pull(g)

    shards = [by_rows(a, mode) for a in (x, g)]
    with jax.set_mesh(shards[0].sharding.mesh):
        actual, text = run(both, *shards)
    assert "jaxnets_pool_backward" in text
    for pair in zip(actual, define_pool(x, g, windows, takes_max), strict=True):
        assert_close(*pair)


TWO, FOUR = Window(2, 2, (0, 0)), Window(4, 4, (0, 0))


@needs_native
@pytest.mark.parametrize(
    ("shape", "outputs", "windows", "pooling", "is_fused"),
    [
        pytest.param((3, 61, 51, 3), 70, (SAME, SAME), (TWO, TWO), True, id="bands of rows"),
        pytest.param((40, 9, 13, 50), 8, (HALVING, SAME), (TWO, FOUR), True, id="deep"),
        pytest.param((2, 1001, 5), 21, (Window(5, 1, (2, 2), 2),), (TWO,), True, id="sequence"),
        pytest.param((5, 15, 18, 19), 70, (SAME, SAME), (TWO, TWO), True, id="winograd"),
        pytest.param(
            (5, 17, 18, 16), 16, (SAME, SAME), (FOUR, Window(1, 1, (0, 0))), True, id="oblong"
        ),
        pytest.param((2, 303, 32), 35, (Window(4, 1, (2, 1)),), (FOUR,), True, id="long winograd"),
        pytest.param((2, 10, 16), 16, (SAME,), (Window(2, 2, (0, 1)),), True, id="unread padding"),
        pytest.param((2, 11, 16), 16, (SAME,), (Window(2, 2, (0, 1)),), False, id="padding"),
        pytest.param((2, 11, 16), 16, (SAME,), (HALVING,), False, id="overlap"),
        pytest.param((2, 11, 32), 3, (SAME,), (TWO,), False, id="few outputs"),
        pytest.param((2, 9, 8), 8, (Window(4, 1, (2, 2), 1, 2),), (TWO,), False, id="transposed"),
    ],
)
def test_pooling_after_a_convolution(shape, outputs, windows, pooling, is_fused):
    x, shift = normal(shape), normal(outputs, 2)
    x[0, :7], x[0, 8, 0], x[1, 3, 2] = 0, 1e4, np.nan
    weight = normal((*(w.taps for w in windows), shape[-1], outputs), 1) / 8
    y = define_convolution(x, weight, np.zeros(shape_after(x, windows, outputs)), windows, 1)[0]
    y, g = y + shift, np.zeros(shape_after(y, pooling, outputs))
    for name, z, takes_max in ("relu", np.maximum(y, 0), True), ("gaussian", np.exp(-y * y), False):
        epilogue = Epilogue(None, shift, name, pooling=pooling, takes_max=takes_max)
        f = jax.jit(functools.partial(convolve, windows=windows, backend="native"))
        expected = define_pool(z, g, pooling, takes_max)[0]
        for _ in in_every_instruction_set("native"):
            np.testing.assert_allclose(f(x, weight, epilogue), expected, rtol=1e-3, atol=5e-5)
        text = f.lower(x, weight, epilogue).as_text()
        height = re.search(r"@jaxnets_convolution.*-> tensor<\d+x(\d+)", text)[1]
        assert int(height) == (expected if is_fused else y).shape[1]


def define_batch_norm(x, scale, bias, mask, activation):
    kept = x[mask].astype(float)
    z = (np.where(mask[..., None], x, 0) - kept.mean(0)) / np.sqrt(
        kept.var(0) + 1e-5
    ) * scale + bias
    y = np.maximum(z, z / 4) if activation == "leaky_relu" else DEFINITIONS[activation](z)
    return y * mask[..., None], kept.mean(0), kept.var(0)


@every_backend
@pytest.mark.parametrize(
    ("shape", "activation", "masked"),
    [
        ((3, 700, 5), "linear", True),
        ((2, 9, 40, 37), "relu", False),
        ((150, 600), "leaky_relu", True),
        ((5, 16), "gelu", False),
        ((33, 2, 1), "silu", True),
    ],
)
def test_batch_norm_and_all_its_derivatives(backend, shape, activation, masked):
    arrays = [normal(shape) * 3 + 1, *normal((2, shape[-1]), 1)]
    mask = normal(shape[:-1], 2) > -0.5 if masked else np.ones(shape[:-1], bool)
    mask[1] = not masked
    arrays[0][~mask] = np.nan
    define = functools.partial(define_batch_norm, mask=mask, activation=activation)
    expected = define(*arrays)
    cotangents = tuple(normal(a.shape, 3) for a in expected)

    @jax.jit
    def f(*arrays):
        options = {"eps": 1e-5, "activation": activation, "slope": 0.25, "backend": backend}
        return batch_norm(*arrays, mask if masked else None, **options)

    def slopes(i, direction):
        ends = [
            define(
                *(
                    a + step * direction.astype(float) * (i == j) if i == j else a
                    for j, a in enumerate(arrays)
                )
            )
            for step in (1e-7, -1e-7)
        ]
        return [(a - b) / 2e-7 for a, b in zip(*ends, strict=True)]

    directions = [normal(a.shape, 4) for a in arrays]
    changes = list(itertools.starmap(slopes, enumerate(directions)))
    for pair in zip(
        jax.jvp(f, arrays, directions)[1], map(sum, zip(*changes, strict=True)), strict=True
    ):
        assert_close(*pair, slack=3)
    for _ in in_every_instruction_set(backend):
        actual, pull = jax.vjp(f, *arrays)
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair)
        for gradient, direction, change in zip(pull(cotangents), directions, changes, strict=True):
            terms = np.asarray(gradient, float) * direction
            wanted = sum((a * b).sum() for a, b in zip(change, cotangents, strict=True))
            assert abs(terms.sum() - wanted) < 1e-5 * np.linalg.norm(terms)


@every_backend
def test_a_large_offset_and_an_outlier_cost_batch_norm_no_accuracy(backend):
    x, ones = normal((3000, 3)), np.ones(3, np.float32)
    x[:, 0] += 1e5
    x[0, 1], x[:, 2] = 1e4, 7e8
    for _ in in_every_instruction_set(backend):
        y, _, variance = batch_norm(x, ones, 0 * ones, eps=1e-5, backend=backend)
        expected = define_batch_norm(x, 1, 0, np.ones(3000, bool), "linear")
        assert_close(y[:, 0], expected[0][:, 0])
        assert_array_equal(y[:, 2], 0)
        np.testing.assert_allclose(variance, expected[2], rtol=1e-5)
