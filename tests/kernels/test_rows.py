"""The kernels for short lines and for pipelined rows, at the edges of their tiles."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxnets_kernels as kernels

from .cases import assert_close, in_every_instruction_set, needs_native, normal

pytestmark = needs_native


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        *((shape, "float32") for shape in [(70_001, 2), (83, 3), (17, 8), (9001, 13), (99, 32)]),
        *((shape, "float32") for shape in [(9001, 2, 9), (50, 32, 64), (70, 7, 3)]),
        ((31, 5, 19), "bfloat16"),
        ((131, 5), "bfloat16"),
        ((67, 49), "bfloat16"),
    ],
    ids=str,
)
def test_a_short_line_reads_nothing_of_the_next(shape, dtype):
    x = normal(shape, dtype=dtype) - np.array(3, dtype)
    x[1::7, 0], x[2::7, -1], x[4::7, 1] = np.nan, np.inf, -np.inf
    for _ in in_every_instruction_set("native"):
        assert_close(kernels.sum(x, 1, backend="native"), x.astype(float).sum(1))
        top = kernels.max(x, 1, backend="native")
        assert_array_equal(np.asarray(top, float), x.astype(float).max(1))


@pytest.mark.parametrize(
    "shape", [(1, 300), (2, 7), (9001, 25), (33, 4095), (9, 8192), (40_000, 80)], ids=str
)
def test_backward_passes_keep_each_row_to_itself(shape):
    y, g = np.full(shape, 1 / shape[1], np.float32), normal(shape) / 100 + np.float32(0.7)
    g[1::3, -1] = np.nan
    wide, log_y = g.astype(float), np.log(y)
    for _ in in_every_instruction_set("native"):
        actual = kernels.softmax_backward(y, g, backend="native") / y
        np.testing.assert_allclose(actual, wide - (y * wide).sum(1, keepdims=True), 0, 1e-6)
        actual = kernels.log_softmax_backward(log_y, g, backend="native")
        expected = wide - np.exp(log_y.astype(float)) * wide.sum(1, keepdims=True)
        np.testing.assert_allclose(actual, expected, 0, 2e-6)
