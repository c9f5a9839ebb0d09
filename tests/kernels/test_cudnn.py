"""Our side of the cuDNN paths, on CPU: the ops run with stand-ins for cuDNN's own calls."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo
from jax.experimental import rnn
from jax.extend.mlir.passmanager import PassManager

import jaxnets as jn
from jaxnets_kernels import with_precision
from jaxnets_kernels.ops import attention, cudnn, lstm
from jaxnets_kernels.ops.attention import attend
from jaxnets_kernels.ops.attention_mask import Mask

from .cases import assert_close, normal
from .test_attention import mask_and_square, problem
from .test_recurrence import TRANSFORMATIONS, assert_all_close, in_float64, with_gradients
from .test_sharding import by_rows, every_mode, run

RULES = ["", "causal", "lengths", "causal lengths", "keys", "keys lengths", "causal keys"]
RULES += ["causal offset", "segments", "causal window"]


def pretend_it_runs_on(monkeypatch, platform):
    backend = dataclasses.replace(cudnn.BACKEND, platform=platform, why_unavailable=lambda _: None)
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91_200)
    ops = attention.OPS.forward, attention.OPS.saving, attention.OPS.backward
    for op in *ops, lstm.FORWARD, lstm.BACKWARD:
        *others, last = op.implementations
        moved = dataclasses.replace(last, backend=backend)
        monkeypatch.setattr(op, "implementations", [*others, moved])


def xla_attention(query, key, value, **mask):
    """XLA's attention with cuDNN's residuals, and a backward pass that relies on them."""

    def forward(*three):
        wide = (array.astype(jnp.float32) for array in three)
        output, top = jax.nn.dot_product_attention(
            *wide, **mask, implementation="xla", return_residual=True
        )
        output = output.astype(query.dtype)
        return output, (*three, top.mT, output)

    def backward(residuals, g):
        q, k, v, top, output, g = (array.astype(jnp.float32) for array in (*residuals, g))
        each = jnp.broadcast_to(jnp.eye(k.shape[1])[None, :, None], (*k.shape[:3], k.shape[1]))
        zeros = jnp.zeros((*q.shape[:3], k.shape[1]))
        seen = jax.nn.dot_product_attention(zeros, each, each, **mask, implementation="xla") > 0
        scale = q.shape[-1] ** -0.5
        weights = jnp.exp(jnp.einsum("bqhd,bkhd->bqhk", q, k) * scale - top.mT[..., None])
        weights = jnp.where(seen, weights, 0)
        slopes = jnp.einsum("bqhd,bkhd->bqhk", g, v) - (g * output).sum(-1, keepdims=True)
        slopes *= weights * scale
        gradients = (
            jnp.einsum("bqhk,bkhd->bqhd", slopes, k),
            jnp.einsum("bqhk,bqhd->bkhd", slopes, q),
            jnp.einsum("bqhk,bqhd->bkhd", weights, g),
        )
        return tuple(gradient.astype(query.dtype) for gradient in gradients)

    function = jax.custom_vjp(lambda *three: forward(*three)[0])
    function.defvjp(forward, backward)
    return function(query, key, value)


def reference_lstm(x, h, c, weights, lengths, *sizes):
    inputs, features, layers, dropout, bidirectional, _ = sizes
    assert weights.shape == (rnn.get_num_params_in_lstm(inputs, features, layers, bidirectional),)
    unpacked = rnn.unpack_lstm_weights(weights, inputs, features, layers, bidirectional)
    return rnn.lstm_ref(
        x, h, c, *unpacked, lengths, inputs, features, layers, dropout, bidirectional
    )


@pytest.fixture
def calls(monkeypatch):
    """The options of each call that would have gone to cuDNN."""
    seen = []

    def attention(*arrays, **mask):
        seen.append(set(mask))
        return xla_attention(*arrays, **mask)

    def lstm(*arguments):
        seen.append(arguments[-1])
        return reference_lstm(*arguments)

    pretend_it_runs_on(monkeypatch, "cpu")
    monkeypatch.setattr(cudnn, "_fused_attention", attention)
    monkeypatch.setattr(rnn, "lstm", lstm)
    monkeypatch.setenv("JAXNETS_BACKEND", "cudnn")
    return seen


@pytest.mark.parametrize(
    ("rows", "time", "dtype", "rules", "is_taken"),
    [
        (2, 128, "bfloat16", "causal", True),
        (2, 8192, "bfloat16", "segments", True),
        (3, 8192, "bfloat16", "segments", False),
        (3, 8192, "bfloat16", "lengths", True),
        (2, 126, "bfloat16", "causal", False),
        (2**16, 128, "bfloat16", "", False),
        (2, 128, "float32", "causal", False),
    ],
)
def test_the_calls_that_it_takes_by_default(calls, monkeypatch, rows, time, dtype, rules, is_taken):
    monkeypatch.delenv("JAXNETS_BACKEND")
    for op in attention.OPS.forward, attention.OPS.saving, attention.OPS.backward:
        kernel = op.implementations[-1]
        backend = dataclasses.replace(kernel.backend, is_default=lambda client: True)
        monkeypatch.setattr(op, "implementations", [dataclasses.replace(kernel, backend=backend)])

    def ours(x):
        segments = jnp.zeros((rows, time), int) if rules == "segments" else None
        lengths = jnp.ones(rows, int) if rules == "lengths" else None
        mask = Mask(rules == "causal", lengths=lengths, segments=segments)
        return [attend(x, x, x, mask, heads=1)]

    jax.jit(with_gradients(ours)).lower(jax.ShapeDtypeStruct((rows, time, 8), dtype))
    assert len(calls) == 2 * is_taken


@pytest.mark.parametrize("rules", RULES)
def test_masks_are_translated(calls, rules):
    ours, oracle, arrays = problem(3, 6, 10, 2, 8, rules)
    arrays = [array.astype("float16") for array in arrays]
    expected = in_float64(with_gradients(oracle), *arrays)
    kept = mask_and_square({*rules.split()} & {"keys", "lengths"}, 3, 6, 10)[1][:, 0]
    arrays[1][~kept] = arrays[2][~kept] = np.nan
    both = jax.jit(lambda *arrays: (ours(*arrays), with_gradients(ours)(*arrays)))
    assert_all_close(both(*arrays), (expected[0], expected))
    needs_square = rules in ("causal keys", "causal offset", "segments")
    assert ["mask" in options for options in calls] == [needs_square] * 3


HIDING = ["causal", "causal window", "causal lengths", "causal keys", "segments"]


def check_that_hidden_values_stay_hidden(rules, *shape):
    """One head of one step has a NaN key, and in another row an infinite value."""
    ours, oracle, arrays = problem(*shape, rules)
    rows, time, length, heads, size = shape
    arrays = [array.astype("bfloat16") for array in arrays]
    (expected,) = in_float64(oracle, *arrays)
    visible = mask_and_square(rules, rows, time, length)[1]
    spoilt = np.zeros((rows, time, heads * size), bool)
    for row, wrong in enumerate([np.nan, np.inf]):
        step = np.flatnonzero(visible[row].any(0))[-1]
        arrays[1 + row][row, step, 0], spoilt[row, :, :size] = wrong, visible[row, :, step, None]

    @jax.jit
    def run(*arrays):
        y, pull = jax.vjp(lambda *arrays: ours(*arrays)[0], *arrays)
        return y, pull(jnp.ones_like(y))[0]

    y, of_query = (np.asarray(array, np.float32) for array in run(*arrays))
    np.testing.assert_allclose(y, np.where(spoilt, np.nan, expected), atol=0.03)
    np.testing.assert_array_equal(np.isnan(of_query), spoilt)


@pytest.mark.parametrize("rules", HIDING)
def test_a_value_that_is_not_finite_reaches_only_the_queries_that_see_it(calls, rules):
    check_that_hidden_values_stay_hidden(rules, 3, 6, 10, 2, 8)


def test_float32_is_rounded_for_it_under_the_precision_bfloat16(calls):
    ours, oracle, arrays = problem(3, 6, 10, 2, 8, "causal")
    found = jax.jit(with_gradients(lambda *a: with_precision("bfloat16", lambda: ours(*a))))(
        *arrays
    )
    assert calls
    for actual, expected in zip(
        *map(jax.tree.leaves, (found, in_float64(with_gradients(oracle), *arrays))), strict=True
    ):
        assert actual.dtype == np.float32
        np.testing.assert_allclose(actual, expected, atol=0.02 * np.abs(expected).max())


@pytest.mark.parametrize("rules", ["", "causal lengths", "keys", "segments", "causal window"])
def test_cudnns_backward_call_takes_what_its_one_forward_call_saved(monkeypatch, rules):
    pretend_it_runs_on(monkeypatch, "cuda")
    ours, _, arrays = problem(3, 16, 16, 2, 8, rules, backend="cudnn")
    traced = jax.jit(with_gradients(ours)).trace(*(array.astype("bfloat16") for array in arrays))
    module = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
    with module.context:  # drops the calls whose results are unused, as XLA will
        PassManager.parse("builtin.module(canonicalize)").run(module.operation)
    found = re.findall(r"custom_call @\W*__cudnn\$fmha(\w+)", str(module))
    assert sorted(name.endswith("Backward") for name in found) == [False, True]


@pytest.mark.parametrize(
    ("shape", "dtype", "settings", "reason"),
    [
        ((2, 4, 4, 2, 8), "float32", {}, "bfloat16 or float16"),
        ((2, 4, 4, 2, 8), "float16", {"quiet": True}, "quiet"),
        ((2, 4, 4, 2, 8), "float16", {"rate": 0.1}, "dropout"),
        ((2, 4, 4, 2, 12), "float16", {}, "multiples of 8"),
        ((2, 4, 5, 2, 8, "segments"), "float16", {}, "even lengths"),
        ((2, 4, 4, 2, 8, "window"), "float16", {}, "a window only with a causal mask"),
        ((2, 4, 4, 2, 8, "causal window keys"), "float16", {}, "a window only with a causal mask"),
    ],
)
def test_what_it_cannot_do_goes_elsewhere_unless_it_is_named(calls, shape, dtype, settings, reason):
    ours, _, arrays = problem(*shape, **settings)
    arrays = [array.astype(dtype) for array in arrays]
    jax.jit(ours).lower(*arrays)
    assert calls == []
    with pytest.raises(ValueError, match=reason):
        jax.jit(problem(*shape, **settings, backend="cudnn")[0]).lower(*arrays)


def test_it_runs_only_when_asked_for_and_needs_a_card(monkeypatch):
    x = normal((2, 4, 8), 0, "bfloat16")
    traced = jax.jit(lambda x: attend(x, x, x, heads=1, backend="cudnn")).trace(x)
    with pytest.raises(ValueError, match="needs a card"):
        traced.lower(lowering_platforms=("cuda",))
    pretend_it_runs_on(monkeypatch, "cuda")
    traced = jax.jit(lambda x: attend(x, x, x, heads=1)).trace(x)
    assert "cudnn" not in traced.lower(lowering_platforms=("cuda",)).as_text()


MASK = np.array([[1, 1, 1, 1, 1], [0, 1, 0, 1, 1], [0, 0, 0, 0, 0], [1, 1, 0, 0, 0]], bool)


def lstm_problem(reverse=False, mask=MASK):
    """The op, the scanned cell, and their arguments."""
    shapes = (4, 5, 3), (4, 2, 2), (3, 8), (2, 8), (8,)

    def ours(x, carry, *weights):
        return lstm.lstm(x, carry, mask, *weights, reverse=reverse)

    def scanned(x, carry, *weights):
        layer = jn.RNN(jn.LSTMCell(3, 2), reverse=reverse)
        params = dict(zip(["input", "hidden", "bias"], weights, strict=True))
        outputs, carry = layer.run(params, x, mask=mask, carry=tuple(jnp.unstack(carry, axis=1)))
        return [outputs, jnp.stack(carry, 1)]

    return ours, scanned, [normal(shape, seed) for seed, shape in enumerate(shapes)]


@pytest.mark.slow
@pytest.mark.parametrize("reverse", [False, True])
def test_the_lstms_weights_and_steps_are_packed(calls, reverse):
    ours, scanned, arrays = lstm_problem(reverse)
    expected = in_float64(with_gradients(scanned), *arrays)
    arrays[0][~MASK] = np.nan
    assert_all_close(jax.jit(with_gradients(ours))(*arrays), expected)
    assert len(calls) == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_the_lstm_under_transformations(calls, name):
    (ours, scanned, arrays), transform = lstm_problem(), TRANSFORMATIONS[name]
    ours, scanned = (
        lambda *a, f=f: f(*a, jnp.asarray(arrays[-1], a[0].dtype)) for f in (ours, scanned)
    )
    actual = jax.jit(transform(ours))(*arrays[:-1])
    assert_all_close(actual, in_float64(transform(scanned), *arrays[:-1]))


@pytest.mark.slow
@every_mode
def test_the_lstms_rows_stay_sharded(calls, mode):
    ours, scanned, arrays = lstm_problem(mask=None)
    sharded = [by_rows(array, mode) for array in arrays[:2]]
    with jax.set_mesh(sharded[0].sharding.mesh):
        actual, _ = run(with_gradients(ours), *sharded, *arrays[2:])
    assert calls
    assert_all_close(actual, in_float64(with_gradients(scanned), *arrays))


@pytest.mark.parametrize(
    ("precision", "given"), [("float32", "HIGHEST"), ("tensorfloat32", "HIGH")]
)
def test_the_layer_uses_it_at_the_precision_asked_for(calls, monkeypatch, precision, given):
    layer, x = jn.LSTM(3, 2, bidirectional=True), normal((4, 5, 3))
    params = layer.init(jax.random.key(0))
    with jax.default_matmul_precision(precision):
        actual = jax.jit(functools.partial(layer.apply, mask=MASK))(params, x)
    assert calls == [jax.lax.Precision[given]] * 2
    monkeypatch.delenv("JAXNETS_BACKEND")
    assert_close(actual, np.asarray(layer.apply(params, x, mask=MASK)))
