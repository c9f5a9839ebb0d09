import itertools

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxnets as jn
from jaxnets.training._data import Arrays, shuffled
from tests.support import Linear, Noisy

pytestmark = pytest.mark.usefixtures("_one_device")
X = np.random.default_rng(0).standard_normal((10, 3), np.float32)
Y = X @ np.float32([[1], [-2], [3]])


def fit(data=(X, Y), model=None, **options):
    usual = {"optimizer": optax.sgd(0.1), "key": jax.random.key(0), "progress": False}
    return jn.fit(model or Linear(3, 1), data, loss=lambda a, b: (a - b) ** 2, **usual | options)


def test_matches_gradient_descent_in_numpy_and_leaves_the_given_params():
    params = {"weight": jax.numpy.ones((3, 1))}
    result = fit(params=params, epochs=4)
    weight, losses = np.ones((3, 1)), []
    for _ in range(4):
        losses.append(np.mean((X @ weight - Y) ** 2))
        weight -= 0.1 * 2 * X.T @ (X @ weight - Y) / len(X)
    assert_allclose(result.params["weight"], weight, rtol=1e-5)
    assert_allclose([record["loss"] for record in result.history], losses, rtol=1e-5)
    assert_array_equal(params["weight"], 1)


def test_state_is_carried_and_each_step_has_its_own_key():
    model = jn.Sequential(Linear(3, 1), Noisy())
    state = model.init_state()
    four, five = (
        fit(model=model, state=state, batch_size=5, epochs=9, max_steps=n) for n in (4, 5)
    )
    assert (five.state["1"]["calls"], state["1"]["calls"]) == (5, 0)
    assert four.state["1"]["noise"] != five.state["1"]["noise"]
    assert [(r["step"], r["epoch"]) for r in five.history] == [
        (1, 1),
        (2, 1),
        (3, 2),
        (4, 2),
        (5, 3),
    ]


def test_each_epoch_visits_every_example_once_in_a_new_order():
    def batches(seed):
        data = Arrays.of((np.arange(50), -np.arange(50)))
        return list(itertools.islice(shuffled(data, 16, jax.random.key(seed)), 8))

    assert [len(batch.x) for batch in batches(0)] == [16, 16, 16, 2] * 2
    assert all((batch.x == -batch.y).all() for batch in batches(0))
    first, again, other = (np.concatenate([b.x for b in batches(s)]).tolist() for s in (0, 0, 1))
    assert sorted(first[:50]) == sorted(first[50:]) == list(range(50))
    assert first[:50] != first[50:]
    assert first == again != other


def test_a_loss_that_is_not_finite_stops_training():
    with pytest.raises(FloatingPointError, match="nan by step 1"):
        fit((X, Y * np.nan), epochs=5)


def test_a_label_out_of_range_stops_training():
    with pytest.raises(FloatingPointError, match="labels or ids out of range"):
        jn.fit(
            Linear(3, 4),
            (X, np.full(10, 4)),
            loss=jn.kernels.cross_entropy,
            optimizer=optax.sgd(0.1),
            key=jax.random.key(0),
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": X}, r"expected \(x, y\)"),
        ({"data": (X, Y[:9])}, "one number of rows"),
        ({"data": (X[:0], Y[:0])}, "at least one example"),
        ({"epochs": 0}, "epochs: expected a positive integer"),
        ({"batch_size": 2.5}, "batch_size: expected a positive integer"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(**options)


def test_piped_progress_is_ten_plain_lines_on_standard_error(capsys):
    fit(epochs=250, progress=True)
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", 10)
    assert "[##########] 250/250" in err
    assert "\x1b" not in err
