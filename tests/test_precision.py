"""`precision="bfloat16"`, wherever it is taken: what it rounds, and what it leaves as it is."""

import dataclasses
import functools
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import jaxnets as jn
from jaxnets import cli
from jaxnets_kernels import diagnosis, library, project, with_precision
from tests.kernels.cases import assert_close, normal
from tests.kernels.test_bfloat16 import assert_within, in_bfloat16, rounded, with_gradients
from tests.kernels.test_sharding import every_mode, shard
from tests.rewrite.support import in_float64, operations
from tests.support import needs_native

KEY = jax.random.key(0)


@dataclasses.dataclass(frozen=True)
class Own(jn.Layer):
    """A user's layer: `function(x, weight)`."""

    function: object
    shape: tuple

    def init(self, key):
        return {"weight": normal(self.shape, 1)}

    def apply(self, params, x, *, mask=None, state=None):
        return self.function(x, params["weight"])


def convolution(x, weight):
    axes = "XYZ"[: weight.ndim - 2]
    numbers = f"N{axes}C", f"{axes}IO", f"N{axes}C"
    flat = x.reshape(-1, *x.shape[1 - weight.ndim :])
    y = lax.conv_general_dilated(flat, weight, (1,) * len(axes), "SAME", dimension_numbers=numbers)
    return y.reshape(*x.shape[:-1], -1)


def in_a_scan(x, weight):
    return lax.scan(lambda _, own: (None, x @ own), None, weight[None])[1][0]


with_own_derivative = jax.custom_jvp(lambda a: a @ a.T)
with_own_derivative.defjvps(None)

PRODUCTS = {
    "small": (jnp.matmul, (5, 7), (7, 3)),
    "large": (jnp.matmul, (70, 160), (160, 130)),
    "transposed": (lambda x, weight: x @ weight.T, (70, 160), (130, 160)),
    "batched": (functools.partial(jnp.einsum, "...hd,hde->...he"), (5, 3, 7), (3, 7, 4)),
    "jit": (jax.jit(jnp.matmul), (5, 7), (7, 3)),
    "scan": (in_a_scan, (70, 160), (160, 130)),
    "checkpoint": (jax.checkpoint(jnp.matmul), (5, 7), (7, 3)),
    "convolution": (convolution, (2, 8, 8, 6), (3, 3, 6, 9)),
    "three dimensions": (convolution, (2, 4, 4, 4, 3), (3, 3, 3, 3, 2)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_users_product_is_rounded_forward_and_backward(name):
    function, rows, shape = PRODUCTS[name]
    model, x = Own(function, shape), normal(rows)
    params = model.init(KEY)
    exact = rounded(x), rounded(params["weight"])
    y = in_float64(function, *exact)
    assert_close(jn.Predictor(model, params, precision="bfloat16")(x), y)

    g = normal(y.shape, 2)
    trainer = jn.Trainer(
        model, loss=lambda y, g: (y * g).sum(), optimizer=optax.sgd(1.0), precision="bfloat16"
    )
    after, _ = jax.jit(trainer.step)(trainer.init(KEY), (x, g), KEY)
    gradient = in_float64(lambda g, *two: jax.vjp(function, *two)[1](g)[1], rounded(g), *exact)
    assert_close(params["weight"] - after.params["weight"], gradient)


@pytest.mark.parametrize("name", ["small", "convolution"])
def test_every_transformation_of_a_rounded_product(name):
    function, *shapes = PRODUCTS[name]
    (x, dx), (weight, other) = (normal((2, *shape), i) for i, shape in enumerate(shapes))
    f = in_bfloat16(function)

    def exact(*two):
        return in_float64(function, *map(rounded, two))

    assert_close(with_precision("bfloat16", lambda: function(x, weight)), exact(x, weight))
    assert_close(jax.jvp(f, (x, weight), (dx, other))[1], exact(dx, weight) + exact(x, other))
    assert_close(jax.vmap(f, (None, -1))(x, np.stack([weight, other], -1))[1], exact(x, other))
    square = jax.grad(lambda x: (f(x, weight) ** 2).sum() / 2)
    second = jax.grad(lambda x: (square(x) * dx).sum())(x)
    assert_within(second, np.asarray(jax.grad(lambda x: (function(x, weight) ** 2).sum() / 2)(dx)))


@every_mode
@pytest.mark.parametrize("multiply", [jnp.matmul, project])
def test_sharded_rows_are_rounded_too(mode, multiply):
    x, weight, g = normal((128, 160)), normal((160, 130), 1), normal((128, 130), 2)
    rows, f = shard(x, mode, "a"), with_gradients(multiply)
    by_shards = jax.shard_map(multiply, in_specs=(jax.P("a"), jax.P()), out_specs=jax.P("a"))
    a, b, c = map(rounded, (x, weight, g))
    with jax.set_mesh(rows.sharding.mesh):
        for each in f, with_gradients(by_shards):
            found = each(shard(g, mode, "a"), rows, shard(weight, mode))
            jax.tree.map(assert_close, found, (a @ b, c @ b.T, a.T @ c))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.matmul(x, x.T, precision="highest"),
        lambda x: (x * 1000).astype(jnp.int32) @ (x.T * 1000).astype(jnp.int32),
        lambda x: lax.complex(x, x) @ lax.complex(x, -x).T,
        lambda x: with_own_derivative((x * 1000).astype(jnp.int32)),
        lambda x: jnp.einsum("i,j->ij", jnp.arange(1000.0), x[0]),
        lambda x: lax.conv_general_dilated(
            x[None], x[:, None], (1,), "SAME", feature_group_count=4
        ),
        lambda x: jax.nn.softmax(jax.nn.standardize(x)),
    ],
    ids=["explicit", "integers", "complex", "custom", "outer", "depthwise", "no product"],
)
def test_what_stays_as_it_is(function):
    x = normal((4, 9))
    actual, expected = in_bfloat16(function)(x), jax.jit(function)(x)
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)


def test_a_float64_model_stays_exact():
    model, x = jn.MLP([7, 9, 2]), normal((5, 7), dtype="float64")
    params = jn.astype(model.init(KEY), "float64")
    expected = jn.Predictor(model, params)(x)
    assert_close(jn.Predictor(model, params, precision="bfloat16")(x), expected)


def test_jaxs_own_setting_of_that_name_rounds_nothing_on_a_cpu():
    model, x = jn.Dense(160, 130), normal((70, 160))
    with jax.default_matmul_precision("bfloat16"):
        y = jax.jit(model.apply)(params := model.init(KEY), x)
    assert_close(y, in_float64(model.apply, params, x))


def test_the_loss_and_the_optimiser_stay_float32():
    mixing, x = normal((3, 3), 1), normal((8, 3))
    optimizer = optax.stateless(lambda gradients, _: {"bias": gradients["bias"] @ mixing})
    found = []
    for precision in None, "bfloat16":
        options = {"optimizer": optimizer, "precision": precision}
        trainer = jn.Trainer(jn.Bias(3), loss=lambda y, _: (y @ mixing) ** 2, **options)
        found.append(jax.jit(trainer.step)(trainer.init(KEY), (x, x), KEY)[0].params["bias"])
    assert_array_equal(*found)


def small_language_model():
    block = jn.TransformerBlock(128, 4, causal=True, rotary=True, gated=True)
    return jn.LanguageModel(jn.Embedding(600, 128), jn.TransformerEncoder(block, 2))


@pytest.mark.parametrize("kind", ["language", "images", "recurrent"])
def test_on_a_gpu_every_product_of_a_step_has_16_bit_operands(kind):
    ids, loss = np.zeros((2, 8), np.int32), jn.kernels.cross_entropy
    if kind == "language":
        model, batch, loss = small_language_model(), (ids, ids), jn.kernels.linear_cross_entropy
    elif kind == "images":
        model = jn.Sequential(jn.Conv2D(3, 8, 3), Own(convolution, (3, 3, 8, 4)), jn.Flatten(3))
        batch = normal((2, 5, 5, 3)), ids[:, 0]
    else:
        model, batch = jn.Sequential(jn.GRU(3, 8), jn.Dense(8, 4)), (normal((2, 8, 3)), ids)
    trainer = jn.Trainer(model, loss=loss, optimizer=optax.sgd(0.1), precision="bfloat16")
    traced = jax.jit(trainer.step).trace(jax.eval_shape(trainer.init, KEY), batch, KEY)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    types = re.findall(r"stablehlo\.(?:dot_general|convolution).* : (.*)", text)
    assert len(types) >= 4
    assert {tuple(re.findall(r"(b?f\d+)>", each)) for each in types} == {("bf16", "bf16", "f32")}


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [[18, 40, 3], [1500, 1500, 3]])
@pytest.mark.usefixtures("_one_device")
def test_a_predictor_keeps_its_unrounded_weights(sizes):
    model, x = jn.MLP(sizes), normal((9, sizes[0]))
    predict = jn.Predictor(model, params := model.init(KEY), precision="bfloat16")
    y, exact = predict(x), in_float64(model.apply, params, x)
    assert_within(y, exact)
    assert np.abs(y - exact).max() > 1e-4 * np.abs(exact).max()
    assert_within(jax.jit(predict)(x), y, 2e-3)
    assert_within(pickle.loads(pickle.dumps(predict))(x), y, 0)
    jax.tree.map(assert_array_equal, predict._weights.restore()[0], params)


def test_an_int8_model_keeps_its_own_arithmetic():
    small, x = jn.quantize(model := jn.MLP([300, 200, 3]), model.init(KEY)), normal((9, 300))
    assert_array_equal(jn.Predictor(*small, precision="bfloat16")(x), jn.Predictor(*small)(x))


@pytest.mark.slow
def test_a_generator_rounds_and_can_go_back():
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(600)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    params = (model := small_language_model()).init(KEY)
    # Two rows of the tied head differ only beyond 16 bits, so that only float32 prefers the second.
    row = rounded(30 * params["embedding"]["table"][1]).astype(np.float32)
    table = params["embedding"]["table"].at[1].set(row).at[2].set(row * 1.001)
    params["embedding"]["table"] = table
    fast = jn.text.Generator(model, params, {}, tokenizer, precision="bfloat16")
    assert fast.generate("w1", 3).split() == ["w1"] * 3
    assert dataclasses.replace(fast, precision="float32").generate("w1", 3).split() == ["w2"] * 3
    jax.tree.map(assert_array_equal, fast.params, params)


@needs_native
@pytest.mark.parametrize("result", [None, "float32"])
def test_a_users_bfloat16_product_gets_the_kernel(result):
    def function(x, weight):
        return jax.nn.relu(jnp.dot(x, weight.T, preferred_element_type=result))

    x, weight = normal((70, 160), 0, "bfloat16"), normal((130, 160), 1, "bfloat16")
    assert operations(function, x, weight)["project"] == 1
    y = jax.jit(jn.accelerate(function))(x, weight)
    assert y.dtype == (result or "bfloat16")
    assert_close(y, np.maximum(rounded(x) @ rounded(weight).T, 0))


@needs_native
@pytest.mark.usefixtures("_one_device")
def test_a_model_in_bfloat16_has_its_weights_packed_in_16_bits():
    model = jn.Sequential(jn.Conv1D(9, 160, 3), jn.Dense(160, 130))
    params, x = jn.astype(model.init(KEY), "bfloat16"), normal((4, 20, 9), 0, "bfloat16")
    predict = jn.Predictor(model, params)
    exact = in_float64(model.apply, *jax.tree.map(rounded, (params, x)))
    assert_within(predict(x), exact)
    assert predict._weights.map(lambda a: a.held[0])[0]["1"]["weight"].layout.format == "bfloat16"
    jax.tree.map(assert_array_equal, predict._weights.restore()[0], params)


@pytest.mark.slow
def test_fit_learns_as_well_and_resumes_only_in_its_own_precision(tmp_path):
    x = normal((256, 16))
    data, model = (x, (x[:, 0] * x[:, 1] > 0).astype(np.int32)), jn.MLP([16, 32, 2])
    options = {"loss": jn.kernels.cross_entropy, "optimizer": optax.adam(1e-2), "key": KEY}
    fit = functools.partial(jn.fit, model, data, epochs=5, progress=False, **options)
    exact, fast = fit(), fit(precision="bfloat16", folder=tmp_path, checkpoint_seconds=0)
    assert 0 < abs(fast.history[-1]["loss"] - exact.history[-1]["loss"]) < 0.01
    assert {a.dtype.name for a in jax.tree.leaves(fast.params)} == {"float32"}
    with pytest.raises(ValueError, match='precision was "bfloat16", is null'):
        fit(folder=tmp_path, resume=True)
    with pytest.raises(ValueError, match="precision: expected one of"):
        fit(precision="float16")


@pytest.mark.slow
def test_the_commands_take_it(tmp_path, capsys):
    rows = (f"{word} number {i},{word}\n" for i in range(20) for word in ("goal", "shares"))
    (file := tmp_path / "rows.csv").write_text("text,label\n" + "".join(rows))
    tables = []
    for precision in "float32", "bfloat16":
        run, flag = str(tmp_path / precision), ["--precision", precision]
        train = ["train", str(file), "--test", str(file), "--model", "lstm", "--max-steps", "3"]
        cli.main([*train, "--out", run, *flag])
        cli.main(["eval", run, str(file), *flag])
        loaded = jn.text.Classifier.load(run)
        assert loaded.precision == "float32"
        tables.append(np.concatenate([a.ravel() for a in jax.tree.leaves(loaded.params)]))
    assert 0 < np.abs(tables[0] - tables[1]).mean() < 1e-3


@needs_native
@pytest.mark.parametrize(
    ("name", "words"), [("avx2", "no fast dot product"), ("avx512bf16", "times the speed")]
)
def test_info_says_whether_it_pays(monkeypatch, name, words):
    monkeypatch.setattr(library, "instruction_sets", lambda: [name])
    assert words in diagnosis.bfloat16_verdict()
