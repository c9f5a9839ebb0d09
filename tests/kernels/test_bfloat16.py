"""Products in bfloat16, against float64: of the rounded operands, and within the stated bounds."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxnets as jn
from jaxnets_kernels import library, with_precision
from jaxnets_kernels.ops.convolution import Epilogue, convolve
from jaxnets_kernels.ops.convolution import pack as pack_convolution
from jaxnets_kernels.ops.convolution_chain import Layer, convolve_chain
from jaxnets_kernels.ops.dense import Transposed, project
from jaxnets_kernels.ops.dense_stack import DirectStack, Step, dense_stack, pack_stack
from jaxnets_kernels.ops.explicit_attention import Pairs, attend_explicitly
from jaxnets_kernels.ops.joint import Projection, project_gated, project_jointly
from jaxnets_kernels.ops.packing import pack
from jaxnets_kernels.ops.recurrence import recur
from jaxnets_kernels.ops.windows import Window
from jaxnets_kernels.precision import BFLOAT16

from .cases import (
    assert_close,
    every_backend,
    in_every_instruction_set,
    log_softmax,
    needs_native,
    normal,
)
from .test_convolution import define_convolution, shape_after

PRODUCT_BOUND = 2**-7 + 2**-15  # of the sum of the terms' magnitudes
FUSED_BOUND = 2e-2  # of the largest result, for standard normal operands and logits
every_form = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def rounded(array):
    return np.asarray(array).astype(jnp.bfloat16).astype(float)


def in_bfloat16(function):
    return jax.jit(lambda *given: with_precision("bfloat16", lambda: function(*given)))


def with_gradients(function, dtype="float32"):
    """Maps `(g, *arguments)` to the result and the gradients: by precision, or by their dtype."""

    @jax.jit
    def both(g, *given):
        narrow = function if dtype == "bfloat16" else in_bfloat16(function)
        y, pull_back = jax.vjp(narrow, *given)
        return y, *pull_back(g.astype(y.dtype))

    return lambda g, *given: both(g, *(a.astype(dtype) for a in given))


def assert_within(actual, expected, bound=FUSED_BOUND):
    assert actual.shape == expected.shape
    assert np.abs(np.asarray(actual, float) - expected).max() <= bound * np.abs(expected).max()


@every_backend
@every_form
@pytest.mark.parametrize("shape", [(1, 33, 150), (13, 7, 5), (101, 771, 67), (530, 18, 99)])
def test_a_dense_layer_and_its_gradients(backend, dtype, shape):
    rows, inputs, outputs = shape
    x, weight, g = normal((rows, inputs)), normal((inputs, outputs), 1), normal((rows, outputs), 2)
    mask = np.arange(rows) % 7 != 3
    x[~mask] = np.nan
    f = with_gradients(functools.partial(project, mask=mask, backend=backend), dtype)

    def define(prepare):
        a, b, c = (prepare(np.nan_to_num(array)) for array in (x, weight, g))
        return a @ b, mask[:, None] * (c @ b.T), a.T @ c

    for _ in in_every_instruction_set(backend):
        each = zip(f(g, x, weight), define(rounded), define(np.float64), define(abs), strict=True)
        for actual, of_rounded, exact, size in each:
            assert actual.dtype == dtype
            assert_close(actual, of_rounded)
            assert dtype == "bfloat16" or (abs(actual - exact) <= PRODUCT_BOUND * size).all()


@every_backend
def test_rounding_is_to_nearest_even_and_keeps_what_is_not_finite(backend):
    bits = [0x3F808000, 0x3F818000, 0x3F808001, 0xBF817FFF, 0x7F7FFFFF, 0xFF800000]
    values = np.array([*bits, 0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001], np.uint32).view(np.float32)
    expected = [1, 1 + 2**-6, 1 + 2**-7, -1 - 2**-7, np.inf, -np.inf, np.nan, np.nan, np.nan]
    x, ones = np.stack([values, np.zeros_like(values)], 1), np.ones((2, 1), np.float32)
    f = in_bfloat16(functools.partial(project, backend=backend))
    for _ in in_every_instruction_set(backend):
        assert_array_equal(f(x, ones)[:, 0], expected)
        assert_array_equal(f(ones.T, x.T)[0], expected)


@needs_native
@pytest.mark.parametrize("stored", ["float32", "bfloat16", "float16"])
def test_every_form_of_a_weight_gives_the_same_bits_in_any_batch(stored):
    x, weight = normal((111, 401)), normal((401, 83), 1, stored)
    f = in_bfloat16(functools.partial(project, backend="native"))
    forms = pack(weight, rounds=True), pack(weight), Transposed(weight.T.copy())
    for _ in in_every_instruction_set("native"):
        assert_close(y := f(x, weight), rounded(x) @ rounded(weight))
        for form in forms:
            assert_array_equal(f(x, form), y)
        assert_array_equal(f(x[:2], forms[0]), y[:2])


@every_backend
def test_several_layers_of_one_input(backend):
    x, weights, biases = normal((200, 65)), normal((2, 65, 70), 1) / 8, normal((2, 70), 2)
    layers = list(map(Projection, weights, biases))
    first, second = rounded(x) @ rounded(weights) + biases[:, None]
    gated = in_bfloat16(lambda x: project_gated(x, layers, activation="relu", backend=backend))
    joint = in_bfloat16(lambda x: jnp.stack(project_jointly(x, layers, backend=backend)))
    for _ in in_every_instruction_set(backend):
        assert_close(gated(x), np.maximum(first, 0) * second)
        assert_close(joint(x), np.stack([first, second]))


@every_backend
@pytest.mark.parametrize("has_dot", [False, True])
def test_a_dense_stack(backend, has_dot, monkeypatch):
    monkeypatch.setattr(library, "has_bfloat16_dot", lambda: has_dot)
    # The first layer's sums are exact, so the second one's input rounds as in float64.
    x, first = normal((77 + has_dot, 19)) / 16 + 1, np.sign(normal((19, 35), 1)) * np.float32(1.001)
    last, biases = normal((35, 3), 2), (np.ones(35, np.float32), normal(3, 3))
    steps = [Step("dense", a, precision=BFLOAT16) for a in zip((first, last), biases, strict=True)]
    steps.insert(1, Step("relu"))
    hidden = np.maximum(rounded(x) @ rounded(first) + 1, 0)
    f = in_bfloat16(functools.partial(dense_stack, backend=backend))
    for _ in in_every_instruction_set(backend):
        for form in [steps, pack_stack(steps)] if backend == "native" else [steps]:
            assert_close(f(x, form), rounded(hidden) @ rounded(last) + biases[1])
        if backend == "native":
            DirectStack(form)(x, y := np.empty((len(x), 3), np.float32))
            assert_array_equal(y, f(x, form))


SAME, POINT = Window(3, 1, (1, 1)), Window(1, 1, (0, 0))
CONVOLUTIONS = {
    "odd channels": ((3, 11, 9, 3), 21, (Window(3, 2, (1, 1)),) * 2, 1),
    "one channel": ((3, 11, 9, 1), 17, (SAME, SAME), 1),
    "pointwise": ((2, 13, 12, 34), 70, (POINT, POINT), 1),
    "deep": ((1, 3, 3, 141), 18, (SAME, Window(2, 1, (1, 1), dilation=2)), 1),
    "groups": ((2, 9, 7, 15), 24, (SAME, SAME), 3),
    "transposed": ((2, 5, 4, 7), 18, (Window(4, 1, (2, 2), spread=2),) * 2, 1),
    "few outputs": ((2, 9, 7, 20), 2, (SAME, SAME), 1),
    "Winograd": ((2, 13, 18, 65), 67, (SAME, SAME), 1),
    "sequences": ((3, 231, 33), 35, (Window(3, 1, (2, 2), dilation=2),), 1),
}


@every_backend
@every_form
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_and_its_gradients(backend, dtype, name):
    shape, outputs, windows, groups = CONVOLUTIONS[name]
    x, weight = normal(shape), normal((*(w.taps for w in windows), shape[-1] // groups, outputs), 1)
    x[0, 2] = -999  # so that Winograd's algorithm sums some windows directly
    g = normal(shape_after(x, windows, outputs), 2)
    expected = define_convolution(*map(rounded, (x, weight, g)), windows, groups)
    plain = functools.partial(convolve, windows=windows, groups=groups, backend=backend)
    f, of_packed = with_gradients(plain, dtype), in_bfloat16(plain)
    for _ in in_every_instruction_set(backend):
        for actual, exact in zip(f(g, x, weight), expected, strict=True):
            assert_close(actual, exact)
            assert_close(actual[-1], exact[-1], slack=3)
        if backend == "native":
            packed = pack_convolution(weight, windows=windows, groups=groups, rounds=True)
            assert_close(of_packed(x.astype(dtype), packed), expected[0])


@every_backend
def test_a_depthwise_convolution_stays_float32(backend):
    x, g, weight = *normal((2, 3, 9, 7, 19)), normal((3, 3, 1, 19), 1)
    f = with_gradients(
        functools.partial(convolve, windows=(SAME, SAME), groups=19, backend=backend)
    )
    expected = define_convolution(x, weight, g, (SAME, SAME), 19)
    for _ in in_every_instruction_set(backend):
        jax.tree.map(assert_close, f(g, x, weight), expected)


@every_backend
@pytest.mark.parametrize(
    "windows", [(SAME, SAME), (Window(5, 2, (2, 1)), Window(2, 1, (0, 3), 2)), (SAME,)], ids=str
)
def test_a_depthwise_convolution_of_bfloat16_arrays(backend, windows):
    x = rounded(normal((3, *(21, 11)[: len(windows)], 19)))
    weight = rounded(normal((*(window.taps for window in windows), 1, 19), 1))
    g = rounded(normal(shape_after(x, windows, 19), 2))
    convolution = functools.partial(convolve, windows=windows, groups=19, backend=backend)
    f, expected = (
        with_gradients(convolution, "bfloat16"),
        define_convolution(x, weight, g, windows, 19),
    )
    for _ in in_every_instruction_set(backend):
        jax.tree.map(assert_close, f(g, x, weight), expected)


@every_backend
def test_a_chain_rounds_all_but_its_depthwise_layers(backend):
    x, first, second = normal((8, 9, 9, 5)), normal((1, 1, 5, 19), 1), normal((3, 3, 1, 19), 2)
    zeros = np.zeros((8, 9, 9, 19))
    y = define_convolution(rounded(x), rounded(first), zeros, (POINT, POINT), 1)[0]
    y = define_convolution(y, second, zeros, (SAME, SAME), 19)[0]
    layers = Layer(first, Epilogue(), (POINT, POINT), 1), Layer(second, Epilogue(), (SAME,) * 2, 19)
    f = in_bfloat16(lambda x: convolve_chain(x, layers, backend=backend))
    for _ in in_every_instruction_set(backend):
        assert_close(f(x), y)


def define_attention(g, query, key, value, visible):
    """The result and the three gradients, for `(time, heads, size)` and one head of keys."""
    g, query = (a.astype(float).swapaxes(0, 1) for a in (g, query))
    key, value, scale = key[:, 0].astype(float), value[:, 0].astype(float), query.shape[-1] ** -0.5
    weights = np.exp(log_softmax(query @ key.T * scale, -1, visible))
    y = weights @ value
    d_logits = weights * (g @ value.T - (g * y).sum(-1, keepdims=True)) * scale
    shared = [(a.mT @ b).sum(0)[:, None] for a, b in ((d_logits, query), (weights, g))]
    return y.swapaxes(0, 1), (d_logits @ key).swapaxes(0, 1), *shared


@every_backend
@pytest.mark.parametrize(
    ("kind", "dtype"), [("ruled", "float32"), ("ruled", "bfloat16"), ("explicit", "float32")]
)
@pytest.mark.parametrize(("time", "length", "size"), [(2, 37, 16), (53, 301, 21)])
def test_attention_and_its_gradients(backend, kind, dtype, time, length, size):
    (g, query), (key, value) = normal((2, time, 2, size)), normal((2, length, 1, size), 1)
    visible = np.tri(time, length, length - time, bool)

    def attention(*three):
        if kind == "ruled":
            settings = {"is_causal": True, "offset": length - time, "backend": backend}
            return jn.kernels.attention(*three, **settings)
        settings = {"heads": 2, "scale": size**-0.5, "backend": backend}
        flat = (a.reshape(len(a), -1) for a in three)
        pairs = Pairs(visible[None], fill=-np.inf)
        return attend_explicitly(*flat, pairs=pairs, **settings).reshape(query.shape)

    f, expected = with_gradients(attention, dtype), define_attention(g, query, key, value, visible)
    for _ in in_every_instruction_set(backend):
        found = f(g, query, key, value)
        for actual, exact in zip(found, expected, strict=True):
            assert_within(actual, exact)
        # Nothing reads more than 16 bits of a key or a value.
        assert_array_equal(f(g, query, rounded(key), rounded(value))[0], found[0])


@every_backend
@pytest.mark.parametrize("hidden", [np.nan, np.finfo(np.float32).max])
def test_a_hidden_value_has_no_effect_even_if_it_rounds_to_infinity(backend, hidden):
    query, key, value = normal((3, 9, 1, 8))
    spoilt = value.copy()
    spoilt[5:] = hidden
    f = in_bfloat16(functools.partial(jn.kernels.attention, is_causal=True, backend=backend))
    for _ in in_every_instruction_set(backend):
        assert_array_equal(f(query, key, spoilt)[:5], f(query, key, value)[:5])


@needs_native
def test_attention_with_a_cache():
    layer = jn.Sequential(jn.MultiHeadAttention(48, 4, causal=True, rotary=True, kv_heads=2))
    params, x = layer.init(jax.random.key(0)), 2 * normal((2, 12, 48))
    with jax.enable_x64(True):
        expected = np.asarray(layer.apply(jn.astype(params, "float64"), x.astype(float)))

    @jax.jit
    @jn.accelerate
    def step(x, carry):
        return with_precision("bfloat16", lambda: layer.run(params, x, carry=carry))

    for _ in in_every_instruction_set("native"):
        first, carry = step(x[:, :11], layer.init_carry((2,), 12))
        y = np.concatenate([first, step(x[:, 11:], carry)[0]], 1)
        assert_within(y, expected)
        assert np.abs(y - expected).max() > 1e-4
    assert "cached_attention_bfloat16" in step.lower(x, carry).as_text()


@every_backend
@every_form
@pytest.mark.parametrize("transposed", [False, True])
def test_the_fused_loss_and_its_gradients(backend, dtype, transposed):
    x, weight = normal((51, 531)), normal((531, 601), 1) / 23
    labels, g = np.arange(51) * 11, np.ones(51, np.float32)
    log_y = log_softmax(rounded(x) @ rounded(weight), -1)
    d_logits = np.exp(log_y) - np.eye(601)[labels]
    settings = {"labels": labels, "transposed": transposed, "backend": backend}
    f = with_gradients(functools.partial(jn.kernels.linear_cross_entropy, **settings), dtype)
    for _ in in_every_instruction_set(backend):
        loss, dx, d_weight = f(g, x, weight.T if transposed else weight)
        assert_close(loss, -log_y[np.arange(51), labels])
        assert_within(dx, d_logits @ weight.T)
        assert_within(d_weight.T if transposed else d_weight, x.T @ d_logits)


@every_backend
@every_form
@pytest.mark.parametrize(("cell", "gates", "parts"), [("lstm", 4, 2), ("gru", 3, 1)])
def test_a_recurrence_and_its_gradients(backend, dtype, cell, gates, parts):
    x, carry = normal((3, 9, gates * 19)), normal((3, parts, 19), 1)
    weight, g = normal((19, gates * 19), 2) / 4, normal((3, 9, 19), 3)

    def outputs(x, weight, backend=backend):
        bias = jnp.zeros(4 * 19, "float64" if x.dtype == "float64" else "float32")
        return recur(x, carry.astype(bias.dtype), weight, None, bias, cell=cell, backend=backend)[0]

    with jax.enable_x64(True):
        y, pull_back = jax.vjp(lambda *a: outputs(*a, "xla"), x.astype(float), weight.astype(float))
        expected = jax.device_get((y, *pull_back(g.astype(float))))
    f = with_gradients(outputs, dtype)
    for _ in in_every_instruction_set(backend):
        for actual, exact, same in zip(
            f(g, x, weight), expected, f(g, x, rounded(weight)), strict=True
        ):
            assert_within(actual, exact)
            assert_array_equal(actual, same)


@pytest.mark.parametrize("cell", [jn.LSTMCell(8, 19), jn.GRUCell(8, 19)], ids=repr)
def test_a_cells_steps_round_as_its_whole_sequence_does(cell):
    params, x = cell.init(jax.random.key(0)), normal((3, 2, 8)).astype(jnp.bfloat16)
    carry = jax.tree.map(lambda a: a + normal(a.shape, 1), cell.init_carry(3))
    by_steps = jax.jit(lambda: cell.step(params, carry, x[:, 0])[0])()
    at_once = jax.jit(lambda: jn.RNN(cell).run(params, x[:, :1], carry=carry)[1])()
    jax.tree.map(assert_close, by_steps, at_once)


def _recur(x, weight):
    return recur(x, jnp.zeros((4, 2, 16)), weight, None, jnp.zeros(64), cell="lstm")[0]


@needs_native
@pytest.mark.parametrize(
    "op", ["dense", "one row", "convolution", "depthwise", "recurrence", "attention", "loss"]
)
def test_bfloat16_arrays_are_not_widened_whole(op):
    function, *shapes = {
        "dense": (project, (256, 128), (128, 192)),
        "one row": (project, (1, 512), (512, 192)),
        "convolution": (
            functools.partial(convolve, windows=(SAME, SAME)),
            (2, 9, 9, 32),
            (3, 3, 32, 8),
        ),
        "depthwise": (
            functools.partial(convolve, windows=(SAME, SAME), groups=32),
            (2, 9, 9, 32),
            (3, 3, 1, 32),
        ),
        "recurrence": (_recur, (4, 9, 64), (16, 64)),
        "attention": (jn.kernels.attention, *[(2, 50, 2, 16)] * 3),
        "loss": (
            lambda x, w: jn.kernels.linear_cross_entropy(x, w, np.arange(9)),
            (9, 64),
            (64, 900),
        ),
    }[op]
    arrays = [jnp.ones(shape, jnp.bfloat16) for shape in shapes]
    text = jax.jit(function).lower(*arrays).as_text()
    assert re.search(r"jaxnets_\w+_bfloat16", text)
    assert not re.search(r"convert .*\dxbf16>\) -> tensor<\S*xf32>", text)
