"""What `export_onnx` takes, checks and refuses."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import jaxnets as jn
from jaxnets._errors import InputError
from jaxnets.interop._onnx import check
from jaxnets.interop._onnx.graph import Graph
from tests import support
from tests.interop.onnx.support import Own, assert_agrees, export, run, weights
from tests.layers.support import normal

DENSE, ROWS, SEQUENCES = jn.Dense(4, 2), np.zeros((2, 4)), np.zeros((2, 6, 4))
SCALES = {123: 2}


def refused(folder, match, *arguments, **options):
    """With one line, and leaving the older file alone."""
    (path := folder / "model.onnx").write_bytes(b"older")
    with pytest.raises(InputError, match=match) as caught:
        export(folder, *arguments, **options)
    assert "\n" not in str(caught.value)
    assert (list(folder.iterdir()), path.read_bytes()) == ([path], b"older")


def plant(monkeypatch, kind, fault):
    """Makes the exporter write `fault(op, *inputs)` for each operator of this kind."""
    op = Graph.op

    def faulty(g, name, *inputs, **attributes):
        if name != kind:
            return op(g, name, *inputs, **attributes)
        return fault(lambda *a: op(g, *a), *inputs)

    monkeypatch.setattr(Graph, "op", faulty)


def test_the_file_names_its_axes_and_their_bounds(tmp_path, unchecked):
    model = jn.Sequential(jn.MaxPool1D(3), jn.LearnedPositions(5, 4))
    options = {"dynamic_axes": {0: "rows", -2: "time"}, "metadata": {"unit": "K"}}
    file = onnx.load(export(tmp_path, model, SEQUENCES, **options))
    shape = file.graph.input[0].type.tensor_type.shape
    assert [size.dim_param or size.dim_value for size in shape.dim] == ["rows", "time", 4]
    metadata = {entry.key: entry.value for entry in file.metadata_props}
    assert json.loads(metadata["sizes"]) == {"rows": [1, None], "time": [3, 17]}
    assert (metadata["unit"], file.ir_version, file.opset_import[0].version) == ("K", 8, 17)


def test_the_check_finds_an_error_of_2e_4(tmp_path, monkeypatch):
    plant(monkeypatch, "Tanh", lambda op, x: op("Add", op("Tanh", x), np.float32(2e-4)))
    refused(tmp_path, "not kept: for the example, ONNX Runtime gives", jn.Activation("tanh"), ROWS)


def test_the_check_finds_what_zeros_would_hide(tmp_path, monkeypatch):
    plant(monkeypatch, "Tanh", lambda op, x: op("Sin", x))
    refused(tmp_path, r"random input of shape \(2, 4\)", jn.Activation("tanh"), ROWS)


def test_the_check_finds_an_ignored_mask(tmp_path, monkeypatch):
    plant(monkeypatch, "Where", lambda op, mask, x, zero: op("Identity", x))
    refused(tmp_path, "random input", DENSE, SEQUENCES, mask=np.ones((2, 6), bool))


def test_the_check_finds_a_frozen_size(tmp_path, monkeypatch):
    monkeypatch.setattr(Graph, "_size", lambda g, leaf: np.array([6], np.int64))
    refused(tmp_path, r"shape \(1, 1, 4\)", jn.GlobalAvgPool1D(), SEQUENCES, dynamic_axes=(0, 1))


def test_the_check_finds_an_invalid_graph(tmp_path, monkeypatch):
    plant(monkeypatch, "Tanh", lambda op, x: op("Tanh", x, x))
    refused(tmp_path, "failed its check", jn.Activation("tanh"), ROWS)


@pytest.mark.parametrize(
    ("function", "where"),
    [
        (lambda x, w: x if x.shape[0] < 300 else -x, r"\(300, 4\)"),
        (lambda x, w: x if x.shape[0] == 1 else -x, r"\(1, 4\)"),
        (lambda x, w: jnp.pad(x, 1) if x.shape[0] % 2 else x, "the example"),
        (lambda x, w: -x if x.shape[0] == 16 else x, r"\(16, 4\)"),
        (lambda x, w: x if x.shape != (512, 4) else -x, r"\(512, 4\)"),
        (lambda x, w: x * (3 if x.shape[0] in {24, 48} else 2) / x.shape[0], r"\(24, 4\)"),
        (lambda x, w: x.cumsum(int(x.shape[0] == 7)), r"\(7, 4\)"),
        (lambda x, w: x if x.shape[0] // 3 != np.int8(7) else -x, r"\(21, 4\)"),
        (lambda x, w: x if x.shape[0] % 16 else -x, r"\(16, 4\)"),
        (lambda x, w: -x if x.shape[0] == 999 else x, r"\(999, 4\)"),
        (lambda x, w: -x if x.size == 4 * 777 else x, r"\(777, 4\)"),
        (lambda x, w: x if x.shape[0] % 333 else -x, r"\(333, 4\)"),
        (lambda x, w: -x if x.shape[0] in {555, 556} else x, r"\(55[56], 4\)"),
        (lambda x, w: x * SCALES.get(x.shape[0], 1), r"\(123, 4\)"),
    ],
)
def test_a_layer_that_branches_on_a_dynamic_size_is_refused(tmp_path, function, where):
    refused(tmp_path, f"{where}.*leave that axis out", Own(function), ROWS)


def test_a_layer_that_compares_two_dynamic_sizes_is_refused(tmp_path):
    square = Own(lambda x, w: -x if x.shape[0] == x.shape[1] + 5 else x)
    refused(tmp_path, r"\(11, 6, 4\).*leave that axis out", square, SEQUENCES, dynamic_axes=(0, 1))


def test_a_layer_that_tests_two_sizes_together_is_refused(tmp_path):
    both = Own(lambda x, w: -x if x.shape[0] == 3 and x.shape[1] == 16 else x)
    refused(tmp_path, r"\(3, 16, 4\).*leave that axis out", both, SEQUENCES, dynamic_axes=(0, 1))


def tried_sizes(folder, monkeypatch, function):
    tried, random_inputs = [], check._random_inputs

    def recording(spec, sizes, vocabularies):
        assert np.prod(list(sizes.values())) < 10**4, sizes
        tried.append(tuple(sizes.values()))
        return random_inputs(spec, sizes, vocabularies)

    monkeypatch.setattr(check, "_random_inputs", recording)
    export(folder, Own(function), SEQUENCES, dynamic_axes=(0, 1))
    return tried


def test_the_sizes_that_jax_compares_for_itself_are_not_tried(tmp_path, monkeypatch):
    def add(x, w):
        assert x.shape[1] <= 777
        return x + jnp.ones((777, 4))[None, : x.shape[1]]

    assert 777 not in {length for _, length in tried_sizes(tmp_path, monkeypatch, add)}


def test_a_size_that_would_exhaust_the_memory_is_not_tried(tmp_path, monkeypatch):
    def pairs(x, w):
        return jnp.abs(x @ x.mT) if x.shape[1] in (99, 99_999) else jnp.abs(-x @ x.mT)

    assert (2, 99) in tried_sizes(tmp_path, monkeypatch, pairs)


def test_a_special_size_that_is_too_large_to_try_is_refused(tmp_path):
    pairs = Own(lambda x, w: -x @ x.mT if x.shape[1] == 99_999 else x @ x.mT)
    refused(tmp_path, "is 99,999, which is too large", pairs, SEQUENCES, dynamic_axes=(0, 1))


def test_a_file_refuses_the_sizes_that_it_was_not_traced_for(tmp_path):
    model = Own(lambda x, w: x.sum(1) if x.shape[1] <= 8 or x.shape[1] <= 20 else -x.sum(1))
    path = export(tmp_path, model, SEQUENCES, dynamic_axes=(0, 1))
    assert_agrees(path, model, normal(3, 8, 4))
    assert run(path, normal(0, 8, 4)).shape == (0, 4)
    for length, need in (21, "8 >= length"), (0, "length >= 1"):
        with pytest.raises(Exception, match=f"this model needs {need}"):
            run(path, normal(3, length, 4))


def test_a_file_refuses_a_mask_of_another_size(tmp_path):
    path = export(tmp_path, DENSE, SEQUENCES, mask=np.ones((2, 6), bool), dynamic_axes=(0, 1))
    with pytest.raises(Exception, match="x and mask need the same length"):
        run(path, normal(2, 6, 4), np.ones((2, 1), bool))


def test_a_layer_may_single_out_a_size_if_the_result_is_the_same(tmp_path):
    model = Own(lambda x, w: x + x if x.shape[0] in (0, 16) else 2 * x)
    assert_agrees(export(tmp_path, model, ROWS), model, normal(16, 4))


def test_a_layer_that_takes_only_multiples_of_a_size(tmp_path, monkeypatch):
    pairs = Own(lambda x, w: x.reshape(x.shape[0] // 2, 8) / x.shape[0])
    assert_agrees(export(tmp_path, pairs, ROWS), pairs, normal(6, 4))
    refused(tmp_path, r"cannot export Own\(\): cannot reshape", pairs, np.zeros((3, 4)))
    monkeypatch.setattr(Graph, "_size", lambda g, leaf: np.array([2], np.int64))
    refused(tmp_path, r"shape \(4, 4\)", pairs, ROWS)


def test_a_layer_may_assert_a_bound(tmp_path):
    def short(x, w):
        assert x.shape[0] <= 3
        return x @ w

    assert_agrees(export(tmp_path, Own(short), ROWS), Own(short), normal(3, 4))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w: jnp.sort(x), "it uses the operation sort"),
        (lambda x, w: jax.lax.map(jnp.sort, x), "it uses the operation sort"),
        (lambda x, w: x.astype(jnp.bfloat16).astype(x.dtype), "it computes in bfloat16"),
        (lambda x, w: np.tanh(x), "The numpy.ndarray conversion"),
        (lambda x, w: jnp.stack(list(x)), ".*leave that axis out of dynamic_axes"),
    ],
)
def test_an_error_names_the_layer(tmp_path, function, reason):
    model = jn.Sequential(jn.Dense(4, 4), jn.Residual(jn.LayerNorm(4), Own(function)), DENSE)
    refused(tmp_path, rf"cannot export Own\(\) \(layer 1/1 of the model\): {reason}", model, ROWS)


@pytest.mark.parametrize(
    ("model", "example", "options", "match"),
    [
        (DENSE, ROWS, {"dynamic_axes": (0, 1)}, r"Dense\(4, 2\): expected input.*leave that axis"),
        (DENSE, ROWS, {"dynamic_axes": (2,)}, "dynamic_axes: expected distinct axes"),
        (DENSE, ROWS, {"dynamic_axes": (0, -2)}, "dynamic_axes: expected distinct axes"),
        (DENSE, ROWS, {"dynamic_axes": 0}, r"such as \(0,\), got 0"),
        (DENSE, ROWS, {"dynamic_axes": {0: "a b"}}, "expected distinct names"),
        (DENSE, ROWS, {"mask": np.ones(2)}, "mask: expected booleans"),
        (DENSE, ROWS, {"mask": np.ones(3, bool)}, "mask: expected booleans"),
        (DENSE, ROWS, {"metadata": {"classes": [1]}}, "metadata: expected strings"),
        (DENSE, ROWS[:, :3], {}, r"expected input of shape \(..., 4\), got \(2, 3\)$"),
        (DENSE, ROWS[:0], {}, "example: expected some real numbers"),
        (DENSE, "text", {}, "example: expected arrays of numbers"),
        (DENSE, ROWS + np.nan, {}, "gives NaN for the example"),
        (jn.Embedding(7, 4), [[9]], {}, "example: .*expected ids from 0 to 6"),
        (Own(lambda x, w: None), ROWS, {}, "expected it to give arrays, got None"),
    ],
)
def test_a_mistake_is_one_line(tmp_path, model, example, options, match):
    refused(tmp_path, match, model, example, **options)


def test_missing_state(tmp_path):
    model = jn.Sequential(DENSE, jn.BatchNorm(2))
    with pytest.raises(InputError, match=r"BatchNorm\(2\) \(layer 1 .*state=model.init_state"):
        jn.interop.export_onnx(tmp_path / "a.onnx", model, weights(model)[0], example=ROWS)


def test_a_model_over_2_gb(tmp_path):
    model, table = jn.Embedding(2**20, 640), np.broadcast_to(np.float32(1), (2**20, 640))
    with pytest.raises(InputError, match=r"2\.5 GB of weights"):
        jn.interop.export_onnx(tmp_path / "a.onnx", model, {"table": table}, example=[[0]])


@pytest.mark.parametrize("name", ["onnx", "onnxruntime"])
def test_a_missing_library(tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    refused(tmp_path, f"needs {name}, from the extra `onnx`", DENSE, ROWS)


def test_a_bfloat16_model_becomes_float32(tmp_path):
    model = jn.Sequential(jn.Embedding(7, 4, dtype="bfloat16"), DENSE)
    params = jax.tree.map(lambda a: a.astype(jnp.bfloat16), weights(model)[0])
    params["0"] = weights(model)[0]["0"]
    ids = np.array([[1, 6, 3]], np.uint8)
    jn.interop.export_onnx(tmp_path / "a.onnx", model, params, example=ids)
    wide = jax.tree.map(np.float32, params)
    expected = wide["0"]["table"][ids] @ wide["1"]["weight"] + wide["1"]["bias"]
    assert_allclose(run(tmp_path / "a.onnx", ids), expected, atol=1e-6)
    assert model.layers[0].dtype == "bfloat16"


def test_bfloat16_patches_become_float32(tmp_path):
    model, x = jn.Patches(3, 4, 2), normal(2, 4, 4, 3)
    params, narrow = weights(model)[0], jn.Patches(3, 4, 2, dtype="bfloat16")
    jn.interop.export_onnx(tmp_path / "a.onnx", narrow, params, example=x)
    assert_allclose(run(tmp_path / "a.onnx", x), model.apply(params, x), atol=1e-5)


def test_a_float64_model_stays_float64(tmp_path):
    model, x = jn.MLP([4, 3, 2], "tanh"), np.random.default_rng(0).random((5, 4))
    params = jax.tree.map(lambda a: a.astype(float) / 3, weights(model)[0])
    jn.interop.export_onnx(tmp_path / "a.onnx", model, params, example=np.float32(x))
    first, last = params["0"], params["2"]
    expected = np.tanh(x @ first["weight"] + first["bias"]) @ last["weight"] + last["bias"]
    assert_allclose(run(tmp_path / "a.onnx", x), expected, atol=1e-12, rtol=0)


def test_a_float64_operator_that_the_runtime_lacks(tmp_path):
    model = jn.Conv1D(4, 2, 3)
    params = jax.tree.map(np.float64, weights(model)[0])
    with pytest.raises(InputError, match=r"Conv.*convert the weights to float32"):
        jn.interop.export_onnx(tmp_path / "a.onnx", model, params, example=SEQUENCES)


def test_the_check_keeps_to_the_domain_of_the_example(tmp_path):
    model = Own(lambda x, w: jnp.log(x) @ w)
    assert_agrees(export(tmp_path, model, ROWS + 1e-9), model, np.exp(normal(3, 4)))


@pytest.mark.slow
def test_onnx_runtime_does_not_start_its_telemetry(tmp_path, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    code = "import jaxnets as jn, numpy as np; x = np.zeros((2, 1), 'f4')\n"
    code += "jn.interop.export_onnx('a.onnx', jn.Activation('relu'), {}, example=x)"
    done = support.run([sys.executable, "-c", code], tmp_path)
    assert done.returncode == 0, done.stderr
    assert not list(tmp_path.rglob(".onnxruntime"))  # where it keeps its events, and the user's id
