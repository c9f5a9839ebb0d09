"""Neighbouring layers become one op, and give what they give one by one."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnets as jn
from tests.kernels.cases import assert_close, normal
from tests.rewrite.support import assert_same, in_float64, operations, with_gradients
from tests.support import Linear, needs_native

pytestmark = needs_native
X = normal((300, 6))
MODEL = jn.Sequential(
    jn.Standardize(6),
    jn.Dense(6, 9, bias=False),
    jn.BatchNorm(9),
    jn.Activation("hard_sigmoid", 0.2),
    jn.Dropout(0.5),
    jn.MLP([9, 20, 4], "gelu"),
    jn.Standardize(4, inverse=True),
)


def trees(model):
    shapes = jax.eval_shape(lambda: (model.init(jax.random.key(0)), model.init_state()))
    seeds = iter(range(100))
    params, state = jax.tree.map(lambda a: normal(a.shape, next(seeds)) / 2, shapes)
    return params, jax.tree.map(lambda a: 0.5 + abs(a), state)


def one_by_one(model, params, x, state):
    if not isinstance(model, jn.Sequential | jn.MLP):
        return model.apply(params, x, state=state)
    for name, layer in model._children.items():
        x = one_by_one(layer, params[name], x, (state or {}).get(name))
    return x


@pytest.mark.parametrize(
    ("model", "stacks"),
    [
        (MODEL, 1),
        (
            jn.Sequential(
                MODEL, Linear(4, 6), jn.Residual(jn.MLP([6, 5, 6])), jn.Activation("softmax")
            ),
            2,
        ),
    ],
)
def test_runs_are_fused(model, stacks):
    params, state = trees(model)
    program = jax.jit(model.apply).lower(params, X, state=state).compile()
    assert program.as_text().count('target="jaxnets_dense_stack"') == stacks
    expected = jax.jit(lambda: one_by_one(model, params, X, state))()
    assert_close(program(params, X, state=state), np.asarray(expected), slack=3)


def test_a_subclass_keeps_its_own_apply():
    @dataclasses.dataclass(frozen=True)
    class Negated(jn.Dense):
        def apply(self, params, x, *, mask=None, state=None):
            return -super().apply(params, x)

    models = [jn.Sequential(kind(6, 3), jn.Activation("tanh")) for kind in (jn.Dense, Negated)]
    plain, negated = (model.apply(trees(model)[0], X) for model in models)
    assert_close(negated, -np.asarray(plain))


def test_another_librarys_array_is_converted_as_for_one_layer():
    class Tensor:
        dtype, ndim = "its own", 2

        def __array__(self, *args, **kwargs):
            return X

    model = jn.Sequential(jn.Dense(6, 3), jn.Activation("relu"))
    params = trees(model)[0]
    exact = X.astype(float) @ params["0"]["weight"] + params["0"]["bias"]
    assert_close(model.apply(params, Tensor()), np.maximum(exact, 0))


def test_widths_that_do_not_chain_name_the_layer():
    model = jn.Sequential(jn.Dense(6, 3), jn.Activation("tanh"), jn.Dense(4, 2))
    with pytest.raises(ValueError, match=r"Dense\(4, 2\).*\(\.\.\., 4\), got \(300, 3\)"):
        model.apply(trees(model)[0], X)


@pytest.mark.parametrize("norm", ["pre", "post"])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("shape", [(100, 3), (1, 1)])
def test_a_block_is_four_products_two_norms_and_attention(norm, gated, shape):
    block, x = jn.TransformerBlock(6, 2, norm=norm, gated=gated), normal((*shape, 6))
    found = operations(lambda p, x: block.apply(p, x, mask=x[..., 0] > 0), trees(block)[0], x)
    assert (found["project_jointly"], found["project_gated"], found["project"]) == (
        1,
        gated,
        3 - gated,
    )
    assert found["select_n"] == 2  # of the input and the output
    assert not {"add", "mul", "activation"} & {*found}


@pytest.mark.parametrize("between", [jnp.sqrt, lambda x: x * jnp.log(x * x), jax.nn.relu])
def test_padding_between_products_reaches_no_gradient(between):
    model = jn.Sequential(jn.Dense(6, 4), jn.Activation("sigmoid"), between, jn.Dense(4, 2))
    mask = X[:, 0] > 0
    function = with_gradients(lambda p, x: model.apply(p, x, mask=mask))
    arguments = trees(model)[0], np.where(mask[:, None], X, np.nan)
    assert_same(found := jax.jit(function)(*arguments), in_float64(function, *arguments))
    assert np.isfinite(found[1][0]["0"]["bias"]).all()


IMAGES = normal((4, 12, 12, 5))
BLOCK = jn.Sequential(jn.Conv2D(5, 20, 3), jn.BatchNorm(20), jax.nn.silu)


def test_a_convolution_applies_its_batch_norm_and_activation():
    params, state = trees(BLOCK)
    assert "logistic" not in str(jax.jit(BLOCK.apply).trace(params, IMAGES, state=state).jaxpr)

    def and_gradients(apply):
        y, back = jax.vjp(apply, params, IMAGES)
        return y, back(normal(y.shape, 9))

    fused = jax.jit(lambda: and_gradients(lambda p, x: BLOCK.apply(p, x, state=state)))()
    expected = jax.jit(lambda: and_gradients(lambda p, x: one_by_one(BLOCK, p, x, state)))()
    for got, wanted in zip(*map(jax.tree.leaves, (fused, expected)), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5 * abs(wanted).max())


def test_a_batch_norm_applies_its_activation_in_training():
    model, x = jn.Sequential(jn.BatchNorm(5), jax.nn.silu), IMAGES.astype(float)
    (params, state), key = trees(model), jax.random.key(0)
    traced = jax.jit(model.apply_train).trace(params, IMAGES, key=key, state=state)
    assert "logistic" not in str(traced.jaxpr)
    y, moved = traced.lower().compile()(params, IMAGES, key=key, state=state)
    mean, variance = x.mean((0, 1, 2)), x.var((0, 1, 2))
    z = (x - mean) / np.sqrt(variance + 1e-5) * params["0"]["scale"] + params["0"]["bias"]
    assert_close(y, z / (1 + np.exp(-z)), slack=3)
    assert_close(moved["0"]["variance"], 0.9 * state["0"]["variance"] + 0.1 * variance)


def test_a_subclass_of_a_convolution_keeps_its_own_apply():
    @dataclasses.dataclass(frozen=True)
    class Negated(jn.Conv2D):
        def apply(self, params, x, *, mask=None, state=None):
            return -super().apply(params, x)

    models = [jn.Sequential(kind(5, 3, 3), jn.Activation("tanh")) for kind in (jn.Conv2D, Negated)]
    plain, negated = (model.apply(trees(model)[0], IMAGES) for model in models)
    np.testing.assert_allclose(negated, -plain, atol=1e-5)


@pytest.mark.parametrize(("inputs", "groups"), [(5, 1), (20, 1), (20, 2), (20, 20)])
def test_a_predictor_of_a_convolution(inputs, groups):
    model = jn.Sequential(jn.Conv2D(inputs, 20, 3, groups=groups), jn.BatchNorm(20), jax.nn.relu)
    (params, state), x = trees(model), normal((4, 12, 12, inputs))
    expected = jax.jit(lambda: one_by_one(model, params, x, state))()
    y = jn.Predictor(model, params, state, devices=jax.devices()[:1])(x)
    np.testing.assert_allclose(y, expected, atol=1e-5 * abs(expected).max())


def test_a_predictor_of_the_highest_precision_keeps_a_nan_to_its_windows():
    model, x = jn.Conv2D(16, 16, 3), np.array(normal((4, 16, 16, 16)))
    x[0, 5, 5, 0] = np.nan
    y = jn.Predictor(model, trees(model)[0], precision="highest")(x)
    assert np.isnan(y).any(-1).sum() == 9
