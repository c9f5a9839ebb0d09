"""`Scan` against the same blocks in a `Sequential`, and `remat` against the model as it was."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnets as jn
from jaxnets._trees import by_path
from tests.layers.support import KEY, assert_trees_close, normal, random_params

IDS = np.random.default_rng(0).integers(0, 20, (2, 6))
X, MASK = normal(2, 6, 8), np.arange(6) < np.array([[6], [4]])
ATTENTION = jn.TransformerBlock(8, 2, causal=True, rotary=True, dropout=0.2)


@jn.register
@dataclasses.dataclass(frozen=True)
class Penalised(jn.Composite):
    inner: jn.Layer

    def forward(self, run, x, mask, **keywords):
        y = run("inner", x, mask, **keywords)
        run.add_loss(jnp.mean(y**2))
        return y


BLOCK = jn.Sequential(ATTENTION, Penalised(jn.BatchNorm(8)))


def stack(tree):
    return jax.tree.map(lambda *arrays: np.stack(arrays), *tree.values()) if tree else {}


@functools.partial(jax.jit, static_argnums=0)
def train(model, params, state):
    def loss(params):
        given = {"key": KEY, "mask": MASK, "state": state, "segments": IDS // 10}
        (y, new), losses = jn.collect_losses(model.apply_train)(params, X, **given)
        return jnp.sin(y).sum() + sum(losses), (y, new, sum(losses))

    return jax.grad(loss, has_aux=True)(params)


@functools.cache
def unrolled():
    model = jn.Sequential(*[BLOCK] * 3)
    params = random_params(model)
    return model, params, train(model, params, model.init_state())


@pytest.mark.slow
@pytest.mark.parametrize("change", [lambda model: model, jn.remat], ids=["scan", "remat"])
def test_a_scan_trains_as_its_blocks_do_with_their_dropout_state_and_losses(change):
    _, params, (gradients, (y, state, added)) = unrolled()
    model = change(jn.Scan(BLOCK, 3))
    found = train(model, stack(params), model.init_state())
    assert_trees_close(found, (stack(gradients), (y, stack(state), added)), 2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("at", [None, "*", "1/*", ["*/1_attention", "2/1"]])
def test_remat_changes_no_result_and_survives_a_file(at, tmp_path):
    model, params, expected = unrolled()
    jn.save(tmp_path / "model", marked := jn.remat(model, at), params)
    assert jn.load(tmp_path / "model").model == marked != model
    assert jn.summary(marked) == jn.summary(model)
    assert_trees_close(train(marked, params, model.init_state()), expected, 2e-4)


@pytest.mark.parametrize("scanned", [False, True])
@pytest.mark.parametrize("at", [None, "body", "body/*"])
def test_remat_of_each_block_keeps_one_array_for_each(at, scanned):
    stack = (jn.Scan if scanned else jn.TransformerEncoder)(ATTENTION, 12)
    model = jn.Sequential(body=jn.Sequential(stack), head=jn.Dense(8, 2))

    def kept(model):
        params = jax.eval_shape(model.init, KEY)
        pull = jax.eval_shape(lambda p: jax.vjp(model.apply, p, jnp.ones((64, 6, 8)))[1], params)
        return sum(a.size for a in jax.tree.leaves(pull) if 64 in a.shape) / (64 * 6 * 8)

    assert 12 <= kept(jn.remat(model[:1], at)) <= 16 < 120 < kept(model)


@pytest.mark.slow
def test_the_compiler_keeps_a_third_of_the_temporaries_of_12_unrolled_blocks():
    def temporaries(model):
        types = jax.eval_shape(model.init, KEY), jax.ShapeDtypeStruct((8, 64, 32), "float32")
        gradient = jax.jit(jax.grad(lambda *given: (model.apply(*given) ** 2).sum()))
        return gradient.lower(*types).compile().memory_analysis().temp_size_in_bytes

    model = jn.TransformerEncoder(jn.TransformerBlock(32, 2), 12)
    assert temporaries(jn.remat(model)) < temporaries(model) / 3


def test_new_arrays_are_those_of_the_blocks():
    block = jn.MLP([3, 4, 3])
    assert_trees_close(jn.Scan(block, 3).init(KEY), stack(jn.Sequential(*[block] * 3).init(KEY)))


def test_the_program_does_not_grow_with_the_depth():
    def size(layers):
        model = jn.Scan(ATTENTION, layers)
        return len(
            jax.jit(model.apply).lower(jax.eval_shape(model.init, KEY), X).as_text().split("\n")
        )

    assert size(48) == size(2)


def test_a_block_may_widen_its_input_and_be_a_scan():
    model, x = jn.Scan(jn.Scan(jn.Dense(8, 8), 2), 3), np.arange(8)
    params, expected = random_params(model), np.arange(8.0)
    for weight, bias in zip(
        params["weight"].reshape(6, 8, 8), params["bias"].reshape(6, 8), strict=True
    ):
        expected = expected @ weight + bias
    assert_trees_close(model.apply(params, x), expected, 1e-3)
    assert_trees_close(jn.Predictor(model, params)(x[None])[0], expected, 1e-3)
    small = jn.quantize(model, params, input_bits=16)
    assert small.params["int8_weight"].shape == (3, 2, 8, 8)
    assert np.abs(small.model.apply(small.params, x) - expected).max() < 0.05 * abs(expected).max()


def language_models():
    embedding, positions = jn.Embedding(20, 8), jn.LearnedPositions(16, 8)
    block = jn.Sequential(positions, ATTENTION)
    plain = jn.LanguageModel(embedding, jn.Sequential(block, block))
    params = random_params(plain)
    scanned = jn.remat(jn.LanguageModel(embedding, jn.Scan(block, 2)))
    return (plain, params), (scanned, params | {"body": stack(params["body"])})


@pytest.mark.slow
def test_the_cache():
    plain, scanned = language_models()
    expected = jn.generate(*plain, [[1, 2, 3], [4]], max_tokens=6, key=KEY, cache=False)
    assert (jn.generate(*scanned, [[1, 2, 3], [4]], max_tokens=6, key=KEY) == expected).all()


def test_capture_stacks_the_layers():
    plain, scanned = language_models()
    patterns = ["*/weights", "*/4_mlp"]
    _, expected = jax.jit(lambda params: jn.capture(plain[0], params, IDS, patterns))(plain[1])
    _, found = jax.jit(lambda params: jn.capture(scanned[0], params, IDS, patterns))(scanned[1])
    paths = "1/1_attention/weights", "1/4_mlp"
    each = {f"body/{p}": np.stack([expected[f"body/{i}/{p}"] for i in "01"]) for p in paths}
    assert_trees_close(found, each)


@pytest.mark.slow
def test_int8_and_adapters(tmp_path):
    plain, scanned = language_models()
    small, expected = jn.quantize(*scanned), jn.quantize(*plain)
    jax.tree.map(
        np.testing.assert_array_equal, small.params["body"], stack(expected.params["body"])
    )
    model, params, _ = jn.lora(*small, rank=2, key=KEY, targets="*/0_query")
    factors = params["body"]["1"]["1_attention"]["0_query"]
    assert factors["lora_a"]["weight"].shape == (2, 8, 2)
    assert not np.allclose(*factors["lora_a"]["weight"])
    factors["lora_b"]["weight"] = normal(2, 2, 8)
    jn.save_lora(tmp_path / "adapters", model, params)
    assert len(jax.tree.leaves(jn.load(tmp_path / "adapters").state)) == 0

    adapted = jn.load_lora(tmp_path / "adapters", *scanned)
    merged = jn.merge_lora(*adapted)
    assert merged.model == scanned[0]
    before, after = (
        by_path(own)["body/1/1_attention/0_query/weight"] for own in (scanned[1], merged.params)
    )
    assert_trees_close(after - before, factors["lora_a"]["weight"] @ normal(2, 2, 8))
    assert_trees_close(
        *(jax.jit(own.model.apply)(own.params, IDS) for own in (adapted, merged)), 1e-3
    )


def test_replace_draws_each_layer_anew():
    model = jn.Scan(jn.MLP([8, 8, 8]), 2)
    new = jn.replace(model, random_params(model), at="2", by=jn.Dense(8, 8, bias=False), key=KEY)
    assert not np.allclose(*new.params["2"]["weight"])
    assert new.model.apply(new.params, X).shape == X.shape


def test_mistakes():
    model = jn.Scan(jn.Dense(8, 4), 2)
    with pytest.raises(
        ValueError, match=r"expected a block that keeps \(2, 6, 8\), got \(2, 6, 4\)"
    ):
        model.apply(random_params(model), X)
    with pytest.raises(ValueError, match=r"leading axis of 2, got params/bias of shape \(4,\)"):
        model.apply(random_params(model.block), X)
    with pytest.raises(jn.InputError, match=r"no layer of MLP.* to rematerialise"):
        jn.remat(jn.MLP([2, 2, 2]))
    with pytest.raises(jn.InputError, match="'tail' matches nothing"):
        jn.remat(BLOCK, "tail")


@dataclasses.dataclass(frozen=True)
class Wrapping(jn.Composite):
    """Calls its child inside a JAX transformation."""

    inner: jn.Layer
    transform: object

    def forward(self, run, x, mask):
        return self.transform(lambda x: run("inner", x))(x)


def scanning(function):
    return lambda x: jax.lax.map(function, x)


def train_wrapped(inner, transform):
    model = Wrapping(inner, transform)
    given = {"key": KEY, "state": model.init_state()}
    return jn.collect_losses(model.apply_train)(random_params(model), X, **given)[0][0]


@pytest.mark.parametrize(
    ("inner", "transform", "message"),
    [
        (jn.Dropout(0.5), scanning, "same random numbers throughout lax.scan"),
        (ATTENTION, jax.vmap, "same random numbers throughout jax.vmap"),
        (jn.BatchNorm(8), jax.checkpoint, "new state of inner cannot leave.*jn.remat"),
        (Penalised(jn.Bias(8)), scanning, "add_loss: its value cannot leave"),
    ],
)
def test_a_transformation_in_forward_that_would_lose_something(inner, transform, message):
    with pytest.raises(ValueError, match=message):
        train_wrapped(inner, transform)


@pytest.mark.parametrize(
    ("inner", "transform"),
    [
        (jn.Dropout(0.5), jax.checkpoint),
        (jn.TransformerBlock(8, 2), jax.vmap),
        (jn.Standardize(8), scanning),
    ],
)
def test_one_that_would_not(inner, transform):
    assert_trees_close(train_wrapped(inner, transform), train_wrapped(inner, lambda f: f))


def test_a_cache_cannot_leave_a_checkpoint():
    model = Wrapping(ATTENTION, jax.checkpoint)
    with pytest.raises(ValueError, match=r"new carry of inner cannot leave.*jn\.remat"):
        model.run(random_params(model), X, carry=model.init_carry((2,), 6))
