"""Several batches in a step give the step of one batch of them all."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnets as jn
from tests.layers.support import KEY, assert_trees_close, normal
from tests.support import Linear

pytestmark = pytest.mark.usefixtures("_one_device")
X, Y = normal(22, 5, 3), normal(22, 5, 2, seed=1)
MASK = np.arange(5) < np.random.default_rng(0).integers(1, 6, (22, 1))


@dataclasses.dataclass(frozen=True)
class Penalised(jn.Composite):
    inner: jn.Layer

    def forward(self, run, x, mask):
        y = run("inner", x, mask)
        run.add_loss(jnp.mean(abs(y)))
        return y


def fit(data, model=None, **options):
    usual = {"loss": optax.squared_error, "optimizer": optax.adam(0.1, eps=0.1), "key": KEY}
    return jn.fit(model or jn.Dense(3, 2), data, progress=False, **usual | options)


def stream(size, *arrays):
    return lambda epoch: [tuple(a[i : i + size] for a in arrays) for i in range(0, 22, size)]


CASES = {
    "plain": (lambda size: (X, Y), {}),
    "masked": (lambda size: (X, Y, MASK), {"weights": np.arange(22) % 4}),
    "stream": (lambda size: stream(size, X, Y, MASK), {"model": Penalised(jn.Dense(3, 2))}),
    "one number": (lambda size: stream(size, X, Y), {"loss": lambda a, b: ((a - b) ** 2).mean()}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_uneven_weights_and_a_short_last_window(name):
    data, options = CASES[name]
    parts = fit(data(3), batch_size=3, accumulate=3, epochs=2, ema=0.5, **options)
    whole = fit(data(9), batch_size=9, epochs=2, ema=0.5, **options)
    assert parts.step == whole.step == 6
    assert_trees_close((parts.params, parts.opt_state), (whole.params, whole.opt_state))
    assert_trees_close(parts.history, whole.history)


@pytest.mark.parametrize("size", [1, 4, 22])
def test_an_added_loss_is_reported_by_rows_whatever_the_weights(size):
    model, data = Penalised(jn.Dense(3, 2)), jn.Batch(X, Y, weights=np.arange(22.0) ** 2)
    options = {"batch_size": size, "optimizer": optax.sgd(0.0)}
    result = fit(data, model, validation=data, **options)
    outputs = np.asarray(model.apply(result.params, X))
    expected = np.average(((outputs - Y) ** 2).mean((1, 2)), 0, data.weights) + abs(outputs).mean()
    assert (record := result.history[-1])["validation_loss"] == pytest.approx(expected, 1e-5)
    assert not [name for name in record if "added" in name]


@pytest.mark.slow
def test_multi_steps_with_an_added_loss_and_even_weights():
    def after(optimizer, *parts):
        batches = [jn.Batch(X[a], Y[a], weights=np.full(22, 2.0)[a]) for a in parts]
        return fit(lambda epoch: batches, Penalised(jn.Dense(3, 2)), optimizer=optimizer).params

    found = after(optax.MultiSteps(optax.sgd(0.1), 2), slice(3), slice(3, 22))
    assert_trees_close(found, after(optax.sgd(0.1), slice(22)))


@pytest.mark.slow
def test_gradients_of_bfloat16_parameters_are_summed_in_float32():
    params, x = {"weight": jnp.zeros((1, 1), jnp.bfloat16)}, jnp.ones((1024, 1), jnp.bfloat16)
    options = {"loss": optax.squared_error, "optimizer": optax.sgd(0.5), "accumulate": 1024}
    trainer = jn.Trainer(Linear(1, 1), **options)
    weight = trainer.step(trainer.init(KEY, params), (x, 0.75 * x), KEY)[0].params["weight"]
    assert (weight.dtype, weight.item()) == (jnp.bfloat16, 0.75)


@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"accumulate": 2, "optimizer": optax.sgd(1.0)},
        {"optimizer": optax.MultiSteps(optax.sgd(1.0), 2)},
    ],
    ids=["accumulate", "MultiSteps"],
)
def test_batches_of_1_and_9_tokens_and_one_more(options, masks):
    def batch(tokens, value):
        x = np.full((1, 9 if masks else tokens, 1), value, np.float32)
        return x, x, np.arange(9)[None] < tokens if masks else None

    batches, params = [batch(1, -1), batch(9, 1)], {"weight": np.zeros((1, 1), np.float32)}
    given = {"model": Linear(1, 1), "params": params, "loss": lambda outputs, y: outputs} | options
    assert fit(lambda epoch: batches, **given).params["weight"] == pytest.approx(-0.8)
    assert fit(lambda epoch: batches[1:], **given).params["weight"] == pytest.approx(-1)


@pytest.mark.parametrize("rows", [22, 12, 2])
def test_a_trainer_cuts_its_batch(rows):
    def step(parts):
        options = {"loss": optax.squared_error, "optimizer": optax.sgd(0.1), "accumulate": parts}
        trainer = jn.Trainer(Penalised(jn.Dense(3, 2)), **options)
        return jax.jit(trainer.step)(trainer.init(KEY), (X[:rows], Y[:rows], MASK[:rows]), KEY)

    assert_trees_close(step(4), step(1))


@pytest.mark.slow
def test_each_batch_has_its_own_dropout_and_updates_the_statistics():
    model, x = jn.Sequential(jn.Dropout(0.5), Linear(64, 1), jn.BatchNorm(1)), np.ones((4, 64), "f")
    data = lambda epoch: [(x, x[:, :1])] * 3  # noqa: E731
    still = {"model": model, "optimizer": optax.sgd(0.0)}
    one, three = (fit(data, max_steps=1, accumulate=n, **still) for n in (1, 3))
    assert three.history[0]["loss"] != one.history[0]["loss"]
    assert not np.allclose(three.state["2"]["mean"], one.state["2"]["mean"])


@pytest.mark.slow
def test_a_run_resumes_between_windows(tmp_path):
    options = {"batch_size": 3, "accumulate": 3, "folder": tmp_path, "checkpoint_seconds": 0}
    fit((X, Y, MASK), max_steps=2, **options)
    with pytest.raises(jn.InputError, match="accumulate was 3, is 2"):
        fit((X, Y, MASK), max_steps=5, resume=True, **options | {"accumulate": 2})
    resumed = fit((X, Y, MASK), max_steps=5, resume=True, **options)
    assert_trees_close(resumed.params, fit((X, Y, MASK), max_steps=5, batch_size=9).params)


def test_mistakes():
    with pytest.raises(jn.InputError, match="accumulate: expected a positive integer, got 0"):
        fit((X, Y), accumulate=0)
    with pytest.raises(jn.InputError, match="accumulate: this optimiser"):
        fit((X, Y), accumulate=2, optimizer=optax.lbfgs())
