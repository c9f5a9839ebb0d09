import gc
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxnets as jn
from tests.layers.sequences import assert_close, lengths_mask, normal, random_params
from tests.support import Noisy, run

KEY = jax.random.key(0)
X = normal(64, 4) + 3
LABELS = (X[:, 0] > X[:, 1]).astype(np.int32)


@pytest.fixture(autouse=True)
def _as_flax_and_optax_need():
    with jax.numpy_dtype_promotion("standard"):
        yield


class Net(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(4, 8, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)])
        self.sizes = [4, 8]  # a setting that cannot be hashed

    def __call__(self, x):
        return self.layers[1](self.layers[0](self.norm(x)))


def snapshot(module):
    def plain(a):
        return np.array(jax.random.key_data(a) if a.dtype == KEY.dtype else a).tolist()

    return nnx.graphdef(module), [plain(a) for a in jax.tree.leaves(nnx.state(module))]


call = nnx.jit(lambda module, x, **given: module(x, **given))


@pytest.mark.slow
def test_importing_jaxnets_leaves_flax_alone(tmp_path):
    code = "import sys, jaxnets as jn; print(dir(jn.interop), 'flax' in sys.modules)"
    printed = run([sys.executable, "-c", code], tmp_path).stdout
    assert "'to_flax'" in printed
    assert printed.endswith("False\n")
    assert not hasattr(jn.interop, "to_flux")


@pytest.mark.slow
def test_our_model_trains_inside_a_flax_model():
    model = jn.Sequential(jn.BatchNorm(4), jn.Dense(4, 8), jn.Dropout(0.1))
    params, state = jax.jit(model.init)(KEY), model.init_state()
    inner = jn.interop.to_flax(model, params, state)
    outer = nnx.Sequential(inner, nnx.Linear(8, 2, rngs=nnx.Rngs(0)))
    optimizer = nnx.Optimizer(outer, optax.sgd(0.5), wrt=nnx.Param)
    assert len(jax.tree.leaves(nnx.state(inner, nnx.Param))) == len(jax.tree.leaves(params))

    @nnx.jit
    def step(outer, optimizer):
        gradients = nnx.grad(lambda m: jn.kernels.cross_entropy(m(X), LABELS).mean())(outer)
        optimizer.update(outer, gradients)

    for _ in range(80):
        step(outer, optimizer)
    outer.eval()
    assert (np.argmax(call(outer, X), 1) == LABELS).mean() > 0.9

    back = jn.interop.from_flax(inner)
    assert back.model == model
    changed = jax.tree.map(
        lambda a, b: np.any(np.asarray(a) != b), (back.params, back.state), (params, state)
    )
    assert all(jax.tree.leaves(changed))
    assert_close(call(inner, X), jax.jit(model.apply)(back.params, X, state=back.state))


def test_train_eval_and_view_switch_randomness_and_state():
    module = jn.interop.to_flax(Noisy(), {}, Noisy().init_state())
    module = nnx.merge(*nnx.split(module))
    other = jn.interop.to_flax(Noisy(), {}, Noisy().init_state(), rngs=nnx.Rngs(dropout=1))
    assert len({float(call(m, 0.0)) for m in (module, module, other)}) == 3
    assert call(nnx.view(module, deterministic=True, use_running_average=True), 0.0) == 0
    module.eval()
    assert call(module, 0.0) == 0
    module.train()
    assert call(module, 0.0) != 0
    assert jn.interop.from_flax(module).state["calls"] == 3
    module.set_attributes(deterministic=True)
    with pytest.raises(ValueError, match=r"Noisy.*switch together"):
        module(0.0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [jn.TransformerBlock(4, 2, dropout=0.5), jn.GRU(4, 2, layers=2, dropout=0.5)], ids=repr
)
def test_dropout_deep_in_a_model_is_on_in_training(model):
    module = jn.interop.to_flax(model, random_params(model))
    assert not np.allclose(call(module, X), call(module, X))


def test_a_users_block_in_a_scan_trains_with_keys():
    class Jittered(jn.Composite):
        def forward(self, run, x, mask):
            return x + jax.random.normal(run.key(), x.shape) if run.training else x

    module = jn.interop.to_flax(jn.Scan(Jittered(), 2), {})
    assert not np.allclose(module(X), module(X))


def test_two_converted_modules_drop_different_elements():
    first, second = (jn.interop.to_flax(jn.Dropout(0.5), {})(jnp.ones(100)) for _ in range(2))
    assert 25 < np.sum(first != second) < 75


@pytest.mark.slow
def test_a_batch_norm_in_a_sequential_leaves_masked_positions_out():
    norm = nnx.BatchNorm(4, momentum=0.0, rngs=nnx.Rngs(0))
    layer, params, state = jn.interop.from_flax(nnx.Sequential(jnp.cos, nnx.Sequential(norm)))
    x, mask = normal(2, 3, 4), lengths_mask([3, 1], 3)
    _, state = layer.apply_train(params, x, key=KEY, mask=mask, state=state)
    mean = state["layers"]["1"]["layers"]["0"]["mean"]
    np.testing.assert_allclose(mean, np.cos(x)[np.asarray(mask)].mean(0), atol=1e-6)
    # After pooling, the shape of the input is the mask's only by chance.
    pooled = nnx.Sequential(lambda x: x.sum(1), norm)
    layer, params, state = jn.interop.from_flax(pooled, output_mask=lambda _: None)
    x, mask = normal(2, 4, 4), lengths_mask([4, 1], 4)
    _, state = layer.apply_train(params, x, key=KEY, mask=mask, state=state)
    expected = np.where(mask[..., None], x, 0).sum(1).mean(0)
    np.testing.assert_allclose(state["layers"]["1"]["mean"], expected, atol=1e-6)


def test_a_frozen_batch_norm_normalises_as_at_inference():
    rngs = nnx.Rngs(0)
    module = nnx.Sequential(nnx.BatchNorm(4, rngs=rngs), nnx.Linear(4, 1, rngs=rngs))
    layer, params, state = jn.interop.from_flax(module)
    given = {"params": params, "state": state, "trainable": "layers/1", "progress": False}
    given |= {"loss": optax.squared_error, "optimizer": optax.sgd(1.0), "key": KEY}
    result = jn.fit(layer, (X, X[:, :1]), batch_size=len(X), epochs=1, **given)
    # The statistics start at mean 0 and variance 1, so at inference the norm changes nothing.
    errors = np.asarray(X @ params["layers"]["1"]["kernel"] - X[:, :1])
    np.testing.assert_allclose(result.params["layers"]["1"]["bias"], -2 * errors.mean(0), rtol=1e-3)


def test_masks_and_keywords_pass_and_a_model_without_dropout_holds_only_parameters():
    model = jn.MultiHeadAttention(4, 2)
    params = random_params(model)
    given = {"mask": np.arange(64) < 9, "segments": np.arange(64) // 4}
    module = nnx.merge(*nnx.split(jn.interop.to_flax(model, params), nnx.Param))
    assert_close(jax.jit(lambda: module(X, **given))(), jax.jit(model.apply)(params, X, **given))


@pytest.mark.slow
def test_a_flax_module_trains_in_fit_and_is_left_untouched():
    module = Net(nnx.Rngs(0))
    before = snapshot(module)
    layer, params, state = jn.interop.from_flax(module)
    model = jn.Sequential(layer, jn.Dense(8, 2))
    result = jn.fit(
        model,
        (X, LABELS),
        loss=jn.kernels.cross_entropy,
        optimizer=optax.sgd(0.5),
        key=KEY,
        epochs=40,
        batch_size=64,
        params={"0": params, "1": random_params(jn.Dense(8, 2))},
        state={"0": state},
        progress=False,
    )
    logits = jax.jit(model.apply)(result.params, X, state=result.state)
    assert (np.argmax(logits, 1) == LABELS).mean() > 0.9
    assert_close(result.state["0"], {"norm": {"mean": X.mean(0), "var": X.var(0)}})
    assert not np.allclose(
        result.params["0"]["layers"]["0"]["kernel"], params["layers"]["0"]["kernel"]
    )
    assert snapshot(module) == before

    trained = jn.interop.to_flax(layer, result.params["0"], result.state["0"])
    assert type(trained) is Net
    assert_close(trained.norm.mean[...], X.mean(0))


def test_values_and_gradients_are_the_modules_own_at_inference():
    module = Net(nnx.Rngs(0))
    layer, params, state = jn.interop.from_flax(module)
    module.eval()
    rows = jax.vmap(lambda p, x: layer.apply(p, x, state=state), (None, 0))
    value, gradients = jax.jit(jax.value_and_grad(lambda p: jnp.sin(rows(p, X)).sum()))(params)
    expected = nnx.jit(nnx.value_and_grad(lambda m: jnp.sin(m(X)).sum()))(module)
    assert_close(jax.tree.leaves((value, gradients)), jax.tree.leaves(expected))


@pytest.mark.slow
def test_the_layer_is_a_hashable_value_that_holds_no_arrays():
    layer, params, _ = jn.interop.from_flax(Net(nnx.Rngs(0)))
    assert {layer} == {jn.interop.from_flax(Net(nnx.Rngs(1))).model}
    assert (
        jn.interop.from_flax(nnx.Dropout(0.1)).model != jn.interop.from_flax(nnx.Dropout(0.2)).model
    )
    kernel = weakref.ref(params["layers"]["0"]["kernel"])
    del params
    gc.collect()
    assert kernel() is None


@pytest.mark.parametrize("holds_a_stream", [True, False])
def test_flaxs_dropout_follows_our_key(holds_a_stream):
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0) if holds_a_stream else None)
    module = nnx.Sequential(lambda x: x, dropout)
    layer, params, state = jn.interop.from_flax(Twice(dropout) if holds_a_stream else module)
    assert params == state == {}
    train = jax.jit(lambda key: layer.apply_train({}, X, key=key)[0])
    first = np.asarray(train(KEY))
    assert (first != 0).mean() == pytest.approx(0.25 if holds_a_stream else 0.5, abs=0.1)
    np.testing.assert_array_equal(train(jax.random.PRNGKey(0)), first)
    assert (np.asarray(train(jax.random.key(1))) != first).any()
    np.testing.assert_array_equal(layer.apply({}, X), X)


class Twice(nnx.Module):
    def __init__(self, inner):
        self.first = self.second = inner

    def __call__(self, x):
        self.seen = nnx.Intermediate(x)
        return self.second(self.first(x))


def test_a_shared_parameter_appears_once_and_a_new_variable_not_at_all():
    layer, params, _ = jn.interop.from_flax(
        Twice(nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(0)))
    )
    (kernel,) = map(np.asarray, jax.tree.leaves(params))
    assert_close(jax.jit(layer.apply_train)(params, X, key=KEY), (X @ kernel @ kernel, {}))


class Total(nnx.Module):
    def __call__(self, x, mask):
        return (x + 1).sum(-2, where=mask[..., None])


def test_a_users_module_gets_the_mask_and_may_end_it():
    layer = jn.interop.from_flax(Total(), output_mask=lambda mask: None).model
    model, x, mask = jn.Sequential(layer, jn.Dropout(0.5)), normal(2, 3, 4), lengths_mask([3, 1], 3)
    y = jax.jit(model.apply)(model.init(KEY), x, mask=mask)
    assert_close(y, np.stack([x[0].sum(0) + 3, x[1, 0] + 1]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        lambda rngs: nnx.BatchNorm(4, rngs=rngs),
        lambda rngs: nnx.LayerNorm(4, rngs=rngs),
        lambda rngs: nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs),
    ],
)
def test_padding_does_not_reach_flaxs_own_modules(build):
    layer, params, state = jn.interop.from_flax(nnx.jit(build)(nnx.Rngs(0)))
    train, mask = jax.jit(layer.apply_train), np.arange(4) < 3  # as long as a vector is wide
    padded = np.where(mask[:, None], X[:4], np.nan)
    y, new_state = train(params, padded, key=KEY, mask=mask, state=state)
    assert np.isfinite(y).all()
    assert_close((np.asarray(y)[:3], new_state), train(params, X[:3], key=KEY, state=state))


def test_a_function_that_builds_the_module_makes_init_work():
    model = jn.Sequential(jn.interop.from_flax(lambda rngs: Net(rngs)).model)
    expected = Net(nnx.Rngs(jax.random.fold_in(KEY, 0))).layers[0].kernel[...]
    assert_close(jax.jit(model.init)(KEY)["0"]["layers"]["0"]["kernel"], expected)
    assert_close(model.init_state(), {"0": {"norm": {"mean": np.zeros(4), "var": np.ones(4)}}})


def test_errors(tmp_path):
    layer, params, state = jn.interop.from_flax(Net(nnx.Rngs(0)))
    with pytest.raises(TypeError, match=r"FromFlax\(Net\): cannot make new params.*lambda rngs"):
        layer.init(KEY)
    with pytest.raises(TypeError, match="cannot make new state"):
        layer.init_state()
    with pytest.raises(ValueError, match=r"Net\): expected state {'norm/mean': \(4,\).*got None"):
        layer.apply(params, X)
    with pytest.raises(ValueError, match=r"Net\): expected params.*\(4, 8\).*got.*\(8, 4\)"):
        layer.apply(jax.tree.map(np.transpose, params), X, state=state)
    with pytest.raises(TypeError, match=r"Net\): expected a boolean mask"):
        layer.apply(params, X, state=state, mask=np.ones(64))
    with pytest.raises(TypeError, match=r"cannot save.*Flax"):
        jn.save(tmp_path / "model.safetensors", jn.Sequential(layer), {"0": params})
    assert not list(tmp_path.iterdir())
    with pytest.raises(TypeError, match=r"expected an nnx\.Module.*Dense"):
        jn.interop.from_flax(jn.Dense(2, 2))
    with pytest.raises(TypeError, match=r"expected a jn\.Layer, got Dropout"):
        jn.interop.to_flax(nnx.Dropout(0.5), {})
