"""What prediction does without the C++ kernels, as on a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnets as jn
from jaxnets.predictor import _chunks
from jaxnets.predictor._decoding import Decoder
from jaxnets.predictor._program import Program
from jaxnets_kernels import Weights, with_precision
from jaxnets_kernels.rewrite import known
from tests.layers.support import KEY, normal


@pytest.fixture(autouse=True)
def _plain(monkeypatch):
    monkeypatch.setenv("JAXNETS_BACKEND", "xla")
    with jax.default_device(jax.devices()[0]):
        yield


@pytest.mark.parametrize(
    ("form", "precision", "held"),
    [
        ("float32", "float32", "float32[6, 10]"),
        ("float32", "bfloat16", "bfloat16[6, 10]"),
        ("bfloat16", "bfloat16", "bfloat16[6, 10]"),
        ("bfloat16", "float32", "bfloat16[10, 6]"),
        ("int8", "float32", "int8[10, 6]"),
    ],
)
def test_a_device_holds_a_weight_once_and_as_its_product_reads_it(
    form, precision, held, monkeypatch
):
    monkeypatch.setattr(known, "MOST_WIDENED", 0)
    model, x = jn.Dense(6, 10), normal(3, 6)
    params = model.init(KEY)
    model, params, _ = jn.quantize(model, params) if form == "int8" else (model, params, None)
    params = jn.astype(params, form) if form == "bfloat16" else params
    staged = Program(model.apply, Weights(params), precision).trace(x).stage(None)
    matrices = [a for a in jax.tree.leaves(staged.arrays) if a.size == 60]
    assert [f"{a.dtype}{list(a.shape)}" for a in matrices] == [held]
    expected = with_precision(precision, lambda: model.apply(params, x))
    np.testing.assert_allclose(staged.run(staged.arrays, x), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "precision", "expected"),
    [(None, "float32", "float32"), (None, "bfloat16", "bfloat16"), ("bfloat16", None, "bfloat16")],
)
def test_the_cache_has_the_dtype_that_the_model_computes_in(dtype, precision, expected):
    block = jn.TransformerBlock(8, 2, causal=True)
    model = jn.LanguageModel(jn.Embedding(9, 8, dtype=dtype), block)
    weights = model.init(KEY), {}
    carry = with_precision(precision, lambda: Decoder(model, True).start(weights, 1, 4))
    floats = {a.dtype.name for a in jax.tree.leaves(carry) if jnp.issubdtype(a.dtype, jnp.floating)}
    assert floats == {expected}


def test_chunks_fit_what_an_op_needs_inside_it(monkeypatch):
    """The attention's logits are 64 times the size of any array that the jaxpr shows."""
    monkeypatch.setattr(_chunks, "CPU_ROOM", room := 8 << 20)
    needed, call = [], _chunks.Compiled.__call__
    monkeypatch.setattr(
        _chunks.Compiled, "__call__", lambda *a: needed.append(a[0].bytes_needed()) or call(*a)
    )
    model, x = jn.MultiHeadAttention(8, 2), normal(70, 256, 8)
    params = model.init(KEY)
    found = jn.Predictor(model, params)(x)
    assert room // 8 < max(needed) <= room
    np.testing.assert_allclose(found, model.apply(params, x), atol=1e-5)
