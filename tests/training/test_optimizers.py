"""`fit` gives what a loop written from optax's own instructions gives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from optax import contrib

import jaxnets as jn

pytestmark = pytest.mark.usefixtures("_one_device")
KEY = jax.random.key(0)
MODEL = jn.Sequential(jn.EmbeddingBag(30, 4), jn.Dense(4, 3))
PARAMS = MODEL.init(KEY)
RANDOM = np.random.default_rng(0)
BATCHES = [(RANDOM.integers(0, 30, (4, 2)), RANDOM.integers(0, 3, 4)) for _ in range(6)]
SAM = functools.partial(
    contrib.sam, optax.sgd(0.1), optax.chain(contrib.normalize(), optax.sgd(0.1))
)


def loss_of(params, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(MODEL.apply(params, x), y).mean()


def fitted(optimizer, **options):
    options |= {"key": KEY, "params": PARAMS, "progress": False}
    return jn.fit(
        MODEL, lambda _: BATCHES, loss=jn.kernels.cross_entropy, optimizer=optimizer, **options
    )


def by_hand(optimizer, gradient, params=PARAMS):
    """`gradient(params, x, y)` gives it with the keywords for `optimizer.update`."""

    @jax.jit
    def step(params, state, x, y):
        gradients, extras = gradient(params, x, y)
        updates, state = optimizer.update(gradients, state, params, **extras)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    with jax.numpy_dtype_promotion("standard"):
        for batch in BATCHES:
            params, state = step(params, state, *batch)
    return params


def assert_close(actual, expected):
    assert not np.allclose(expected["0"]["table"], PARAMS["0"]["table"], atol=1e-4)
    jax.tree.map(functools.partial(assert_allclose, atol=2e-5), actual, expected)


@pytest.mark.parametrize(
    ("optimizer", "needs"),
    [
        pytest.param(optax.adamw(0.1, weight_decay=0.1), "", id="adamw"),
        pytest.param(optax.MultiSteps(optax.sgd(0.1), 3), "", id="multi-steps"),
        pytest.param(optax.chain(optax.sgd(0.1), optax.apply_every(2)), "", id="apply-every"),
        pytest.param(optax.lion(0.01), "", id="lion"),
        pytest.param(optax.adafactor(0.1, min_dim_size_to_factor=2), "", id="adafactor"),
        pytest.param(optax.chain(optax.adaptive_grad_clip(0.1), optax.sgd(1.0)), "", id="clip"),
        pytest.param(optax.polyak_sgd(), "value", id="polyak"),
        pytest.param(contrib.momo(), "value", id="momo"),
        pytest.param(
            optax.chain(optax.sgd(1.0), contrib.reduce_on_plateau(patience=1)),
            "value",
            id="plateau",
        ),
        pytest.param(optax.lbfgs(), "value grad value_fn", id="lbfgs", marks=pytest.mark.slow),
        pytest.param(contrib.sophia(0.1), "obj_fn", id="sophia", marks=pytest.mark.slow),
        pytest.param(SAM(), "", id="sam"),
        pytest.param(SAM(opaque_mode=True), "grad_fn", id="opaque-sam"),
    ],
)
def test_equals_a_loop_by_hand(optimizer, needs):
    def gradient(params, x, y):
        loss = functools.partial(loss_of, x=x, y=y)
        value, grad = jax.value_and_grad(loss)(params)
        extras = {"value": value, "grad": grad, "value_fn": lambda p: loss(p), "obj_fn": loss}
        extras["grad_fn"] = lambda params, _: jax.grad(loss)(params)
        return grad, {name: extras[name] for name in needs.split()}

    assert_close(fitted(optimizer).params, by_hand(optimizer, gradient))


def test_lookahead_gives_its_slow_weights():
    optimizer, pair = optax.lookahead(optax.sgd(0.5), 4, 0.5), optax.LookaheadParams(PARAMS, PARAMS)
    expected = by_hand(optimizer, lambda p, *batch: (jax.grad(loss_of)(p.fast, *batch), {}), pair)
    result = fitted(optimizer)
    assert_close(result.params, expected.slow)
    assert_close(result.last.params, expected.fast)


@pytest.mark.slow
def test_private_training_clips_each_examples_gradient():
    def gradient(params, x, y):
        each = [jax.grad(loss_of)(params, x[i : i + 1], y[i : i + 1]) for i in range(len(x))]
        return jax.tree.map(lambda *arrays: jnp.stack(arrays), *each), {}

    optimizer = contrib.dpsgd(0.5, l2_norm_clip=0.3, noise_multiplier=0.1, key=0)
    assert_close(fitted(optimizer).params, by_hand(optimizer, gradient))


def test_complex_parameters_descend():
    class Factor(jn.Layer):
        def init(self, key):
            return {"z": jnp.zeros((), jnp.complex64)}

        def apply(self, params, x, *, mask=None, state=None):
            return params["z"] * x

    x, options = np.ones(4, np.complex64), {"key": KEY, "epochs": 30, "progress": False}
    options |= {"loss": lambda a, b: abs(a - b) ** 2, "optimizer": optax.sgd(0.3)}
    assert_allclose(jn.fit(Factor(), (x, x * (1 + 2j)), **options).params["z"], 1 + 2j, rtol=1e-5)


def test_a_table_that_the_head_also_uses_trains():
    class Tied(jn.Sequential):
        def apply(self, params, x, **options):
            return super().apply(params, x, **options) @ params["0"]["table"].T

    model, ids = Tied(jn.Embedding(5, 8, init_scale=0.1)), np.arange(5)
    options = {"loss": jn.kernels.cross_entropy, "optimizer": optax.adam(0.1), "progress": False}
    for sparse in False, True:
        result = jn.fit(model, (ids, ids), key=KEY, epochs=30, sparse=sparse, **options)
        assert result.history[-1]["loss"] < 0.01


def plain_gradient(params, x, y):
    return jax.grad(loss_of)(params, x, y), {}


@pytest.mark.slow
def test_schedule_free_validates_and_returns_its_evaluation_parameters():
    optimizer, params = contrib.schedule_free_sgd(0.5), PARAMS
    state = optimizer.init(params)
    with jax.numpy_dtype_promotion("standard"):
        for batch in BATCHES:
            updates, state = optimizer.update(plain_gradient(params, *batch)[0], state, params)
            params = optax.apply_updates(params, updates)
        expected = contrib.schedule_free_eval_params(state, params)
    halves = optax.multi_transform({"0": optimizer, "1": optimizer}, {"0": "0", "1": "1"})
    for wrapped in optimizer, optax.chain(optax.identity(), halves):
        result = fitted(wrapped, validation=BATCHES[0])
        assert_close(result.params, expected)
        assert_close(result.last.params, params)
        assert_allclose(result.history[-1]["validation_loss"], loss_of(expected, *BATCHES[0]), 1e-5)


def test_sam_returns_no_perturbed_parameters():
    assert_close(fitted(SAM(), max_steps=3).params, fitted(SAM(), max_steps=2).params)
