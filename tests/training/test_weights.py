"""The objective is the weighted mean over all the data, and masked positions have no part in it."""

import dataclasses
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxnets as jn
from jaxnets._errors import InputError
from tests.layers.support import KEY, assert_trees_close
from tests.support import Linear
from tests.training.job import assert_same

RANDOM = np.random.default_rng(0)
# One example in a hundred is of class 1, and nothing tells which.
NOTHING, RARE = np.zeros((100, 1), np.float32), np.int32(np.arange(100) == 37)
BALANCED = np.float32([1, 99])
X, Y = RANDOM.standard_normal((2, 8, 4, 4), np.float32)
MASK = np.arange(4) < np.array([[1], [4], [2], [4], [1], [3], [1], [1]])
WEIGHT = np.ones((4, 4), np.float32)


def balancing(y):
    return jnp.asarray(BALANCED)[y]


def batches(size, weights=None):
    starts = range(0, 100, size)
    whole = jn.Batch(NOTHING, RARE, weights=weights)
    return [jax.tree.map(lambda a, i=i: a[i : i + size], whole) for i in starts]


def falling(size, epochs=30):
    return optax.sgd(optax.linear_schedule(size / 100, 0, epochs * -(-100 // size)))


def assert_balanced(params):
    assert_allclose(jax.nn.softmax(params["bias"])[1], 0.5, atol=0.03)


def fit(data, model=None, **options):
    usual = {"loss": optax.squared_error, "optimizer": optax.sgd(0.1), "progress": False}
    usual |= {"key": KEY, "devices": jax.devices()[:1]}
    usual |= {} if model else {"params": {"weight": WEIGHT}}
    return jn.fit(model or Linear(4, 4), data, **usual | options)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (1, {"data": (NOTHING, RARE), "weights": balancing}),
        (20, {"data": (NOTHING, RARE), "weights": BALANCED[RARE], "devices": jax.devices()}),
        (1, {"data": lambda _: batches(1), "weights": balancing}),
        (32, {"data": lambda _: batches(32, BALANCED[RARE] / 1000)}),
    ],
    ids=["function", "devices", "stream", "uneven-stream"],
)
def test_a_weight_of_99_balances_a_class_of_1_percent(size, options):
    options = options | {"loss": jn.kernels.cross_entropy, "optimizer": falling(size)}
    assert_balanced(fit(model=jn.Dense(1, 2), batch_size=size, epochs=30, **options).params)


def test_it_does_so_in_a_loop_of_ones_own():
    options = {"loss": jn.kernels.cross_entropy, "optimizer": falling(4), "weights": balancing}
    trainer = jn.Trainer(jn.Dense(1, 2), **options)
    train_state, step = trainer.init(KEY), jax.jit(trainer.step)
    for batch in batches(4) * 30:
        train_state, _ = step(train_state, batch, KEY)
    assert_balanced(train_state.params)


@pytest.mark.parametrize(
    ("data", "weights"),
    [
        (jn.Batch(X, Y, weights=np.arange(8.0)), np.arange(8.0)[:, None].repeat(4, 1)),
        (jn.Batch(X, Y, weights=MASK), MASK),
        (jn.Batch(X, np.where(MASK[..., None], Y, np.nan), MASK), MASK),
        (jn.Batch(X, Y, MASK, np.arange(8.0)), MASK * np.arange(8.0)[:, None]),
    ],
    ids=["examples", "positions", "mask", "mask-and-examples"],
)
def test_an_epochs_gradients_add_up_to_that_of_the_weighted_mean(data, weights):
    result = fit(data, batch_size=2, optimizer=optax.MultiSteps(optax.sgd(1.0), 4), validation=data)
    shares, errors = weights[..., None] / weights.sum() / 4, X @ WEIGHT - Y
    after = WEIGHT - 2 * np.einsum("bti,bto->io", X, shares * errors)
    assert_allclose(result.params["weight"], after, atol=1e-5)
    expected = (shares * (X @ after - Y) ** 2).sum()
    assert_allclose(result.history[-1]["validation_loss"], expected, rtol=1e-5)


def test_large_data_is_weighed_in_parts(monkeypatch):
    monkeypatch.setattr("jaxnets.training._weighing._BLOCK_BYTES", 30)
    result = fit((X, Y), weights=np.arange(8.0), batch_size=3)
    assert_allclose(result.last.weighing.of_example, 3.5 * Y[0].size)


def test_a_record_has_the_weighted_mean_of_its_steps():
    weights = np.arange(8.0) ** 2
    stream = [
        jn.Batch(X[i : i + 2], Y[i : i + 2], weights=weights[i : i + 2]) for i in (0, 2, 4, 6)
    ]
    (record,) = fit(lambda _: stream, optimizer=optax.sgd(0.0)).history
    expected = np.average(((X @ WEIGHT - Y) ** 2).mean((1, 2)), weights=weights)
    assert_allclose(record["loss"], expected, rtol=1e-5)


def test_private_training_keeps_the_weights():
    unclipped = optax.contrib.dpsgd(0.1, l2_norm_clip=1e6, noise_multiplier=0.0, key=0)
    data = jn.Batch(X, Y, weights=np.arange(8.0))
    assert_trees_close(fit(data, optimizer=unclipped).params, fit(data).params)


def test_a_weighted_stream_goes_on_as_if_unbroken(tmp_path):
    def stream(epoch, stop=None):
        for i in range(8):
            if (epoch, i) == stop:
                signal.raise_signal(signal.SIGINT)
            yield jn.Batch(X[i : i + 1], Y[i : i + 1], weights=np.float32([i + 1]))

    whole = fit(stream, epochs=2)
    with pytest.raises(KeyboardInterrupt):
        fit(lambda epoch: stream(epoch, (0, 4)), epochs=2, folder=tmp_path)
    assert_same(fit(stream, epochs=2, folder=tmp_path, resume=True), whole)
    assert_trees_close(fit(stream, start=fit(stream), params=None).params, whole.params)


@dataclasses.dataclass(frozen=True)
class Wired(jn.Composite):
    """It writes no `output_mask`."""

    inner: jn.Layer
    finish: object

    def forward(self, run, x, mask):
        return self.finish(run("inner", x, mask))


@pytest.mark.parametrize(
    ("model", "y", "loss"),
    [
        (jn.Dense(4, 3), RANDOM.integers(0, 3, (8, 4)), jn.kernels.cross_entropy),
        (jn.Sequential(jn.Dense(4, 3)), np.zeros((8, 4), int), jn.kernels.linear_cross_entropy),
        (jn.Conv1D(4, 4, 1, stride=2), Y[:, ::2], optax.squared_error),
        (Wired(jn.Dense(4, 4), jnp.tanh), Y, optax.squared_error),
        (Wired(jn.Dense(4, 1), lambda y: y[..., 0]), Y[..., 0], optax.squared_error),
        (jn.Dense(4, 4), Y, lambda outputs, y: ((outputs - y) ** 2).mean()),
    ],
    ids=["classes", "fused", "strided", "composite", "squeezed", "one-number"],
)
def test_targets_at_masked_positions_change_nothing(model, y, loss):
    mask = np.asarray(model.output_mask(MASK))
    other = np.where(np.expand_dims(mask, tuple(range(2, y.ndim))), y, y * 0 + 2)
    first, second = (fit((X, own, MASK), model, loss=loss).params for own in (y, other))
    assert_trees_close(first, second)
    assert optax.tree.norm(optax.tree.sub(first, model.init(jax.random.fold_in(KEY, 0)))) > 0.01


def test_pooled_features_that_are_as_many_as_the_positions_are_not_masked():
    model, y = Wired(Linear(4, 4), lambda y: y[:, 0]), Y[:, 0]
    result = fit((X, y, MASK), model, params={"inner": {"weight": WEIGHT}})
    assert_allclose(result.history[0]["loss"], ((X[:, 0] @ WEIGHT - y) ** 2).mean(), rtol=1e-5)


def test_nor_are_they_with_row_sparse_updates():
    model, table = jn.Sequential(jn.Embedding(32, 4), lambda y: y[:, 0]), X.reshape(32, 4)
    data, params = (np.arange(32).reshape(8, 4), Y[:, 0], MASK), {"0": {"table": table}, "1": {}}
    (record,) = fit(data, model, params=params, sparse=True).history
    assert_allclose(record["loss"], ((X[:, 0] - Y[:, 0]) ** 2).mean(), rtol=1e-5)


@pytest.mark.parametrize("name", ["pooled", "each"])
def test_of_two_outputs_only_the_one_with_positions_is_masked(name):
    model = Wired(Linear(4, 4), lambda y: {"each": y, "pooled": y[:, 0]})
    x, y, kept = (X[:, 0], Y[:, 0], slice(None)) if name == "pooled" else (X, Y, MASK)
    options = {"loss": lambda outputs, y: (outputs[name] - y) ** 2}
    result = fit((X, y, MASK), model, params={"inner": {"weight": WEIGHT}}, **options)
    errors = (x @ WEIGHT - y)[kept]
    assert_allclose(result.history[0]["loss"], (errors**2).mean(), rtol=1e-5)
    after = WEIGHT - 0.2 * x[kept].T @ errors / errors.size
    assert_allclose(result.params["inner"]["weight"], after, atol=1e-5)


def test_a_forecast_that_is_as_long_as_its_input_is_not_masked():
    model = Wired(Linear(4, 4), lambda y: y[:, :1].repeat(4, 1))
    result = fit((X, Y, MASK), model, params={"inner": {"weight": WEIGHT}})
    assert_allclose(result.history[0]["loss"], ((X[:, :1] @ WEIGHT - Y) ** 2).mean(), rtol=1e-5)


def flat_error(outputs, y):
    return (outputs.reshape(-1, 4) - y.reshape(-1, 4)) ** 2


def test_a_loss_that_joins_batch_and_time_leaves_out_masked_positions():
    data = X, np.where(MASK[..., None], Y, np.nan), MASK
    (record,) = fit(data, loss=flat_error, metrics={"flat": flat_error}).history
    expected = ((X @ WEIGHT - Y)[MASK] ** 2).mean()
    assert_allclose([record["loss"], record["flat"]], expected, rtol=1e-5)


def test_weights_that_join_batch_and_time_are_measured_on_all_the_data():
    result = fit((X, Y), loss=flat_error, weights=lambda y: y[..., 0].ravel() > 0)
    kept = Y[..., 0] > 0
    errors = (X @ WEIGHT - Y)[kept]
    after = WEIGHT - 0.2 * X[kept].T @ errors / errors.size
    assert_allclose(result.params["weight"], after, atol=1e-5)


def test_a_metric_of_each_feature_leaves_out_masked_positions():
    (record,) = fit((X, Y, MASK), metrics={"gap": lambda a, b: abs(a - b)}).history
    assert_allclose(record["gap"], abs(X @ WEIGHT - Y)[MASK].mean(), rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": (X, Y, MASK, ~MASK)}, "nothing to learn"),
        ({"data": (X, Y), "weights": lambda y: y[:, 0, 0]}, "from 0 up, got -"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(InputError, match=message):
        fit(**options)
