"""Chains of convolutions, against float64 NumPy and against the same layers one by one."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxnets as jn
from jaxnets.predictor import usable_cores
from jaxnets_kernels.native import library
from jaxnets_kernels.ops.convolution import Epilogue, pack
from jaxnets_kernels.ops.convolution_chain import Layer, convolve_chain
from jaxnets_kernels.ops.windows import Window
from jaxnets_kernels.rewrite.prepare import Weights
from tests.rewrite.support import assert_same, in_float64
from tests.rewrite.test_prepare import count_primitives, run, staged

from .cases import assert_close, every_backend, in_every_instruction_set, needs_native, normal
from .test_convolution import define_convolution, shape_after

pytestmark = needs_native
POINT, SAME, HALVING = Window(1, 1, (0, 0)), Window(3, 1, (1, 1)), Window(3, 2, (0, 1))
# The window, outputs and groups of each layer: strided, depthwise, pointwise, narrow, transposed,
# grouped, and dilated.
LAYERS = [
    (HALVING, 19, 1),
    (SAME, 19, 19),
    (POINT, 70, 1),
    (POINT, 2, 1),
    (Window(2, 1, (1, 1), spread=2), 6, 1),
    (SAME, 10, 2),
    (Window(2, 1, (1, 1), dilation=2), 9, 1),
]


def chain_for(x, count=None):
    """Returns layers, the last of which pools, and their result in float64."""
    layers, y, rank = [], x.astype(float), x.ndim - 2
    for i, (window, outputs, groups) in enumerate(LAYERS[:count]):
        windows = (window,) * rank
        weight = normal((*(window.taps,) * rank, y.shape[-1] // groups, outputs), i) / 4
        scale, shift = normal((2, outputs), i + 10)
        g = np.zeros(shape_after(y, windows, outputs))
        y = define_convolution(y, weight, g, windows, groups)[0]
        if i % 2:
            epilogue, y = Epilogue(scale, shift, "relu"), np.maximum(y * scale + shift, 0)
        elif i < len(LAYERS) - 1:
            epilogue, y = Epilogue(None, shift, "leaky_relu", 0.3), y + shift
            y = np.maximum(y, 0.3 * y)
        else:
            pooling = (Window(2, 2, (0, 0)), POINT)[:rank]
            epilogue = Epilogue(pooling=pooling, takes_max=True)
            y = np.maximum(y[:, ::2], y[:, 1::2])
        packed = pack(weight, windows=windows, groups=groups) or weight
        layers.append(Layer(packed, epilogue, windows, groups))
    return layers, y


@every_backend
@pytest.mark.parametrize(
    ("shape", "count"),
    [((1, 9, 7, 3), 7), ((19, 23, 21, 3), 7), ((9, 30, 33, 1), 2), ((13, 401, 5), 7)],
)
def test_a_chain_of_any_layers(backend, shape, count):
    layers, expected = chain_for(x := normal(shape), count)
    for _ in in_every_instruction_set(backend):
        assert_close(convolve_chain(x, layers, backend=backend), expected)
        sums = convolve_chain(x, layers, sums=True, backend=backend)
        assert_close(sums, expected.sum(tuple(range(1, x.ndim - 1)), keepdims=True))


def test_an_image_s_result_depends_on_neither_the_threads_nor_the_other_images():
    layers, _ = chain_for(x := normal((19, 23, 21, 3)))
    expected = np.array(convolve_chain(x, layers))
    x[7] = expected[7] = np.nan
    try:
        for threads in 1, usable_cores():
            library.required().jaxnets_limit_threads(threads)
            assert_array_equal(convolve_chain(x, layers), expected)
    finally:
        library.required().jaxnets_limit_threads(usable_cores())
    assert convolve_chain(x[:0], layers).shape == expected[:0].shape


def test_a_chain_under_vmap():
    layers, expected = chain_for(x := normal((6, 9, 9, 3)), 3)
    y = jax.vmap(convolve_chain, (0, None))(x.reshape(2, 3, 9, 9, 3), layers)
    assert_close(y.reshape(expected.shape), expected)


def separable(width):
    return jn.Sequential(
        jn.Conv2D(width, width, 3, padding=1, groups=width), jax.nn.relu, jn.Conv2D(width, width, 1)
    )


@pytest.mark.parametrize(
    ("model", "batch", "chains", "singles"),
    [
        (separable(16), 16, 1, 0),
        (separable(16), 1, 0, 2),
        (jn.Sequential(separable(16), jn.GlobalAvgPool2D()), 17, 1, 0),
        (jn.Sequential(*[separable(16)] * 5), 16, 2, 0),
        (jn.Sequential(separable(16), jn.Conv2D(16, 16, 3)), 16, 1, 1),
        (jn.Sequential(separable(16), jn.Residual(separable(16))), 16, 1, 2),
    ],
)
def test_which_convolutions_a_prepared_program_chains(model, batch, chains, singles):
    x, shapes = normal((batch, 16, 16, 16)), jax.eval_shape(model.init, jax.random.key(0))
    params = jax.tree.map(lambda a: normal(a.shape) / 4, shapes)
    program = staged(Weights(params), model.apply, x)
    names = count_primitives(program, x)
    assert (names["jaxnets_convolution_chain"], names["jaxnets_convolution"]) == (chains, singles)
    assert "jaxnets_sum" not in names
    assert_same(run(program, x), in_float64(model.apply, params, x))
