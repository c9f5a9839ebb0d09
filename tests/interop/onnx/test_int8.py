"""Int8 models keep their int8 weights."""

import jax
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import jaxnets as jn
from jaxnets.cli import main
from jaxnets.layers._int8 import Int8Dense
from tests.interop.onnx.support import operators, run
from tests.interop.onnx.test_export import plant
from tests.layers.support import normal

KEY = jax.random.key(0)


def quantized(model):
    return jn.quantize(model, model.init(KEY))


def error_of(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.slow
def test_the_file_is_a_quarter_of_the_size(tmp_path, capsys):
    model, x = jn.MLP([256, 256, 256], "gelu"), normal(50, 256)
    jn.save(source := tmp_path / "model.safetensors", model, params := model.init(KEY))
    main(["export", str(source), "--onnx", str(path := tmp_path / "a.onnx"), "--int8"])
    assert operators(path).count("MatMulInteger") == 2
    large = [t for t in onnx.load(path).graph.initializer if np.prod(t.dims) > 512]
    assert {tensor.data_type for tensor in large} == {onnx.TensorProto.INT8}
    assert path.stat().st_size < 0.28 * source.stat().st_size
    assert error_of(run(path, x), jn.Predictor(*jn.quantize(model, params))(x)) < 1e-3


def test_the_largest_weights_do_not_saturate(tmp_path):
    layer, x = Int8Dense(8, 2), np.ones((3, 8), np.float32)
    params = layer.init(KEY) | {"int8_weight": np.int8([[127, -127]] * 8)}
    jn.interop.export_onnx(tmp_path / "a.onnx", layer, params, example=x)
    expected = np.array([[127, -127]] * 3) * 8 * np.asarray(params["scale"])
    assert_allclose(run(tmp_path / "a.onnx", x), expected, rtol=1e-5)


def test_the_check_still_finds_a_fault(tmp_path, monkeypatch):
    plant(monkeypatch, "Tanh", lambda op, x: op("Softsign", x))
    saved = quantized(jn.MLP([8, 8, 8], "tanh"))
    with pytest.raises(ValueError, match="failed its check"):
        jn.interop.export_onnx(tmp_path / "a.onnx", *saved, example=normal(2, 8))


@pytest.mark.slow
def test_a_language_model_with_a_tied_head_and_adapters(tmp_path):
    block = jn.Residual(jn.RMSNorm(64), jn.MultiHeadAttention(64, 4, causal=True, rotary=True))
    model = jn.LanguageModel(jn.Embedding(500, 64), block, jn.Residual(jn.GatedMLP(64, 128)))
    saved, ids = jn.lora(*quantized(model), rank=2, key=KEY), np.arange(33).reshape(3, 11)
    jn.interop.export_onnx(tmp_path / "a.onnx", *saved, example=ids[:2, :4], dynamic_axes=(0, 1))
    tensors = onnx.load(tmp_path / "a.onnx").graph.initializer
    assert max(np.prod(t.dims) for t in tensors if t.data_type == onnx.TensorProto.FLOAT) <= 500
    assert error_of(run(tmp_path / "a.onnx", ids), jn.Predictor(*saved)(ids)) < 1e-3
