import dataclasses
import json
import os
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

import jaxnets as jn
from jaxnets.layers._dense import Bias
from tests.support import FIXTURES, Linear

VERSION_1 = FIXTURES / "model_v1.safetensors"
MODEL = Bias(2)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_a_version_1_file_still_opens():
    """The file is never regenerated: it stands for those that users have."""
    checkpoint = jn.load(VERSION_1)
    model, params, state = checkpoint
    assert model == jn.Sequential(jn.EmbeddingBag(3, 2, "idf"), Bias(2))
    assert params["0"]["table"].tolist() == [[1, 2], [3, 4], [5, 6]]
    assert checkpoint.metadata == {"note": "version 1"}
    # IDF weights 3 and 4 scale to 0.6 and 0.8, and the bias is [10, 20].
    assert_allclose(model.apply(params, np.int32([0, 2]), state=state), [14.6, 26], rtol=1e-6)
    extras = state["extras"]
    assert jax.random.key_data(extras.pop("key")).tolist() == [0, 7]
    assert extras["a/b"].dtype == jnp.bfloat16
    assert extras.pop("a/b").tolist() == [1.5]
    assert extras == {"plain": [1, (2.5, None, True), {}]}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "count"), [("layers_v1", 38), ("encoder_layers_v1", 5)])
def test_every_saved_layer_still_opens_and_gives_its_outputs(name, count):
    """A renamed setting or parameter, or weights read in another order, would fail here."""
    layers, params, stored = jn.load(FIXTURES / f"{name}.safetensors")
    assert len(layers.layers) == count
    for layer, own, (state, x, y) in zip(
        layers.layers, params["each"], stored["each"], strict=True
    ):
        actual = jax.jit(layer.apply)(own, x, state=state)
        assert_allclose(actual, y, rtol=1e-4, atol=1e-5, err_msg=repr(layer))


@pytest.mark.parametrize(
    "array",
    [
        np.array([0.1, -0.0, np.inf, np.nan], jnp.bfloat16),
        np.float16(0.1),
        np.array(3, np.int8),
        np.array([True, False]),
        np.zeros((0, 3), np.float32),
        np.arange(6, dtype=np.float32).reshape(2, 3).T,
        np.array([2**60 + 1]),
        np.array([0.1]),
    ],
    ids=lambda a: f"{a.dtype}{list(a.shape)}",
)
def test_arrays_come_back_bit_for_bit(array, path):
    jn.save(path, MODEL, {"a": array})
    loaded = np.asarray(jn.load(path).params["a"])
    assert (loaded.dtype, loaded.shape) == (array.dtype, array.shape)
    assert loaded.tobytes() == array.tobytes()


def test_structure_and_python_scalars_come_back(path):
    tree = {"z": {}, "": {"empty": {}}, "é": [1, (2.0, True, None), (), float("inf")]}
    jn.save(path, MODEL, tree, metadata={"note": ["é"]})
    loaded = jn.load(path)
    assert repr(loaded.params) == repr(tree)
    assert (loaded.state, loaded.metadata) == ({}, {"note": ["é"]})


def test_keys_with_slashes_do_not_collide(path):
    tree = {"a/b": np.int32(1), "a": {"b": np.int32(2)}, "a%2Fb": np.int32(3)}
    jn.save(path, MODEL, tree)
    assert jax.tree.map(int, jn.load(path).params) == tree


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_prng_keys_come_back(impl, path):
    keys = jax.random.split(jax.random.key(5, impl=impl))
    jn.save(path, MODEL, {}, {"keys": keys})
    loaded = jn.load(path).state["keys"]
    assert loaded.dtype == keys.dtype
    assert_array_equal(jax.random.key_data(loaded), jax.random.key_data(keys))


@pytest.mark.parametrize(
    "leaf", ["text", {1: 2}, np.ones(1, jnp.float8_e4m3fn), np.ones(1, complex), np.array(["a"])]
)
def test_what_could_not_be_loaded_is_not_saved(leaf, path):
    with pytest.raises(TypeError, match="cannot save params/a"):
        jn.save(path, MODEL, {"a": leaf})
    assert not path.exists()


def test_a_file_cut_anywhere_is_refused(path):
    data = VERSION_1.read_bytes()
    for size in [*range(0, len(data), 37), len(data) - 1]:
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match=r"model.safetensors: it is truncated"):
            jn.load(path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pickle.dumps({"weights": [1.0] * 9}), "not a jaxnets model"),
        (safetensors.numpy.save({"w": np.ones(2)}), "jn.save did not write it"),
        (safetensors.numpy.save({"w": np.ones(2)}, {"jaxnets": "[]"}), "damaged"),
    ],
    ids=["pickle", "safetensors", "header"],
)
def test_foreign_files_are_refused(data, message, path):
    path.write_bytes(data)
    with pytest.raises(ValueError, match=message):
        jn.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 3}, "format 3.*upgrade jaxnets"),
        ({"model": {"layer": "jaxnets.Future", "settings": {}}}, "no layer jaxnets.Future"),
        ({"model": {"layer": "Theirs", "settings": {}}}, "Theirs is not registered"),
        ({"model": {"layer": "jaxnets.Bias", "settings": {"features": 1, "new": 1}}}, r"\(new\)"),
        ({"params": {"array": "absent"}}, "damaged"),
    ],
)
def test_headers_that_this_release_cannot_serve(change, message, path):
    with safetensors.safe_open(VERSION_1, "numpy") as file:
        header = json.loads(file.metadata()["jaxnets"]) | change
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    safetensors.numpy.save_file(tensors, path, {"jaxnets": json.dumps(header)})
    with pytest.raises(ValueError, match=message):
        jn.load(path)


def test_a_missing_file_and_a_folder(path):
    with pytest.raises(FileNotFoundError):
        jn.load(path)
    with pytest.raises(ValueError, match="is a folder"):
        jn.load(path.parent)


@pytest.mark.parametrize("fault", [KeyboardInterrupt, OSError])
def test_a_failed_save_leaves_the_old_file_and_nothing_else(fault, path, monkeypatch):
    def fail(descriptor):
        raise fault

    jn.save(path, MODEL, {"a": 1})
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(fault):
        jn.save(path, MODEL, {"a": 2})
    assert jn.load(path).params == {"a": 1}
    assert list(path.parent.iterdir()) == [path]


def test_an_unregistered_layer_is_refused_when_saving(path):
    class Stranger(Linear):
        pass

    with pytest.raises(ValueError, match=r"Stranger is not registered.*@jn.register"):
        jn.save(path, jn.Sequential(Stranger(1, 1)), {})
    with pytest.raises(TypeError, match=r"subclasses jn\.Layer"):
        jn.register(dict)


def test_a_users_layer_keeps_its_settings(path):
    @jn.register
    @dataclasses.dataclass(frozen=True)
    class Block(Linear):
        parts: tuple = ()

    model = Block(np.int64(2), 3, parts=((1, 0.5), None, Bias(3)))
    jn.save(path, model, {})
    assert jn.load(path).model == model


def test_a_layer_that_would_load_as_its_namesake_is_refused(path):
    namesake = type("Linear", (Linear,), {"__module__": "elsewhere"})
    with pytest.raises(ValueError, match=r"elsewhere.Linear: it would load as tests.support"):
        jn.save(path, namesake(1, 1), {})


def test_a_layer_that_its_fields_do_not_rebuild_is_refused(path):
    @jn.register
    @dataclasses.dataclass(frozen=True)
    class Doubled(Linear):
        def __post_init__(self):
            object.__setattr__(self, "outputs", 2 * self.outputs)

    @jn.register
    @dataclasses.dataclass(frozen=True)
    class Square(Linear):
        def __init__(self, size):
            super().__init__(size, size)

    for model in (Doubled(1, 1), Square(2)):
        with pytest.raises(TypeError, match="init=False"):
            jn.save(path, model, {})
