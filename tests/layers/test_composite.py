"""A user's layer made of layers works wherever ours do."""

import dataclasses
import gc
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxnets as jn
from tests.layers.cases import SEQUENCES, VECTORS
from tests.layers.composites import Gated, Siamese, Tagger
from tests.layers.support import KEY, assert_trees_close, random_params
from tests.support import Linear, Noisy

pytestmark = pytest.mark.usefixtures("_one_device")
IDS = np.array([[1, 2, 3], [4, 5, 6]])


def fit(model, data, **options):
    usual = {"loss": lambda a, b: (a - b) ** 2, "optimizer": optax.adam(0.05), "progress": False}
    return jn.fit(model, data, key=KEY, **usual | options)


def test_a_shared_child_has_one_set_of_parameters_and_both_gradients():
    model, (a, b) = Siamese(Linear(4, 2)), VECTORS
    params = model.init(KEY)
    weight = np.asarray(params["tower"]["weight"])
    assert_allclose(model.apply(params, (a, b)), (((a - b) @ weight) ** 2).sum(-1), rtol=1e-5)
    gradient = jax.grad(lambda p: model.apply(p, (a, b)).sum())(params)["tower"]["weight"]
    assert_allclose(gradient, 2 * (a - b).T @ (a - b) @ weight, rtol=1e-4)


def test_each_call_has_a_fresh_key_and_the_state_of_the_call_before():
    @dataclasses.dataclass(frozen=True)
    class Thrice(jn.Composite):
        parts: tuple

        def forward(self, run, x, mask):
            own = [jax.random.normal(run.key()) for _ in range(2)]
            return [*own, *(run(name, x) for name in ("parts_0", "parts_0", "parts_1"))]

    model = Thrice((Noisy(), Noisy()))
    y, state = model.apply_train(model.init(KEY), 0.0, key=KEY, state=model.init_state())
    assert len(set(map(float, y))) == 5
    assert [state[name]["calls"] for name in ("parts_0", "parts_1")] == [2, 1]


def test_its_own_arrays_and_noise():
    model = Gated(4)
    params, state = model.init(KEY), model.init_state()
    assert (sorted(params), sorted(state)) == (["dense", "gate", "norm"], ["norm", "passes"])
    expected = 0.5 * VECTORS @ params["dense"]["weight"] / np.sqrt(1 + 1e-5)
    assert_allclose(model.apply(params, VECTORS, state=state), expected, atol=1e-5)
    (y, new), (other, _) = (
        model.apply_train(params, VECTORS, key=jax.random.key(n), state=state) for n in (0, 1)
    )
    assert not np.allclose(y, other)
    assert (new["passes"], state["passes"]) == (1, 0)
    assert np.any(new["norm"]["mean"])


@pytest.mark.slow
def test_it_saves_pickles_predicts_and_shows_a_row_for_each_child(tmp_path):
    model = Siamese(jn.Sequential(body=Gated(4), squash=jax.nn.softplus))
    arrays, x = (random_params(model), model.init_state()), tuple(VECTORS)
    expected = model.apply(arrays[0], x, state=arrays[1])
    jn.save(tmp_path / "model", model, *arrays)
    loaded = jn.load(tmp_path / "model")
    assert loaded.model == model == pickle.loads(pickle.dumps(model))
    assert_allclose(jn.Predictor(*loaded)(x), expected, rtol=1e-5)
    paths = [line.split()[0] for line in jn.summary(model).splitlines()[2:-1]]
    assert paths == [f"tower{end}" for end in ("", "/body", "/body/dense", "/body/norm", "/squash")]


def test_it_trains_with_statistics():
    x = 3 + VECTORS.reshape(-1, 4)
    result = fit(Gated(4), (x, np.zeros_like(x)), epochs=40)
    assert result.history[-1]["loss"] < result.history[0]["loss"] / 2
    assert result.state["passes"] == 40


@pytest.mark.parametrize("wrong", [7, -1])
def test_ids_are_checked_however_deep_the_table_is(wrong):
    model = jn.Sequential(Tagger(jn.Embedding(7, 2), jn.Embedding(3, 2)), jn.Dense(2, 1))
    params, kinds, ids = model.init(KEY), IDS % 3, np.where(IDS == 5, wrong, IDS)
    predict, message = jn.Predictor(model, params), rf"Embedding\(7, 2\).* 0 to 6, got {wrong}"
    with pytest.raises(IndexError, match=message):
        predict(ids, kinds=kinds)
    with pytest.raises(IndexError, match=r"0 to 2, got 6|0 to 2, got 3"):
        predict(IDS, kinds=IDS)
    with pytest.raises(IndexError, match=message):
        fit(model, jn.Batch(ids, np.zeros((2, 3, 1)), keywords={"kinds": kinds}))
    expected = model.apply(params, IDS, kinds=kinds)[IDS != 5]
    assert_allclose(predict(ids, IDS != 5, kinds=kinds)[IDS != 5], expected, atol=1e-6)


@pytest.mark.slow
def test_checking_ids_takes_no_second_copy_of_the_weights():
    model = Tagger(jn.Embedding(1234, 2), jn.Embedding(3, 2))
    predict = jn.Predictor(model, jax.tree.map(np.array, model.init(KEY)))
    gc.collect()
    before = sum(array.shape == (1234, 2) for array in jax.live_arrays())
    predict(IDS, kinds=IDS % 3)
    assert sum(array.shape == (1234, 2) for array in jax.live_arrays()) == before + 1


@pytest.mark.parametrize("child", [jn.MLP([4, 4, 2], dropout=0.9), jn.BatchNorm(4)], ids=repr)
@pytest.mark.parametrize("held", [True, False], ids=["field", "closure"])
def test_a_plain_layer_around_one_that_trains_warns(child, held):
    @dataclasses.dataclass(frozen=True)
    class Wrapper(jn.Layer):
        inner: object

        def init(self, key):
            return child.init(key)

        def apply(self, params, x, *, mask=None, state=None):
            return child.apply(params, x, state=child.init_state())

    model = Wrapper(child if held else None)
    with pytest.warns(UserWarning, match=r"Wrapper trains with its apply.*jn\.Composite"):
        model.apply_train(model.init(KEY), VECTORS, key=KEY)


@pytest.mark.slow
def test_a_subclass_trains_what_it_predicts_with_dropout_and_all():
    class Positive(jn.MLP):
        def apply(self, params, x, **options):
            return jax.nn.softplus(super().apply(params, x, **options))

    model, x = Positive([4, 8, 1]), VECTORS.reshape(-1, 4)
    result = fit(model, (x, np.full((6, 1), 0.5)), epochs=100)
    assert_allclose(model.apply(result.params, x), 0.5, atol=0.02)
    noisy, plain = (kind([4, 8, 1], dropout=0.5) for kind in (Positive, jn.MLP))
    params = plain.init(KEY)
    expected = jax.nn.softplus(plain.apply_train(params, x, key=KEY)[0])
    assert_allclose(noisy.apply_train(params, x, key=KEY)[0], expected, rtol=1e-6)


def test_containers_pass_a_keyword_to_the_children_that_take_it():
    attention, dense = jn.MultiHeadAttention(4, 2), jn.Dense(4, 4)
    model = jn.Sequential(dense, jn.Residual(jn.Parallel(attention)), lambda x, gain=1: gain * x)
    params, segments = random_params(model), np.broadcast_to(np.arange(6) // 3, (2, 3, 6))
    h = dense.apply(params["0"], SEQUENCES)
    halves = [attention.apply(params["1"]["0"]["0"], part) for part in jnp.split(h, 2, -2)]
    expected, given = 2 * (h + jnp.concatenate(halves, -2)), {"segments": segments, "gain": 2}
    assert_trees_close(model.apply(params, SEQUENCES, **given), expected)
    assert_trees_close(model.apply_train(params, SEQUENCES, key=KEY, **given)[0], expected)
    predict, gains = jn.Predictor(model, params), np.float32([2, 2])
    assert_trees_close(predict(SEQUENCES, segments=segments, gain=gains), expected)
    [streamed] = predict(iter([SEQUENCES]), segments=iter([segments]), gain=gains)
    assert_trees_close(streamed, expected)
    for call in (
        lambda **k: model.apply(params, SEQUENCES, **k),
        lambda **k: predict(SEQUENCES, **k),
    ):
        with pytest.raises(TypeError, match=r"expected keywords among .*segments.*, got segmnets"):
            call(segmnets=segments)


@pytest.mark.parametrize(
    ("merge", "oracle"),
    [
        ("concat", lambda a, b: np.concatenate([a, b], -1)),
        ("add", np.add),
        ("multiply", np.multiply),
        (None, lambda a, b: (a, b)),
    ],
)
def test_parallel(merge, oracle):
    model = jn.Parallel(Linear(4, 2), Linear(4, 2), merge=merge)
    params = model.init(KEY)
    expected = oracle(*(VECTORS @ np.asarray(weight) for weight in jax.tree.leaves(params)))
    assert_trees_close(model.apply(params, VECTORS), expected)


def test_a_shortcut_may_change_the_shape():
    model = jn.Residual(Linear(4, 2), shortcut=Linear(4, 2))
    params = model.init(KEY)
    expected = VECTORS @ (params["0"]["weight"] + params["shortcut"]["weight"])
    assert_trees_close(model.apply(params, VECTORS), expected)


def test_names_keep_their_order_and_slices_take_the_whole_parameters(tmp_path):
    model = jn.Sequential(z=Linear(4, 3), a=jn.BatchNorm(3), m=jn.Dense(3, 2))
    params, state = jax.jit(model.init)(KEY), model.init_state()  # which sorts the keys
    hidden = model[:2].apply(params, VECTORS, state=state)
    assert_allclose(hidden, VECTORS @ params["z"]["weight"], atol=1e-4)
    whole = model.apply(params, VECTORS, state=state)
    assert_array_equal(model[2:].apply({"m": params["m"]}, hidden), whole)
    assert (len(model), model["a"], model[-1]) == (3, jn.BatchNorm(3), jn.Dense(3, 2))
    jn.save(tmp_path / "part", model[1:], params, state)
    assert_allclose(jn.Predictor(*jn.load(tmp_path / "part"))(hidden), whole, atol=1e-4)


def test_pytrees_go_in_and_come_out():
    heads = jn.Parallel(Linear(8, 1), Linear(8, 2), merge=None)
    model = jn.Sequential(lambda x: jnp.concatenate([x["a"], x["b"]], -1), heads)
    x = dict(zip("ab", VECTORS, strict=True))
    y = np.ones((3, 1), np.float32), np.zeros((3, 2), np.float32)

    def loss(outputs, y):
        return sum(((a - b) ** 2).sum(-1) for a, b in zip(outputs, y, strict=True))

    result = fit(model, (x, y), loss=loss, epochs=200, validation=(x, y))
    assert_trees_close(jn.Predictor(model, result.params)(x), y, 0.01)


def test_a_function_is_saved_once_it_is_registered(tmp_path):
    def doubled(x):
        return 2 * x

    model, path = jn.Sequential(doubled), tmp_path / "model"
    with pytest.raises(TypeError, match=r"doubled is not registered.*@jn\.register"):
        jn.save(path, model, model.init(KEY))
    jn.register(doubled)
    jn.save(path, model, model.init(KEY))
    assert_array_equal(jn.Predictor(*jn.load(path))(VECTORS), 2 * VECTORS)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (jn.Residual(Linear(4, 2)), "pass a projection as shortcut="),
        (jn.Residual(Linear(4, 2), shortcut=Linear(4, 3)), r"shortcut's shape \(2, 3, 3\)"),
        (jn.Parallel(Linear(4, 2), Linear(4, 3), merge="add"), "can add, got shapes"),
        (Siamese(None), r"the name of a child, one of \[\], got 'tower'"),
    ],
)
def test_mistakes(model, message):
    with pytest.raises(ValueError, match=message):
        model.apply(model.init(KEY), VECTORS)
