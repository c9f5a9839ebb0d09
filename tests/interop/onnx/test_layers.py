"""Every built-in layer, exported at one size and run at another."""

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import jaxnets as jn
from jaxnets_kernels.ops.activations import NAMES
from tests.interop import bert
from tests.interop.onnx.support import assert_agrees, export, operators, ragged, run, weights
from tests.layers.cases import CASES, IDS, IMAGES, SEQUENCES, VECTORS, Case
from tests.layers.support import normal

pytestmark = pytest.mark.usefixtures("unchecked")
LONG = normal(2, 3, 20, 4)
MORE = [
    *(Case(jn.Activation(name), 5 * VECTORS) for name in (*NAMES, "softmax", "log_softmax")),
    *(
        Case(kind(4, 6, 3, stride=stride, dilation=dilation, groups=2, padding=padding), SEQUENCES)
        for kind in (jn.Conv1D, jn.ConvTranspose1D)
        for stride, dilation, padding in [
            (1, 2, "causal"),
            (2, 2, "same"),
            (4, 1, "valid"),
            (3, 1, (4, 0)),
        ]
    ),
    Case(jn.ConvTranspose2D(4, 2, (3, 2), stride=(1, 3), dilation=(2, 1)), IMAGES),
    Case(jn.Conv2D(4, 4, 3, stride=2, groups=4), IMAGES),
    Case(jn.MaxPool1D(17, stride=2), LONG),
    Case(jn.AvgPool1D(17, stride=3, padding="causal"), LONG),
    Case(jn.MaxPool1D(2, padding=3), SEQUENCES),
    Case(jn.AvgPool1D(2, padding=3), SEQUENCES),
    Case(jn.AvgPool2D((1, 3), stride=(2, 1), padding="same"), IMAGES),
    Case(jn.Sequential(jn.Conv1D(4, 3, 2, padding=2), jn.MaxPool1D(2), jn.GRU(3, 2)), SEQUENCES),
    Case(jn.Sequential(jn.ConvTranspose1D(4, 3, 3, stride=2), jn.GlobalAvgPool1D()), SEQUENCES),
    Case(jn.Sequential(jn.Conv2D(4, 3, 3, stride=2), jn.GlobalMaxPool2D()), IMAGES),
    Case(jn.EmbeddingBag(7, 4, "sum"), IDS),
    Case(jn.MultiHeadAttention(4, 2, bias=False), SEQUENCES),
    Case(jn.SinusoidalPositions(3), SEQUENCES[..., :3]),
    Case(jn.RNN(jn.RNNCell(4, 3, "relu")), SEQUENCES),
    Case(jn.RNN(jn.LSTMCell(4, 3)), SEQUENCES),
    Case(jn.LSTM(4, 3, layers=2, bidirectional=True), SEQUENCES),
    Case(jn.MLP([4, 5, 2], "gelu"), VECTORS),
    Case(jn.Standardize(4, inverse=True), VECTORS),
]


def named(cases):
    return [pytest.param(case, id=repr(case.layer)) for case in cases]


def round_trip(folder, case, x, masked):
    """Every axis but the features' is dynamic. Masked vectors hold NaN."""
    ids = x.dtype.kind == "i"
    axes = range(x.ndim if ids else x.ndim - 1)
    mask = np.ones(x.shape[: len(axes)], bool) if masked else None
    path = export(folder, case.layer, x, mask=mask, dynamic_axes=axes)
    onnx.checker.check_model(path, full_check=True)
    shape = [size + 1 + (axis == 0) if axis in axes else size for axis, size in enumerate(x.shape)]
    x, mask = np.resize(x, shape), ragged(shape[: len(axes)]) if masked else None
    if masked:
        if hasattr(case.layer, "is_ngram"):  # its file refuses a text that has only subwords
            mask &= case.layer.is_ngram(x, mask).any(-1, keepdims=True)
        x[~mask] = -5 if ids else np.nan
    assert_agrees(path, case.layer, x, mask)


@pytest.mark.slow
@pytest.mark.parametrize("case", named(CASES + MORE))
def test_with_a_mask_and_two_batch_axes(tmp_path, case):
    round_trip(tmp_path, case, case.x, masked=True)


@pytest.mark.slow
@pytest.mark.parametrize("case", named(CASES + MORE))
def test_without_a_mask(tmp_path, case):
    round_trip(tmp_path, case, case.x[0], masked=False)


@pytest.mark.slow
@pytest.mark.parametrize("case", named(CASES))
def test_one_example_of_a_fixed_size(tmp_path, case):
    x = case.x[0, 0]
    assert_agrees(export(tmp_path, case.layer, x, dynamic_axes=()), case.layer, x)


def test_a_sequence_model_takes_any_batch_and_length(tmp_path):
    model = jn.Sequential(jn.Embedding(7, 4), jn.GRU(4, 3), jn.GlobalMaxPool1D())
    round_trip(tmp_path, Case(model, IDS), IDS[0], masked=True)


def optimised(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.parent / "optimised.onnx")
    onnxruntime.InferenceSession(path, options)
    return operators(options.optimized_model_filepath)


def test_a_gelu_between_dense_layers_is_fused(tmp_path):
    assert "Erf" not in optimised(export(tmp_path, jn.MLP([4, 5, 2], "gelu"), VECTORS))


def test_a_convolutional_network_becomes_a_few_fused_operators(tmp_path):
    block = jn.BatchNorm(4), jn.Activation("relu"), jn.MaxPool2D(2)
    model = jn.Sequential(
        jn.Conv2D(3, 4, 3), *block, jn.Conv2D(4, 4, 3), *block, jn.Flatten(3), jn.Dense(16, 2)
    )
    path = export(tmp_path, model, np.zeros((1, 8, 8, 3)))
    assert_agrees(path, model, normal(5, 8, 8, 3))
    fused = optimised(path)
    assert fused == ["Transpose", *["FusedConv", "MaxPool"] * 2, "Transpose", "Reshape", "Gemm"]


def test_weights_are_stored_once_and_masks_not_at_all(tmp_path):
    block = jn.TransformerBlock(64, 2, causal=True)
    model, params = jn.Sequential(block, block), weights(block)[0]
    path = tmp_path / "tied.onnx"
    jn.interop.export_onnx(path, model, {"0": params, "1": params}, example=np.zeros((1, 900, 64)))
    assert 1 < path.stat().st_size / sum(a.nbytes for a in jax.tree.leaves(params)) < 1.1


@pytest.mark.parametrize("wrong", [-1, 7, 2**32 + 1])
def test_an_id_outside_the_table_gives_nan(tmp_path, wrong):
    model = jn.Embedding(7, 4)
    y = run(export(tmp_path, model, np.zeros(2, np.int64)), np.array([wrong, 6]))
    assert np.isnan(y[0]).all()
    assert_allclose(y[1], weights(model)[0]["table"][6])


@pytest.mark.slow
def test_a_bert_checkpoint(tmp_path):
    loaded, path = jn.interop.load_pretrained(bert.write(tmp_path / "bert")), tmp_path / "bert.onnx"
    given = {"example": [[0, 0]], "mask": [[True, True]], "dynamic_axes": (0, 1)}
    jn.interop.export_onnx(path, *loaded, **given)
    ids, lengths = np.arange(18).reshape(2, 9), np.array([9, 4])
    hidden = run(path, ids, np.arange(9) < lengths[:, None])
    for y, row, length in zip(hidden, ids, lengths, strict=True):
        assert_allclose(y[:length], bert.hidden_states(bert.new_tensors(), row[:length]), atol=1e-4)
