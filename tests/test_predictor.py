import concurrent.futures
import copy
import dataclasses
import functools
import multiprocessing
import pickle
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import jaxnets as jn
from jaxnets.predictor import _batched, _chunks
from tests.kernels.cases import assert_close, normal
from tests.support import compilations, needs_native, run

MODEL = jn.MLP([5, 8, 3], "tanh")
PARAMS = {
    "0": {"weight": normal((5, 8), 1) / 2, "bias": normal(8, 2)},
    "1": {},
    "2": {"weight": normal((8, 3), 3) / 2, "bias": normal(3, 4)},
}
X = normal((1000, 5))
ONE = jax.devices()[:1]
# The kernel on NumPy's memory; compiled chunks on one device; and on three.
ROUTES = {
    "direct": (MODEL, PARAMS, ONE),
    "chunks": (jn.Sequential(MODEL, jnp.flip, jnp.flip), {"0": PARAMS, "1": {}, "2": {}}, ONE),
    "devices": (MODEL, PARAMS, jax.devices("cpu")[:3]),
}


def expected(x):
    hidden = np.tanh(np.asarray(x, float) @ PARAMS["0"]["weight"] + PARAMS["0"]["bias"])
    return hidden @ PARAMS["2"]["weight"] + PARAMS["2"]["bias"]


@pytest.fixture(params=ROUTES, scope="module")
def predict(request):
    model, params, devices = ROUTES[request.param]
    return jn.Predictor(model, params, devices=devices, chunk_size=48)


@pytest.mark.parametrize("rows", [0, 1, 2, 47, 48, 49, 1000])
def test_any_number_of_rows(predict, rows):
    y = predict(X[:rows])
    assert (type(y), y.dtype, y.flags.writeable) == (np.ndarray, np.float32, True)
    assert_close(y, expected(X[:rows]))


def test_rows_as_they_come(predict):
    unaligned = np.frombuffer(b"." + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    forms = X.astype(float), X.astype(">f4"), np.asfortranarray(X), X[::-3], X.tolist(), unaligned
    for x in (*forms, X.astype(np.float16), X.astype(jnp.bfloat16), (X * 3).astype(int), X > 0):
        y = predict(x)
        assert y.dtype == np.float32
        assert_close(y, expected(x))


def test_a_list_of_rows_is_not_taken_for_columns(predict):
    for rows in list(X[:5]), tuple(X[:7]), [tuple(row) for row in X[:5].tolist()]:
        assert_close(predict(rows), expected(rows))
    with pytest.raises(ValueError, match=r"one shape, got shapes \[\(2, 5\), \(3, 5\)\]"):
        predict([X[:2], X[:3]])


def test_a_nan_stays_in_its_row(predict):
    x = X[:50].copy()
    x[[7, -1], 2] = np.nan
    assert_close(predict(x), expected(x))


def test_memory_maps_and_out(predict, tmp_path):
    np.save(tmp_path / "x.npy", X.astype(float))
    out = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", np.float32, (1000, 3))
    assert predict(np.load(tmp_path / "x.npy", mmap_mode="r"), out=out) is out
    out.flush()
    assert_close(np.load(tmp_path / "y.npy"), expected(X))
    assert_close(predict(X, out=np.empty((3, 1000)).T), expected(X), "float32")


@pytest.mark.parametrize(
    "place",
    [lambda x: x[:, 2:], lambda x: x[::-1, :3], lambda x: x.ravel()[2000:].reshape(-1, 3)],
)
def test_out_may_overlap_the_input(predict, place):
    x = X.copy()
    assert_close(predict(x, out=place(x)), expected(X))


def test_out_may_overlap_part_of_a_lone_row():
    weight, room = normal((256, 256), 1) / 16, normal((2, 512))
    x, out = room[:1, :256], room[:1, 128:384]
    exact = x.astype(float) @ weight
    predict = jn.Predictor(jn.Dense(256, 256, bias=False), {"weight": weight}, devices=ONE)
    assert_close(predict(x, out=out), exact)


def test_an_iterator_is_lazy(predict):
    batches = iter(np.split(X, [0, 1, 300]))
    results = predict(batches)
    assert [len(next(results)), len(next(results)), len(next(batches))] == [0, 1, 299]
    assert_close(next(results), expected(X[300:]))
    assert_close(predict(iter(np.split(X, 4)), out=np.empty((1000, 3), "f")), expected(X))
    for rows, fault in (999, "1000 rows or more, got 999"), (1001, "1000 rows.*got 1001"):
        with pytest.raises(ValueError, match=fault):
            predict(iter([X]), out=np.empty((rows, 3)))


def test_several_threads(predict):
    inputs = [X[n : 3 * n] for n in range(200)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for x, y in zip(inputs, pool.map(predict, inputs), strict=True):
            assert_close(y, expected(x))


def test_mistakes(predict):
    read_only = np.broadcast_to(np.float32(0), (1000, 3))
    for given_, kind, message in [
        ({"x": X[:, :4]}, ValueError, r"(?s)\(\.\.\., 5\), got \(4,\).*\(1000, 4\)"),
        ({"x": X[0]}, ValueError, r"(?s)\(\.\.\., 5\), got \(\).*one row"),
        ({"x": 1.0}, ValueError, r"x: expected an array with rows along axis 0, got shape \(\)"),
        ({"x": [[1, 2], [3]]}, ValueError, r"one shape, got shapes \[\(1,\), \(2,\)\]"),
        ({"x": X.astype(str)}, TypeError, "expected arrays of numbers"),
        ({"x": object()}, TypeError, r"got object of .*iter\(batches\)"),
        ({"x": X.astype(complex)}, TypeError, "expected real numbers"),
        ({"x": X, "mask": X[1:, 0] > 0}, ValueError, r"mask: expected shape \(1000,\).*\(999,\)"),
        ({"x": X, "out": np.empty((999, 3))}, ValueError, r"out: .*\(1000, 3\), got \(999, 3\)"),
        ({"x": X, "out": np.empty((1000, 3), int)}, TypeError, "out: .*can hold float32"),
        ({"x": X, "out": read_only}, TypeError, "out: expected a writable"),
    ]:
        with pytest.raises(kind, match=message):
            predict(**given_)


def test_wrong_settings():
    for name, value in {"precision": "high", "chunk_size": 0, "devices": []}.items():
        with pytest.raises(ValueError, match=f"{name}: expected"):
            jn.Predictor(MODEL, PARAMS, **{name: value})
    with pytest.raises(TypeError, match=r"Predictor\(\*checkpoint\)"):
        jn.Predictor(jn.Checkpoint(MODEL, PARAMS), None)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["chunks", "devices"])
def test_a_thousand_sizes_compile_a_dozen_programs_and_warmup_leaves_none(route):
    model, params, devices = ROUTES[route]
    random = np.random.default_rng(0)
    x, sizes = normal((70_000, 5)), np.geomspace(1, 70_000, 1000).astype(int)
    predict = jn.Predictor(model, params, devices=devices)
    with compilations() as ahead:
        predict.warmup()
    assert 1 < len(ahead) <= 12
    with compilations() as later:
        for rows in random.permutation(sizes):
            predict(x[:rows])
        if route == "chunks":
            predict(jax.device_put(x[:1234]))
    assert later == []


def test_warmup_takes_a_row_or_a_batch_and_asks_for_one_if_it_must():
    lstm = jn.LSTM(5, 2)
    predict = jn.Predictor(lstm, lstm.init(jax.random.key(0)), devices=ONE, chunk_size=1)
    with pytest.raises(TypeError, match="expected an example"):
        predict.warmup()
    both = jn.Sequential(jn.Dense(5, 5), lstm)
    with pytest.raises(ValueError, match="pass an example"):
        jn.Predictor(both, both.init(jax.random.key(0))).warmup()
    predict.warmup(X[:7], X[:7, 0] > 0)
    with compilations() as later:
        predict.warmup(X[None, :7], X[None, :7, 0] > 0)
        predict(X[:21].reshape(3, 7, 5), np.ones((3, 7), bool))
    assert later == []


@pytest.mark.slow
@given(st.integers(0, 100_000), st.integers(1, 70_000), st.integers(1, 8))
def test_chunks_cover_the_rows_with_little_padding(rows, largest, devices):
    sizes = _chunks.choose_sizes(largest, devices)
    parts = list(_chunks.cut(rows, sizes))
    assert len(sizes) <= 12
    assert [0, *(part.stop for part, _ in parts)] == [*(part.start for part, _ in parts), rows]
    assert all(size in sizes and size % devices == 0 for _, size in parts)
    assert 0 <= sum(size for _, size in parts) - rows <= max(rows // 3, largest // 16, devices)


def test_the_chunk_follows_the_largest_array():
    wide = jn.batched(lambda x: jnp.outer(x, x).max(), devices=jax.devices("cpu")[:1])
    assert_array_equal(wide(np.ones((3, 256))), [1, 1, 1])
    (chunked,) = wide._chunked._values.values()
    assert chunked.sizes[-1] * 256 * 256 * 4 == _chunks.CPU_BYTES


def test_each_device_gets_its_share_of_the_rows():
    devices = jax.devices("cpu")
    predict = jn.Predictor(MODEL, PARAMS, devices=devices, chunk_size=1024)
    assert_close(predict(X), expected(X))
    (chunked,) = predict._batched._chunked._values.values()
    text = chunked.compiled(1024).executable.as_text()
    assert f"f32[{1024 // len(devices)},5]" in text
    assert "all-" not in text


@pytest.mark.parametrize("is_host_memory", [True, False], ids=["as on CPU", "as on a GPU"])
def test_jax_arrays_stay_on_their_devices(monkeypatch, is_host_memory):
    monkeypatch.setattr(_batched, "_is_host_memory", lambda devices: is_host_memory)
    predict, devices = jn.Predictor(MODEL, PARAMS, chunk_size=64), jax.devices("cpu")
    rows = jax.NamedSharding(jax.make_mesh((2,), ("rows",), devices=devices[2:]), jax.P("rows"))
    for count, place in (101, devices[1]), (0, devices[1]), (100, rows):
        x = jax.device_put(X[:count], place)
        y = predict(x)
        assert y.devices() == x.devices()
        assert_close(y, expected(x))


def test_under_a_mesh_and_inside_transformations():
    predict = jn.Predictor(MODEL, PARAMS, devices=jax.devices("cpu")[1:3])
    with jax.set_mesh(jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu"))):
        assert_close(predict(X), expected(X))
    assert_close(jax.jit(predict)(X), expected(X))


def test_plain_rows_inside_a_transformation():
    model, params, _ = ROUTES["chunks"]
    predict, x = jn.Predictor(model, params, devices=ONE), X[:3]
    assert_close(jax.jit(lambda: predict(x))(), expected(x))
    assert_close(predict(x), expected(x))  # no tracer has stayed behind
    assert_close(jax.jit(lambda p: jn.Predictor(MODEL, p, devices=ONE)(x))(PARAMS), expected(x))
    gradient = jax.grad(lambda w: jn.batched(lambda row: row @ w)(x).sum())
    assert_close(jax.jit(gradient)(X[0]), x.sum(0, float))


def test_with_jit_disabled():
    with jax.disable_jit():
        assert_array_equal(jn.batched(jnp.negative)(X), -X)


@pytest.mark.parametrize("route", ["direct", "chunks"])
def test_copies_and_changes_to_the_parameters(route):
    model, params, _ = ROUTES[route]
    params = jax.tree.map(lambda a: a.astype(">f4"), params)
    with jax.default_device(ONE[0]):
        predict = jn.Predictor(model, params, chunk_size=4)
        jax.tree.map(lambda a: a.fill(0), params)
        assert_close(predict(X[:4]), expected(X[:4]))
        for other in pickle.loads(pickle.dumps(predict)), copy.deepcopy(predict):
            assert_close(other(X[:4]), expected(X[:4]))


def test_integers_follow_the_model_too():
    state = {"offset": np.full(1, 2.0**25), "scale": np.full(1, 3.0)}
    y = jn.Predictor(jn.Standardize(1), {}, state)(np.int32([[2**25 + 1]]))
    assert (y.dtype, y.item()) == (np.float64, pytest.approx(1 / 3, abs=1e-15))


def test_precision_follows_the_model():
    wide = jax.tree.map(np.float64, PARAMS)
    x = X.astype(float) + 1e-9
    y = jn.Predictor(MODEL, wide)(x)
    assert y.dtype == np.float64
    assert_close(y, expected(x))
    assert jnp.asarray(1.0).dtype == np.float32
    narrow = jax.tree.map(lambda a: a.astype(jnp.bfloat16), PARAMS)
    assert jn.Predictor(MODEL, narrow)(X[:3]).dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("precision", "word"), [("float32", "HIGHEST"), ("tensorfloat32", "HIGH,")]
)
def test_it_lowers_for_cuda_with_the_chosen_precision(precision, word):
    traced = jax.jit(jn.Predictor(MODEL, PARAMS, precision=precision)).trace(X)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "custom_call" not in text
    assert {word in line for line in text.splitlines() if "dot_general" in line} == {True}


def test_masks_state_and_ids():
    model = jn.Sequential(jn.Embedding(9, 4), jn.BatchNorm(4), jn.GlobalAvgPool1D())
    params, state = model.init(jax.random.key(0)), model.init_state()
    ids = np.random.default_rng(0).integers(-1, 9, (11, 6))
    predict = jn.Predictor(model, params, state)
    whole = jax.jit(model.apply)(params, ids, mask=ids >= 0, state=state)
    assert_close(predict(ids, ids >= 0), np.asarray(whole))
    (only,) = predict(iter([ids]), iter([ids >= 0]))
    assert_close(only, np.asarray(whole))
    for wrong in ids, abs(ids) + 2**32:
        with pytest.raises(IndexError, match="expected ids from 0 to 8"):
            predict(wrong)


def test_pytrees_in_and_out():
    @dataclasses.dataclass(frozen=True)
    class Both(jn.Layer):
        def init(self, key):
            return {}

        def apply(self, params, x, *, mask=None, state=None):
            return {"sum": x["a"].sum() + x["b"][0], "pair": (x["a"], x["b"][0] > 0)}

    predict = jn.Predictor(Both(), {})
    y = predict({"a": X, "b": [X[:, 0]]})
    assert_close(y["sum"], X.sum(1, float) + X[:, 0])
    jax.tree.map(assert_array_equal, y["pair"], (X, X[:, 0] > 0))
    with pytest.raises(ValueError, match=r"x\['b'\]\[0\]: expected shape \(1000,\).*got \(9,\)"):
        predict({"a": X, "b": [X[:9, 0]]})


def test_batched_takes_in_axes_as_vmap_does():
    f = jn.batched(lambda a, rest: a @ rest["w"] * rest["k"], in_axes=(-1, {"w": None, "k": 0}))
    w, k = normal((5, 2)), normal(1000, 1)
    for scale in 1, 2:
        assert_close(f(X.T, {"w": scale * w, "k": k}), scale * X @ w.astype(float) * k[:, None])
    with pytest.raises(ValueError, match=r"match in_axes"):
        f(X.T)


def test_batched_takes_keys_and_refuses_to_wrap_integers():
    keys = jax.random.split(jax.random.key(0), 7)
    assert_array_equal(jn.batched(jax.random.normal)(keys), jax.vmap(jax.random.normal)(keys))
    large = np.full(7, 2**40)
    for other, axis in (X[:7], 0), (X[:7], None), (keys, 0):
        with pytest.raises(OverflowError, match="fit int32"):
            jn.batched(lambda _, n: n, (0, axis))(other, large)


def test_batched_converts_as_jit_does():
    scale = jn.batched(lambda row, factor: row * factor, (0, None))
    assert scale(X[:2].astype(np.float16), 2).dtype == np.float16
    assert_array_equal(scale(X[:2], X[0].astype(">f4")), X[:2] * X[0])
    widen = jn.batched(lambda row: row.astype(float))
    for wide, dtype in (False, np.float32), (True, np.float64):
        with jax.enable_x64(wide):
            assert widen(X[:2]).dtype == dtype


def _in_child(predict):
    sys.exit(not np.allclose(predict(np.tile(X, (50, 1)))[:1000], expected(X), atol=1e-5))


@needs_native
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernel runs on CPU")
def test_a_dense_model_works_in_a_forked_process():
    predict = jn.Predictor(MODEL, PARAMS, devices=ONE)
    predict(np.tile(X, (50, 1)))
    child = multiprocessing.get_context("fork").Process(target=_in_child, args=[predict])
    with warnings.catch_warnings(action="ignore"):  # JAX's and Python's, about forking
        child.start()
    child.join(60)
    assert child.exitcode == 0


MEMORY = """
import resource, sys, jax, numpy as np, jaxnets as jn
model = jn.MLP([18, 64, 64, 4], "softsign")
model = model if sys.argv[1] == "direct" else jn.Sequential(model, jn.Activation("softmax"))
predict = jn.Predictor(model, model.init(jax.random.key(0)))
x, y = np.ones((10_000_000, 18)), np.ones((10_000_000, 4), np.float32)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
predict(x, out=y)
assert (y[-1] == y[0]).all() and y[0, 0] != 1
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
@pytest.mark.parametrize("route", ["direct", "chunks"])
def test_working_memory_at_ten_million_rows(route, tmp_path):
    done = run([sys.executable, "-c", MEMORY, route], tmp_path)
    assert done.returncode == 0, done.stderr
    print(f"{done.stdout.strip()} MB")
    assert int(done.stdout) < 200


@pytest.mark.parametrize(
    ("width", "platform", "rows"),
    [(1, "cpu", 1 << 16), (1000, "cpu", 1 << 10), (1, "gpu", 1 << 18), (1000, "gpu", 1 << 16)],
)
def test_chunks_are_sized_for_the_device(width, platform, rows):
    x = jax.ShapeDtypeStruct((_chunks._PROBE_ROWS, width), "float32")
    assert _chunks.rows_that_fit(jax.make_jaxpr(jnp.sin)(x).jaxpr, platform) == rows


@pytest.mark.parametrize(("layers", "rows"), [(4, 1 << 10), (8, 1 << 11), (64, 1 << 11)])
def test_large_weights_get_larger_chunks(layers, rows):
    x, weight = (jax.ShapeDtypeStruct((n, 1024), "float32") for n in (_chunks._PROBE_ROWS, 1024))
    probe = jax.make_jaxpr(lambda x, w: functools.reduce(jnp.matmul, [w] * layers, x))(x, weight)
    assert _chunks.rows_that_fit(probe.jaxpr, "cpu") == rows


@dataclasses.dataclass(frozen=True)
class Doubling(jn.Composite):
    """It runs its child as it is, and then with other weights."""

    inner: jn.Layer

    def forward(self, run, x, mask):
        doubled = jax.tree.map(lambda a: 2 * a, run.params["inner"])
        return run("inner", x, mask) + self.inner.apply(doubled, x, mask=mask)


@needs_native
def test_weights_are_packed_once_and_never_stand_in_for_others():
    weight, bias, x = normal((130, 140)), normal(140, 1), normal((3, 130), 2)
    model, params = Doubling(jn.Dense(130, 140)), {"inner": {"weight": weight, "bias": bias}}
    predict = jn.Predictor(model, params, devices=ONE)
    assert_close(predict(x), 3 * (x.astype(float) @ weight + bias))
    assert_close(jax.grad(lambda x: predict(x).sum())(x), np.tile(3 * weight.sum(1, float), (3, 1)))
    [compiled] = predict._batched._program._compiled._values.values()
    assert "jaxnets_pack" not in compiled.executable.as_text()
    assert sum(a.size >= weight.size for a in compiled.arrays) == 2  # one is doubled


@dataclasses.dataclass(frozen=True)
class TableAsWeight(jn.Composite):
    """It uses a tied table once more, as the weight of a plain dense layer."""

    inner: jn.LanguageModel

    def forward(self, run, x, mask):
        weight = run.params["inner"]["embedding"]["table"]
        return jn.Dense(160, 160, bias=False).apply({"weight": weight}, run("inner", x))


def test_a_tied_table_may_be_a_dense_layers_weight_too():
    model = TableAsWeight(jn.LanguageModel(jn.Embedding(160, 160), jn.Activation("tanh")))
    table, ids = normal((160, 160)) / 8, np.array([[0, 5, 159]])
    predict = jn.Predictor(model, {"inner": {"embedding": {"table": table}, "body": {}}})
    assert_close(predict(ids), np.tanh(table[ids].astype(float)) @ table.T @ table)


def wrapping(base, change):
    def apply(self, params, x, *, mask=None, state=None):
        return base.apply(self, params, change(self, x), mask=mask, state=state)

    return type(f"Wrapped{base.__name__}", (base,), {"apply": apply})


@pytest.mark.parametrize("as_array", [np.array, jnp.array])
def test_a_subclass_gets_its_integers_as_they_are(as_array):
    dense = {"weight": np.ones((1, 1), np.float32), "bias": np.zeros(1, np.float32)}
    for base, settings, params in (jn.Dense, (1, 1), dense), (jn.MLP, ([1, 1],), {"0": dense}):
        predict = jn.Predictor(wrapping(base, lambda _, x: x % 2)(*settings), params, devices=ONE)
        assert predict(as_array([[2**24 + 1]])).item() == 1
    hashed = wrapping(jn.Embedding, lambda layer, x: x % layer.vocabulary)(5, 3)
    for model, params in (hashed, {"table": X[:5, :3]}), (jn.Sequential(hashed), None):
        predict = jn.Predictor(model, params or {"0": {"table": X[:5, :3]}})
        assert_array_equal(predict(as_array([[7, 10]])), X[None, [2, 0], :3])


def test_a_subclass_that_wraps_apply_takes_a_list_of_rows():
    doubled = wrapping(jn.MLP, lambda _, x: 2 * jnp.asarray(x))([5, 8, 3], "tanh")
    predict = jn.Predictor(doubled, PARAMS, devices=ONE)
    for rows in list(X[:5]), tuple(X[:7]):  # five rows of five would fit as columns too
        assert_close(predict(rows), expected(2 * np.array(rows)))
    with pytest.raises(TypeError, match=r"expected an example of its input, as in warmup\(x"):
        predict.warmup()
    summed = wrapping(jn.Dense, lambda _, x: x[0] + x[1] if type(x) is tuple else x)(5, 8)
    predict, exact = jn.Predictor(summed, PARAMS["0"]), jn.Dense(5, 8).apply(PARAMS["0"], X[:5])
    assert_close(predict(list(X[:5])), np.asarray(exact))
    assert_close(predict((X[:5] / 2, X[:5] / 2)), np.asarray(exact))


@dataclasses.dataclass(frozen=True)
class OwnNetwork(jn.Layer):
    def init(self, key):
        return PARAMS

    def apply(self, params, x, *, mask=None, state=None):
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            first, last = params["0"], params["2"]
            y = jnp.tanh(x @ first["weight"] + first["bias"]) @ last["weight"] + last["bias"]
        return y if x.ndim == 1 else y - y.mean(0, keepdims=True)


@needs_native
def test_a_users_own_convolution_gets_the_kernel_that_ours_does():
    @dataclasses.dataclass(frozen=True)
    class Own(jn.Conv2D):
        def apply(self, params, x, *, mask=None, state=None):
            axes = {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}
            return jax.lax.conv_general_dilated(x[None], params["weight"], (1, 1), "SAME", **axes)[
                0
            ]

    params, x = {"weight": normal((3, 3, 32, 32))}, normal((2, 16, 16, 32), 1)
    own, ours = (
        jn.Predictor(kind(32, 32, 3, padding="same", bias=False), params, devices=ONE)(x)
        for kind in (Own, jn.Conv2D)
    )
    assert_array_equal(own, ours)  # Winograd's convolution rounds in its own way


@needs_native
def test_a_users_own_dense_network_needs_no_compiling():
    predict = jn.Predictor(OwnNetwork(), PARAMS, devices=ONE)
    with compilations() as seen:
        for x in X, X[:1].astype(float):
            assert_close(predict(x), expected(x))
    assert seen == []
    assert_close(predict(whole := (3 * X).astype(int)), expected(whole))
    y = expected(x := X[:12].reshape(3, 4, 5))  # for such rows it is no dense network
    assert_close(predict(x), y - y.mean(1, keepdims=True))
