"""Frozen arrays, moving averages, and the step on its own."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxnets as jn
from tests.layers.support import KEY, assert_trees_close

pytestmark = pytest.mark.usefixtures("_one_device")
RANDOM = np.random.default_rng(0)
BATCH = X, Y = RANDOM.standard_normal((8, 3), np.float32), RANDOM.integers(0, 2, 8)
MODEL = jn.Sequential(jn.Dense(3, 4, bias=False), jn.BatchNorm(4), jn.Dropout(0.2), jn.Dense(4, 2))
USUAL = {"loss": jn.kernels.cross_entropy, "optimizer": optax.adamw(0.1, weight_decay=0.5)}


def fit(model=MODEL, batch=BATCH, **options):
    return jn.fit(model, lambda _: [batch], **USUAL | {"key": KEY, "progress": False} | options)


def paths(tree):
    return {
        jax.tree_util.keystr(p, simple=True, separator="/")
        for p, _ in jax.tree.leaves_with_path(tree)
    }


@pytest.mark.parametrize(
    ("trainable", "expected"),
    [
        ("3/*", {"3/weight", "3/bias"}),
        ("3", {"3/weight", "3/bias"}),
        (["*/bias", "0/*"], {"0/weight", "1/bias", "3/bias"}),
        (["!0", "!*/bias"], {"1/scale", "3/weight"}),
    ],
)
def test_frozen_arrays_do_not_decay_and_have_no_optimiser_state(trainable, expected):
    params = jax.tree.map(lambda a: a + 1, MODEL.init(KEY))
    result = fit(params=params, trainable=trainable)
    moved = jax.tree.map(lambda a, b: True if np.any(a != b) else None, result.params, params)
    assert paths(moved) == paths(result.opt_state[0].mu) == expected


def test_a_frozen_layer_is_not_differentiated_and_may_hold_integers():
    @dataclasses.dataclass(frozen=True)
    class Opaque(jn.Layer):
        def init(self, key):
            return {"order": jnp.array([2, 0, 1], jnp.int8), "scale": jnp.ones(())}

        def apply(self, params, x, *, mask=None, state=None):
            scaled = x[:, params["order"]] * params["scale"]
            return jax.pure_callback(np.asarray, x, scaled)  # which has no gradient

    model, head = jn.Sequential(Opaque(), jn.Dense(3, 2)), jn.Dense(3, 2)
    params = model.init(KEY)
    result = fit(model, params=params, trainable="!0/scale", epochs=3)
    expected = fit(head, (X[:, [2, 0, 1]], Y), params=params["1"], epochs=3)
    assert_trees_close(result.params["1"], expected.params)
    assert_array_equal(result.params["0"]["order"], params["0"]["order"], strict=True)


def test_a_frozen_table_under_sparse_updates():
    model, batch = jn.Sequential(jn.Embedding(9, 3), jn.Dense(3, 2)), (np.arange(8)[::-1], Y)
    sparse, dense = (fit(model, batch, trainable="1", sparse=s, epochs=2) for s in (True, False))
    assert_trees_close(sparse.params, dense.params)


@pytest.mark.slow
def test_the_average_is_returned_and_validated():
    seen, options = [], {"epochs": 4}
    fit(callbacks=lambda _, params, state: seen.append((params, state)), **options)
    shares = 0.9 ** np.arange(4)[::-1]
    expected = jax.tree.map(lambda *arrays: np.average(arrays, 0, shares), *seen)
    result = fit(ema=0.9, **options)
    assert_trees_close((result.params, result.state), expected)
    assert_trees_close((result.last.params, result.last.state), seen[-1])
    record = fit(ema=0.9, validation=BATCH, **options).history[-1]
    logits = MODEL.apply(result.params, X, state=result.state)
    assert_allclose(
        record["validation_loss"], jn.kernels.cross_entropy(logits, Y).mean(), rtol=1e-5
    )


@pytest.mark.slow
def test_the_step_is_fits_and_maps_over_an_ensemble():
    trainer, keys = jn.Trainer(MODEL, **USUAL, ema=0.5), jax.random.split(KEY, 2)
    members, step = jax.vmap(trainer.init)(keys), jax.jit(jax.vmap(trainer.step, (0, None, 0)))
    for _ in range(3):
        members, scores = step(members, BATCH, keys)
    held_out = jax.jit(jax.vmap(trainer.evaluate, (0, None, 0)))(members, BATCH, keys)
    for i, key in enumerate(keys):
        result = fit(key=key, epochs=3, ema=0.5, validation=BATCH)
        assert_trees_close(jax.tree.map(lambda a, i=i: a[i], members), result.last, 1e-4)
        own = {n: v[i] for n, v in scores.items()} | {
            f"validation_{n}": v[i] for n, v in held_out.items()
        }
        assert_trees_close(own | {"step": 3, "epoch": 3}, result.history[-1], 1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trainable": "4/*"}, r"'4/\*' matches nothing; the paths are 0/weight, 1/bias, 1/scale"),
        ({"trainable": "!*"}, "no floating-point array to train"),
        ({"trainable": 3}, "expected a pattern"),
        ({"ema": 1}, "between 0 and 1"),
        ({"opt_state": ()}, "of another optimiser"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(**options)


def test_a_scan_of_steps_goes_on_from_the_last_state_of_fit():
    options = USUAL | {"key": KEY, "progress": False}
    model, first = jn.Dense(3, 2), jn.fit(jn.Dense(3, 2), BATCH, **options)
    step = jn.Trainer(model, **USUAL).step
    last, _ = jax.lax.scan(lambda state, _: step(state, BATCH, KEY), first.last, length=2)
    assert_trees_close(last.params, jn.fit(model, BATCH, epochs=3, **options).params)
