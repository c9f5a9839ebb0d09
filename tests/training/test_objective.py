"""What is minimised: weights, losses that see more than the outputs, and mistaken shapes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxnets as jn
from tests.support import Linear

pytestmark = pytest.mark.usefixtures("_one_device")
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.standard_normal((6, 3), np.float32), RANDOM.standard_normal((6, 1), np.float32)
WEIGHTS, WEIGHT = np.float32([0, 1, 2, 3, 0.5, 1]), np.ones((3, 1), np.float32)


def fit(data=(X, Y), model=None, **options):
    usual = {"loss": lambda a, b: (a - b) ** 2, "optimizer": optax.sgd(0.1), "progress": False}
    usual |= {"key": jax.random.key(0), "params": {"weight": WEIGHT}}
    return jn.fit(model or Linear(3, 1), data, **usual | options)


@pytest.mark.parametrize(
    "options",
    [
        {"weights": WEIGHTS},
        {"data": jn.Batch(X, Y, weights=WEIGHTS)},
        {"data": lambda _: [(X, Y, None, WEIGHTS)]},
        {"data": jn.Batch(X, Y, weights=2 * WEIGHTS), "weights": lambda y: jnp.ones(y.shape)},
        {"data": (X, np.where(WEIGHTS[:, None], Y, np.nan)), "weights": WEIGHTS},
    ],
    ids=["array", "batch", "stream", "both", "missing-target"],
)
def test_weighted_least_squares(options):
    result, shares, errors = fit(**options), WEIGHTS[:, None] / WEIGHTS.sum(), X @ WEIGHT - Y
    assert_allclose(result.history[0]["loss"], (shares * errors**2).sum(), rtol=1e-5)
    assert_allclose(result.params["weight"], WEIGHT - 0.2 * X.T @ (shares * errors), rtol=1e-5)


@pytest.mark.parametrize("pad", [0, -100, 255])
def test_padding_changes_no_score_or_update(pad):
    x, y = RANDOM.standard_normal((3, 16, 3), np.float32), RANDOM.integers(1, 5, (3, 16))
    y[:, 4:] = pad
    options = {"model": Linear(3, 5), "params": None, "loss": jn.kernels.cross_entropy, "epochs": 2}
    padded, short = (x, y), (x[:, :4], y[:, :4])
    results = (
        fit(padded, validation=padded, weights=lambda y: y != pad, **options),
        fit(short, validation=short, **options),
    )
    jax.tree.map(
        lambda a, b: assert_allclose(a, b, 1e-5), *((r.params, r.history) for r in results)
    )


def test_validation_weighs_across_batches_and_an_empty_batch_is_harmless():
    held_out = jn.Batch(X, Y, weights=WEIGHTS)
    options = {"optimizer": optax.sgd(0.0), "metrics": {"gap": lambda a, b: abs(a - b)}}
    record = fit(held_out, validation=held_out, batch_size=1, **options).history[-1]
    errors = (X @ WEIGHT - Y)[:, 0]
    assert_allclose(record["validation_loss"], np.average(errors**2, weights=WEIGHTS), rtol=1e-5)
    assert_allclose(record["validation_gap"], np.average(abs(errors), weights=WEIGHTS), rtol=1e-5)


def test_a_loss_gets_what_it_names():
    def loss(outputs, y, x, *, params, step, mask, state):
        assert (mask, state) == (None, {})
        penalty = (1.0 + step.astype(float)) * (params["weight"] ** 2).sum()
        return (outputs - x[:, :1]) ** 2 + penalty

    result, weight = fit(loss=loss, epochs=2, validation=(X, Y)), np.float64(WEIGHT)
    for factor in 1, 2:
        weight -= 0.1 * (2 * X.T @ (X @ weight - X[:, :1]) / 6 + 2 * factor * weight)
    assert_allclose(result.last.params["weight"], weight, rtol=1e-5)


def test_its_key_is_new_at_each_step_and_a_default_is_left_alone(tmp_path):
    def loss(outputs, y, key, mask="own", params="own"):
        assert mask == params == "own"
        return jax.random.uniform(key) + 0 * outputs

    first, second = (
        fit(loss=loss, epochs=3, folder=f, checkpoint_seconds=0).history for f in (None, tmp_path)
    )
    assert first == second
    assert len({record["loss"] for record in first}) == 3


@pytest.mark.parametrize(
    ("y", "loss", "wanted"),
    [
        (Y[:, 0], lambda a, b: (a - b) ** 2, r"\(6, 1\)"),
        (Y[:, 0], lambda a, b: ((a - b) ** 2).mean(), r"\(6, 1\)"),
        (Y[:, 0], optax.huber_loss, r"\(6, 1\)"),
        (Y[:, 0], optax.sigmoid_binary_cross_entropy, r"\(6, 1\)"),
        (Y, lambda a, b: abs(a[:, 0] - b), r"\(6,\)"),
    ],
)
def test_a_loss_that_broadcasts_to_a_square_is_refused(y, loss, wanted):
    message = rf"outputs of shape \(6, 1\) and y of shape \(6,.*Reshape y to {wanted}"
    with jax.numpy_rank_promotion("allow"), pytest.raises(ValueError, match=message):
        fit((X, y), loss=loss)


def test_a_loss_over_pairs_is_not():
    def ranking(outputs, y):
        return jax.nn.softplus(outputs - outputs[:, 0]) * (y[:, None] < y).astype(float)

    with jax.numpy_rank_promotion("allow"):
        history = fit((X, Y[:, 0]), loss=ranking, epochs=5).history
        assert history[-1]["loss"] < history[0]["loss"]
        single = fit((X, Y[:, 0]), batch_size=1).params["weight"]
    assert_allclose(single, fit(batch_size=1).params["weight"], rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": -WEIGHTS}, "finite weights from 0 up, got -1"),
        ({"weights": WEIGHTS[:5]}, "one number of rows"),
        ({"weights": WEIGHTS, "data": jn.Batch(X, Y, weights=WEIGHTS)}, "in one place"),
        ({"weights": WEIGHTS, "data": lambda _: [(X, Y)]}, r"jn.Batch\(x, y, weights="),
        ({"weights": WEIGHTS, "loss": lambda a, b: a.mean()}, "a value for each of 6 weights"),
        ({"loss": lambda a, b, inputs: a}, "among x, mask, params, state, step, key, got inputs"),
        ({"loss": lambda a, b, params: a, "sparse": True}, "pass sparse=False"),
        ({"data": jn.Batch(X, Y, keywords={"gain": X})}, "expected keywords among .* got gain"),
        ({"optimizer": optax.adam}, "optimizer: expected one such as"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(**options)
