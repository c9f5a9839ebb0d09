"""Outliers in Winograd's convolutions: they reach only the results that read them."""

import functools

import jax
import numpy as np
import pytest

from jaxnets_kernels.ops.convolution import Epilogue, convolve, pack
from jaxnets_kernels.ops.windows import Window

from .cases import in_every_instruction_set, needs_native, normal
from .test_convolution import SAME, THREE, define_convolution, shape_after

pytestmark = needs_native
FILLS = [-999, -9999, 1e20, 9.97e36, -np.inf, np.nan]
SHAPE = 4, 13, 14, 19
# Corners, edges, each place in a tile, a single channel, and a region that covers whole tiles.
PLACES = np.s_[0, ::6, ::13], np.s_[1, 1::5, 2::5, 18], np.s_[2, 3:, :9], np.s_[3, 5:7, 5:7, :2]


def arrays(shape=SHAPE, outputs=17, windows=(SAME, SAME)):
    x, weight = normal(shape), normal((3, 3, shape[-1], outputs), 1) / np.float32(30)
    return x, weight, normal(shape_after(x, windows, outputs), 2)


def filled(array, value, places=PLACES):
    array = array.copy()
    for place in places:
        array[place[:3]][..., place[3] if place[3:] else slice(None)] = value
    return array


@functools.partial(jax.jit, static_argnames="windows")
def with_gradients(x, weight, g, windows):
    y, pull = jax.vjp(functools.partial(convolve, windows=windows, backend="native"), x, weight)
    return y, *pull(g)


def check(x, weight, g, windows=(SAME, SAME)):
    """Holds each element to the size of what it reads, and not to that of the largest result."""
    with np.errstate(invalid="ignore"):
        expected = define_convolution(x, weight, g, windows, 1)
        sizes = define_convolution(abs(x), 0 * weight + abs(weight).mean(), abs(g), windows, 1)
    if not np.isfinite(x).all() or not np.isfinite(g).all():
        expected = expected[:2]  # in the weight's gradient, 0 times either is NaN
    for _ in in_every_instruction_set("native"):
        found = with_gradients(x, weight, g, windows)
        for actual, exact, size in zip(found, expected, sizes, strict=False):
            actual, is_finite = np.asarray(actual), size < 1e38
            assert (abs(actual[is_finite] - exact[is_finite]) <= 3e-5 * size[is_finite]).all()
            np.testing.assert_array_equal(actual[~np.isfinite(exact)], exact[~np.isfinite(exact)])


@pytest.mark.parametrize("fill", FILLS)
def test_an_outlier_in_the_input_reaches_only_its_windows(fill):
    x, weight, g = arrays(outputs=19)
    for place in PLACES:
        check(filled(x, fill, [place]), weight, g)


@pytest.mark.parametrize("fill", FILLS)
def test_an_outlier_in_the_cotangent_reaches_only_its_windows(fill):
    x, weight, g = arrays(outputs=19)
    check(x, weight, filled(g, fill))
    check(x, weight, filled(g, fill, [np.s_[1, 0, 0]]))  # five taps read only padding there


@pytest.mark.parametrize("fill", [-9999, 1e20])
@pytest.mark.parametrize("background", ["data", "zeros", "faint"])
def test_outputs_that_the_loss_leaves_out_add_nothing_to_the_weights_gradient(fill, background):
    x, weight, g = arrays()
    x[:3] *= {"data": 1, "zeros": 0, "faint": 1e-25}[background]
    x[0, 5, 6] = x[1, 0, 13, 4] = x[2, 4:, :7] = fill
    g[0, 4:7, 5:8] = g[1, :2, 12:] = g[2, 3:, :8] = 0
    check(x, weight, g)


@pytest.mark.parametrize(
    ("shape", "outputs", "windows"),
    [
        ((4, 13, 14, 19), 70, (THREE((0, 0)), THREE((2, 2)))),
        ((4, 11, 14, 150), 131, (SAME, SAME)),
        ((40, 9, 14, 19), 19, (THREE((2, 0)), THREE((-1, -1)))),
    ],
    ids=["padding", "many channels", "many tiles"],
)
def test_outliers_in_other_shapes(shape, outputs, windows):
    x, weight, g = arrays(shape, outputs, windows)
    check(filled(x, 1e20), weight, filled(g, -9999), windows)


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_what_is_summed_directly_gets_its_epilogue(activation):
    (x, weight, g), (scale, shift) = arrays(), normal((2, 17), 3)
    x[:, :, :5] = 0
    x = filled(x, np.nan)
    y = define_convolution(x, weight, g, (SAME, SAME), 1)[0] * scale + shift + g
    expected = np.tanh(y) if activation == "tanh" else np.maximum(y, 0)
    given = x, pack(weight, windows=(SAME, SAME)), Epilogue(scale, shift, activation, residual=g)
    for _ in in_every_instruction_set("native"):
        actual = convolve(*given, windows=(SAME, SAME), backend="native")
        np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize("background", [0, 1e-3])
def test_ordinary_data_is_left_to_winograd(background):
    """Only its rounding tells it from the direct sum, which the highest precision asks for."""
    x, weight, _ = arrays((8, 14, 14, 16), 16)
    x = np.maximum(x, 0)
    x[:, :6] = x[:, :, 9:] = background

    def both():
        yield convolve(x, weight, windows=(SAME, SAME), backend="native")
        with jax.default_matmul_precision("highest"):
            yield convolve(x, weight, windows=(SAME, SAME), backend="native")

    ours, direct = map(np.asarray, both())
    is_blank = ~direct.any(-1)
    assert is_blank.any() == (background == 0)
    assert not ours[is_blank].any()
    assert (ours != direct).any(-1)[~is_blank].all()


@pytest.mark.parametrize("window", [SAME, Window(4, 1, (0, 3), 2), Window(5, 1, (2, 2))], ids=str)
def test_outliers_in_a_sequence(window):
    x, weight = normal((2, 300, 33)), normal((window.taps, 33, 35), 1) / np.float32(30)
    g = normal(shape_after(x, (window,), 35), 2)
    x[1, 100:150] = 0
    for fill in FILLS:
        x[0, ::13, 32] = g[1, ::13] = fill
        check(x, weight, g, (window,))


@pytest.mark.parametrize(("padding", "is_exact"), [((2, 0), True), ((1, 1), False)])
def test_a_causal_convolution_is_summed_directly(padding, is_exact):
    x, weight = normal((2, 300, 32)), normal((3, 32, 32), 1)
    a = convolve(x, weight, windows=(THREE(padding),), backend="native")
    with jax.default_matmul_precision("highest"):
        direct = convolve(x, weight, windows=(THREE(padding),), backend="native")
    assert np.array_equal(a, direct) == is_exact
