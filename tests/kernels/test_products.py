"""The matrix-product driver, with all that it fuses, in every format, against NumPy."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxnets_kernels.formats import quantize_columns
from jaxnets_kernels.ops.dense import project
from jaxnets_kernels.ops.packing import pack

from .cases import assert_close, every_backend, in_every_instruction_set, needs_native, normal
from .test_dense_stack import DEFINITIONS
from .test_sharding import every_mode, run, shard

# Around the edges of a tile, a block of rows, a band of columns and a block of the depth.
SHAPES = [(1, 5, 3), (7, 385, 17), (3, 16, 130), (200, 33, 530), (13, 2500, 49), (2, 9, 2100)]
every_shape = pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)


def levels(rows, inputs, seed=0):
    """Rows that 256 levels hold exactly: integers, times a power of two."""
    random = np.random.default_rng(seed)
    x = random.choice([0, 255, 255, *range(256)], (rows, inputs))
    x[:, :2] = 0, 255
    steps = 2.0 ** random.integers(-9, 2, (rows, 1))
    return ((x - random.choice([0, 0, 1, 128, 255], (rows, 1))) * steps).astype(np.float32)


def int8_weights(inputs, outputs, extreme):
    """With `extreme`, any bytes at all, which would saturate x86's 16-bit sums."""
    if not extreme:
        return quantize_columns(normal((inputs, outputs), 1))
    values = np.random.default_rng(1).choice([-128, 127, 127, 3], (inputs, outputs))
    return values.astype(np.int8), np.abs(normal(outputs, 2))


@every_backend
@every_shape
def test_a_mask_an_activation_and_a_residual(backend, rows, inputs, outputs):
    x, weight = normal((rows, inputs)), normal((inputs, outputs), 1) / inputs**0.5
    bias, residual, mask = normal(outputs, 2), normal((rows, outputs), 3), np.arange(rows) % 3 != 1
    expected = DEFINITIONS["gelu"](np.where(mask[:, None], x, 0.0) @ weight.astype(float) + bias)
    x[~mask] = np.nan
    fused = functools.partial(
        project, x, weight=weight, bias=bias, mask=mask, activation="gelu", backend=backend
    )
    for _ in in_every_instruction_set(backend):
        assert_close(fused(), expected)
        assert_close(y := fused(residual=residual), expected + residual)
        if backend == "native":
            assert_array_equal(fused(residual=residual, weight=pack(weight)), y)


@needs_native
@pytest.mark.parametrize("kept", [[], [0], [299], [*range(40, 136), *range(170, 270)]])
def test_masked_rows_before_between_and_after_the_blocks_of_kept_ones(kept):
    x, weight, bias = normal((300, 40)), normal((40, 600), 1), normal(600, 2)
    mask = np.isin(np.arange(300), kept)
    y = project(x, pack(weight), bias, mask=mask, activation="tanh")
    assert_close(y, np.tanh(x * mask[:, None] @ weight.astype(float) + bias), slack=3)


@needs_native
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(1, 771, 125), (2, 40, 70), (3, 16, 9), (7, 385, 17), (13, 1000, 49), (100, 771, 90)],
)
def test_sixteen_bit_weights_change_no_bit_of_the_result(dtype, rows, inputs, outputs):
    x, weight, bias = normal((rows, inputs)), normal((inputs, outputs), 1, dtype), normal(outputs)
    product = functools.partial(project, x, bias=bias, backend="native")
    for _ in in_every_instruction_set("native"):
        assert_close(y := product(weight.astype(np.float32)), x @ weight.astype(float) + bias)
        assert_array_equal(product(weight), y)
        assert_array_equal(product(pack(weight)), y)


@needs_native
@pytest.mark.parametrize("rows", [1, 9])
def test_every_float16_is_widened_exactly(rows):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    weight = np.zeros((2, 2, 2**16), np.float16)
    weight[0, 0] = weight[1, 1] = values
    packed, expected = pack(np.hstack(weight)), np.tile(values.astype(np.float32), (rows, 2))
    for _ in in_every_instruction_set("native"):
        assert_array_equal(project(np.ones((rows, 2), np.float32), packed), expected)


@needs_native
@every_backend
@pytest.mark.parametrize("shape", [(0, 5, 3), (4, 1, 1), (2, 0, 3), (2, 3, 0), (1, 2, 1)])
def test_a_packed_weight_with_empty_or_tiny_sides(backend, shape):
    x, weight, bias = normal(shape[:2]), normal(shape[1:], 1, "bfloat16"), normal(shape[2], 2)
    assert_close(project(x, pack(weight), bias, backend=backend), x @ weight.astype(float) + bias)


@needs_native
def test_a_packed_weight_under_vmap_and_grad():
    x, weight = normal((2, 3, 20)), normal((20, 5), 1, "bfloat16")
    weights = np.stack([weight, -weight])
    y = jax.jit(jax.vmap(lambda x, w: project(x, pack(w))))(x, weights)
    assert_close(y, x @ weights.astype(float))
    dx = jax.grad(lambda x: project(x, pack(weight)).sum())(x)
    assert_close(dx, np.broadcast_to(weight.astype(float).sum(1), x.shape))


@needs_native
def test_operands_of_the_wrong_width_never_reach_the_kernel():
    packed = pack(normal((20, 5)))
    with pytest.raises(TypeError, match="expected 20 inputs for this weight, got 21"):
        project(normal((3, 21)), packed)
    with pytest.raises(TypeError, match="expected an array of 5 outputs, got 4"):
        project(normal((3, 20)), packed, normal(4))


@every_backend
@pytest.mark.parametrize(("rows", "kept"), [(700, 0.6), (70, 0)])
def test_gradients_leave_masked_rows_out(backend, rows, kept):
    x, weight, g = normal((rows, 45)), normal((45, 130), 1) / 7, normal((rows, 130), 2)
    mask, bias = np.random.default_rng(0).random(rows) < kept, normal(130, 3)
    clean = np.where(mask[:, None], x, 0).astype(float)
    slopes = g * (1 - np.tanh(clean @ weight + bias) ** 2)
    expected = slopes @ weight.T * mask[:, None], clean.T @ slopes, slopes.sum(0), g
    x[~mask] = np.nan

    def f(x, weight, bias, residual):
        return project(
            x, weight, bias, mask=mask, activation="tanh", residual=residual, backend=backend
        )

    pull = jax.jit(lambda *arrays: jax.vjp(f, *arrays)[1](g))
    for _ in in_every_instruction_set(backend):
        for pair in zip(pull(x, weight, bias, g), expected, strict=True):
            assert_close(*pair)


@every_backend
@every_shape
@pytest.mark.parametrize("extreme", [False, True])
def test_int8_sums_are_exact(backend, rows, inputs, outputs, extreme):
    x, (weight, _) = levels(rows, inputs), int8_weights(inputs, outputs, extreme)
    ones, expected = np.ones(outputs, np.float32), (x.astype(float) @ weight).astype(np.float32)
    product = functools.partial(project, x, weight=weight, scale=ones, backend=backend)
    for _ in in_every_instruction_set(backend):
        assert_array_equal(product(), expected)
        if backend == "native":
            assert_array_equal(product(weight=pack(weight)), expected)


@every_backend
def test_an_int8_row_owes_nothing_to_the_others(backend):
    x, (weight, scale), bias = normal((9, 70)), int8_weights(70, 33, False), normal(33, 3)
    x[1:7] *= np.float32([[1e30], [0], [1e-20], [1], [1], [1]])
    x[4, 69], x[5, 0], x[6, 8] = np.nan, np.inf, np.nan
    mask, product = np.arange(9) != 6, functools.partial(project, backend=backend)
    for _ in in_every_instruction_set(backend):
        y = np.asarray(product(x, weight, bias, scale, mask=mask))
        assert np.isnan(y[4:6]).all()
        assert_array_equal(y[[2, 3, 6]], [bias] * 3)
        for row in (0, 1, 8):
            assert_close(product(x[row], weight, bias, scale), y[row], slack=0.1)
            exact = x[row].astype(float) @ (weight * scale) + bias
            assert np.abs(y[row] - exact).max() < 0.02 * np.abs(exact).max()


@needs_native
@pytest.mark.parametrize("input_bits", [8, 16])
@pytest.mark.parametrize("activation", ["linear", "gelu"])
@pytest.mark.parametrize(("inputs", "outputs", "extreme"), [(64, 64, False), (70, 157, True)])
def test_an_int8_row_has_the_same_bits_anywhere(inputs, outputs, extreme, activation, input_bits):
    x, residual = normal((211, inputs)), normal((211, outputs), 4)
    (weight, scale), bias = int8_weights(inputs, outputs, extreme), normal(outputs, 3)

    def of(rows, mask=None):
        options = {"activation": activation, "input_bits": input_bits, "mask": mask}
        return np.asarray(project(x[rows], weight, bias, scale, residual=residual[rows], **options))

    for _ in in_every_instruction_set("native"):
        expected = of(np.arange(211))
        for rows in np.arange(211)[::-1], [7] * 12, [1], [4, 3, 2], [9, 8, 7, 6, 5]:
            assert_array_equal(of(rows), expected[rows])
        kept = np.arange(211) % 3 > 0
        assert_array_equal(of(np.arange(211), kept)[kept], expected[kept])


@every_backend
@pytest.mark.parametrize("rows", [1, 5, 101])
def test_sixteen_bits_of_input_survive_an_outlier(backend, rows):
    x, (weight, scale), bias = normal((rows, 70)), int8_weights(70, 37, rows > 5), normal(37, 3)
    x[:, 3] = 100
    exact = x.astype(float) @ (weight * scale.astype(float)) + bias
    for _ in in_every_instruction_set(backend):
        y = project(x, weight, bias, scale, input_bits=16, backend=backend)
        assert np.abs(y - exact).max() < 1e-4 * np.abs(exact).max()


@needs_native
def test_the_int8_kernel_rounds_as_its_reference_does():
    x, (weight, scale) = normal((300, 97)) ** 3, int8_weights(97, 50, False)
    both = functools.partial(project, x, weight, normal(50), scale, activation="relu")
    for _ in in_every_instruction_set("native"):
        assert_close(both(backend="native"), np.asarray(both(backend="xla"), float))


@every_backend
def test_int8_under_vmap_and_grad(backend):
    x, (weight, scale) = levels(6, 20).reshape(2, 3, 20), int8_weights(20, 5, False)
    weights, product = np.stack([weight, -weight]), functools.partial(project, backend=backend)
    y = jax.vmap(lambda x, w: product(x, w, None, scale))(x, weights)
    assert_close(y, x.astype(float) @ weights * scale)
    dx, d_scale = jax.grad(lambda x, s: product(x, weight, None, s).sum(), (0, 1))(x, scale)
    assert_close(dx, np.broadcast_to(weight @ scale.astype(float), x.shape))
    assert_close(d_scale, x.sum((0, 1), float) @ weight)


@needs_native
@every_mode
@pytest.mark.parametrize("form", [np.asarray, pack])
def test_int8_rows_with_sharding(mode, form):
    x, (weight, scale), mask = levels(64, 40), int8_weights(40, 50, False), np.arange(64) % 5 > 0
    rows, kept = (shard(a, mode, ("a", "b")) for a in (x, mask))
    with jax.set_mesh(rows.sharding.mesh):
        y, text = run(lambda x, mask: project(x, form(weight), None, scale, mask=mask), rows, kept)
    assert "jaxnets_dense_int8" in text
    assert_close(y, x * mask[:, None].astype(float) @ weight * scale)
