"""Low-rank adapters, on float and int8 weights."""

import jax
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxnets as jn
from jaxnets._errors import InputError
from tests.layers.support import KEY, normal, random_params
from tests.support import FIXTURES

MODEL = jn.Sequential(body=jn.MLP([6, 16, 16]), head=jn.Dense(16, 3, bias=False))
PARAMS, X = random_params(MODEL), normal(32, 6)


def adapted(model=MODEL, params=PARAMS, **options):
    """With second factors that are not zeros."""
    model, params, _ = jn.lora(model, params, rank=2, key=KEY, **options)
    return model, jax.tree.map_with_path(
        lambda path, a: normal(*a.shape) / 4 if "lora_b" in str(path) else a, params
    )


def test_an_adapter_adds_its_scaled_product_and_merges_into_the_weight():
    model, params = adapted(targets="head", alpha=6)
    a, b = (params["head"][name]["weight"] for name in ("lora_a", "lora_b"))
    weight = PARAMS["head"]["weight"] + 3 * a @ b
    expected = MODEL[:1].apply(PARAMS, X) @ weight
    assert_allclose(model.apply(params, X), expected, atol=1e-4)
    merged = jn.merge_lora(model, params)
    assert merged.model == MODEL
    assert_allclose(merged.params["head"]["weight"], weight, atol=1e-6)
    jax.tree.map(assert_array_equal, merged.params["body"], PARAMS["body"])


@pytest.mark.slow
@pytest.mark.parametrize("int8", [False, True])
def test_only_the_adapters_learn_and_they_are_saved_alone(int8, tmp_path):
    base = jn.quantize(MODEL, PARAMS) if int8 else jn.Checkpoint(MODEL, PARAMS)
    model, params, _ = jn.lora(*base, rank=2, key=KEY, targets=["body", "!*/2"], dropout=0.1)
    before = model.apply(params, X)
    assert_allclose(before, base.model.apply(base.params, X), atol=1e-5)
    options = {"loss": optax.squared_error, "optimizer": optax.adam(0.03), "progress": False}
    trained = jn.fit(
        model, (X, 0 * before), params=params, trainable="*lora*", key=KEY, epochs=40, **options
    ).params
    y = jn.Predictor(model, trained)(X)
    assert (y**2).mean() < (before**2).mean() / 2
    jax.tree.map(assert_array_equal, trained["body"]["0"]["base"], base.params["body"]["0"])

    jn.save_lora(tmp_path / "adapters", model, trained)
    assert sum(a.size for a in jax.tree.leaves(jn.load(tmp_path / "adapters").params)) == 2 * 22
    loaded, merged = jn.load_lora(tmp_path / "adapters", *base), jn.merge_lora(model, trained)
    assert (loaded.model, merged.model) == (model, base.model)
    assert_allclose(jn.Predictor(*loaded)(X), y, atol=1e-5)
    assert_allclose(jn.Predictor(*merged)(X), y, atol=0.15 if int8 else 1e-4)


def test_each_adapter_starts_differently_and_stays_float():
    model = jn.MLP([4] * 13)  # its names sort otherwise as numbers
    model, params = adapted(model, random_params(model))
    firsts = {float(own["lora_a"]["weight"][0, 0]) for own in params.values() if own}
    assert len(firsts) == 12
    own = jn.quantize(model, params).params["00"]
    assert (own["base"]["int8_weight"].dtype, own["lora_b"]["weight"].dtype) == ("int8", "float32")


def test_a_lone_dense_layer(tmp_path):
    model, params = adapted(MODEL["head"], PARAMS["head"])
    jn.save_lora(tmp_path / "adapters", model, params)
    loaded = jn.load_lora(tmp_path / "adapters", MODEL["head"], PARAMS["head"])
    jax.tree.map(assert_array_equal, loaded.params, params)


def test_a_saved_adapter_file_still_loads():
    """It has rank 1 and alpha 2, with the factors [[1], [2]] and [[3, 4, 5]]."""
    base, params = jn.Sequential(head=jn.Dense(2, 3, bias=False)), {"head": {"weight": X[:2, :3]}}
    merged = jn.merge_lora(*jn.load_lora(FIXTURES / "adapters_v1.safetensors", base, params))
    assert_allclose(merged.params["head"]["weight"] - X[:2, :3], [[6, 8, 10], [12, 16, 20]], 1e-5)


def test_mistakes(tmp_path):
    model, params = adapted()
    jn.save_lora(path := tmp_path / "adapters", model, params)
    jn.save(tmp_path / "whole", model, params)
    wider = jn.Sequential(body=MODEL["body"], head=jn.Dense(16, 4))
    for call, message in [
        (lambda: adapted(targets="tail"), "'tail' matches nothing"),
        (lambda: adapted(targets="body/1"), "leaves no Dense layer"),
        (lambda: adapted(model, params), "has adapters already"),
        (lambda: jn.merge_lora(MODEL, PARAMS), "has no adapters"),
        (lambda: jn.load_lora(tmp_path / "whole", MODEL, PARAMS), "open it with jn.load"),
        (lambda: jn.load_lora(path, MODEL[:1], PARAMS), "has an adapter for head, where"),
        (lambda: jn.load_lora(path, wider, random_params(wider)), "from 16 to 3 features for head"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    with pytest.raises(ValueError, match="expected params with keys"):
        jn.save_lora(path, model, PARAMS)


NORMED = jn.Sequential(body=jn.Dense(6, 8), norm=jn.BatchNorm(8), head=jn.Dense(8, 3))
BASE = jn.Checkpoint(
    NORMED, random_params(NORMED), jax.tree.map(lambda a: a + 0.5, NORMED.init_state())
)


def trained(adapted, **options):
    usual = {"loss": optax.squared_error, "optimizer": optax.adam(0.1), "progress": False}
    usual |= {"key": KEY, "epochs": 3, "params": adapted.params, "state": adapted.state}
    result = jn.fit(adapted.model, (X, X[:, :3]), devices=jax.devices()[:1], **usual | options)
    return jn.Checkpoint(adapted.model, result.params, result.state)


def outputs(checkpoint):
    return checkpoint.model.apply(checkpoint.params, X, state=checkpoint.state)


def numbers_in(path):
    return sum(a.size for a in jax.tree.leaves(tuple(jn.load(path))[1:]))


@pytest.mark.parametrize(
    ("trainable", "others"),
    [(None, 0), ("*lora*", 0), (["*lora*", "head"], 27), (["*lora*", "body/base/bias"], 8)],
)
def test_what_is_loaded_gives_the_trained_outputs(trainable, others, tmp_path):
    after = trained(jn.lora(*BASE, rank=2, key=KEY, targets="body"), trainable=trainable)
    jn.save_lora(path := tmp_path / "adapters", after.model, after.params)
    loaded = jn.load_lora(path, *BASE)
    assert_array_equal(outputs(loaded), outputs(after))
    assert abs(outputs(after) - outputs(BASE)).max() > 0.1
    assert numbers_in(path) == 28 + others

    jn.save(tmp_path / "whole", *loaded)  # the model remembers its base through a file too
    jn.save_lora(path, *jn.load(tmp_path / "whole"))
    assert numbers_in(path) == 28 + others
    assert_array_equal(outputs(jn.load_lora(path, *BASE)), outputs(after))


def test_statistics_that_moved_are_saved_or_saving_refuses(tmp_path):
    adapted, path = jn.lora(*BASE, rank=2, key=KEY), tmp_path / "adapters"
    after = trained(adapted, trainable=["*lora*", "norm"])
    with pytest.raises(InputError, match="statistics of norm, which would be lost; pass the state"):
        jn.save_lora(path, after.model, after.params)
    jn.save_lora(path, *after)
    assert_array_equal(outputs(jn.load_lora(path, *BASE)), outputs(after))
    with pytest.raises(InputError, match=r"pass the state that jn\.lora returned"):
        trained(adapted, state=None)


def test_a_head_added_later_and_a_base_quantized_later(tmp_path):
    body = jn.quantize(*jn.lora(MODEL["body"], PARAMS["body"], rank=2, key=KEY))
    model = jn.Sequential(body=body.model, head=MODEL["head"])
    params = {"body": body.params, "head": {"weight": normal(16, 3) + 1}}
    after = trained(jn.Checkpoint(model, params))
    jn.save_lora(path := tmp_path / "adapters", *after)
    assert numbers_in(path) == 2 * (22 + 32) + 48
    int8 = jn.quantize(MODEL, PARAMS, at="body/*")
    assert_array_equal(outputs(jn.load_lora(path, *int8)), outputs(after))
    with pytest.raises(InputError, match="a trained head/weight of shape"):
        jn.load_lora(path, *jn.quantize(MODEL, PARAMS))


def test_the_base_is_recognised_in_any_precision_and_another_is_refused(tmp_path):
    path, int8 = tmp_path / "adapters", jn.quantize(*BASE)
    halved = jn.Checkpoint(NORMED, jn.astype(BASE.params, "bfloat16"), BASE.state)
    for source in BASE, int8:
        jn.save_lora(path, *jn.lora(*source, rank=2, key=KEY))
        for base in BASE, int8, halved:
            assert_allclose(outputs(jn.load_lora(path, *base)), outputs(base), atol=1e-4)
        other = NORMED, BASE.params | {"head": NORMED.init(KEY)["head"]}, BASE.state
        with pytest.raises(InputError, match="another base, whose params/head/base/"):
            jn.load_lora(path, *other)
        with pytest.raises(InputError, match="another base, whose state/norm/mean"):
            jn.load_lora(path, NORMED, BASE.params, NORMED.init_state())
        moved = jn.load_lora(path, *other, check_base=False)
        assert_allclose(outputs(moved), outputs(jn.Checkpoint(*other)), atol=1e-4)


def test_a_model_that_an_earlier_release_saved_loses_nothing(tmp_path, capsys):
    old = jn.load(FIXTURES / "adapted_model_v1.safetensors")
    jn.save_lora(tmp_path / "adapters", *old)
    assert "holds the base's arrays too" in capsys.readouterr().err
    base = jn.Sequential(jn.Dense(3, 2), jn.Dense(2, 1))
    loaded = jn.load_lora(tmp_path / "adapters", base, base.init(KEY))
    jax.tree.map(assert_array_equal, loaded.params, old.params)
