"""Data as a function of the epoch."""

import itertools
import signal

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxnets as jn
from tests.support import Linear, peer
from tests.training.job import assert_same

X = np.random.default_rng(0).standard_normal((40, 3), np.float32)
Y = X @ np.float32([[1], [-2], [3]])


def fit(data, **options):
    usual = {
        "loss": optax.squared_error,
        "optimizer": optax.sgd(0.1, momentum=0.5),
        "key": jax.random.key(0),
        "params": {"weight": np.ones((3, 1), np.float32)},
        "progress": False,
    }
    return jn.fit(Linear(3, 1), data, **usual | options)


def growing(epoch):
    """Epoch 0 has two batches, and each later one has one more."""
    rows = np.random.default_rng(epoch).permutation(40).reshape(-1, 4)[: 2 + epoch]
    return ((X[part], Y[part]) for part in rows)


def by_hand(batches):
    weight, velocity = np.ones((3, 1)), 0
    for x, y in batches:
        velocity = 0.5 * velocity + 2 * x.T @ (x @ weight - y) / len(x)
        weight = weight - 0.1 * velocity
    return weight


@pytest.mark.parametrize("devices", [1, 4])
def test_each_epoch_is_asked_for_once_and_every_batch_is_used(devices):
    asked = []
    data, chosen = lambda epoch: asked.append(epoch) or growing(epoch), jax.devices()[:devices]
    result = fit(data, epochs=3, devices=chosen)
    expected = by_hand(batch for epoch in range(3) for batch in growing(epoch))
    assert_allclose(result.params["weight"], expected, rtol=1e-5)
    assert asked == [0, 1, 2]
    assert [(record["step"], record["epoch"]) for record in result.history] == [
        (2, 1),
        (5, 2),
        (9, 3),
    ]


@pytest.mark.usefixtures("_one_device")
class TestOnOneDevice:
    def test_an_endless_stream_that_reuses_its_buffer(self, capsys):
        def refilled(epoch):
            x, y = np.empty((4, 3), np.float32), np.empty((4, 1), np.float32)
            for start in itertools.cycle(range(0, 40, 4)):
                x[:], y[:] = X[start : start + 4], Y[start : start + 4]
                yield [x, y]

        result = fit(refilled, max_steps=7, progress=True)
        expected = by_hand(itertools.islice(refilled(0), 7))
        assert_allclose(result.params["weight"], expected, rtol=1e-5)
        assert "[##########] 7/7" in capsys.readouterr().err

    def test_validation_may_be_a_stream_of_uneven_batches(self, capsys):
        def held_out(epoch):
            return [(X[:30], Y[:30]), (X[30:], Y[30:])]

        result = fit(growing, epochs=2, validation=held_out, progress=True)
        expected = np.mean((X @ result.params["weight"] - Y) ** 2)
        assert_allclose(result.history[-1]["validation_loss"], expected, rtol=1e-5)
        assert "[##########] 5/5" in capsys.readouterr().err

    def test_a_short_last_batch_is_filled_up_for_batch_norm(self):
        def statistics(*parts):
            options = {"loss": optax.squared_error, "optimizer": optax.sgd(0.0), "progress": False}
            stream, layer = [(X[rows], X[rows]) for rows in parts], jn.BatchNorm(3, momentum=0.5)
            return jn.fit(layer, lambda _: stream, key=jax.random.key(0), **options).state

        parts, expected = ([0, 1, 2, 3], [4, 5], [6, 7, 8, 9]), np.ones(3)
        for rows in *parts, [10, 0, 1, 2]:
            expected = (expected + X[rows].var(0)) / 2
        assert_allclose(statistics(*parts, [10])["variance"], expected, rtol=1e-5)

    @pytest.mark.parametrize("stop", [(0, 1), (1, 1), (2, 0)])
    def test_resuming_skips_the_batches_that_were_used(self, tmp_path, stop):
        def interrupted(epoch):
            for number, batch in enumerate(growing(epoch)):
                if (epoch, number) == stop:
                    signal.raise_signal(signal.SIGINT)
                yield batch

        options = {"epochs": 3, "validation": (X, Y)}
        with pytest.raises(KeyboardInterrupt):
            fit(interrupted, folder=tmp_path, **options)
        assert_same(fit(growing, folder=tmp_path, resume=True, **options), fit(growing, **options))

    def test_one_iterator_that_runs_out_before_max_steps_keeps_its_training(self, capsys):
        once = growing(0)
        result = fit(lambda _: once, max_steps=10)
        assert_array_equal(result.params["weight"], fit(growing).params["weight"])
        assert "ran out at step 2" in capsys.readouterr().err

    def test_going_on_from_a_result_asks_for_the_next_epoch(self):
        later = fit(growing, epochs=2, start=fit(growing), params=None)
        assert_array_equal(later.params["weight"], fit(growing, epochs=3).params["weight"])

    @pytest.mark.parametrize(
        ("data", "message"),
        [
            (growing(0), "pass lambda epoch: loader"),
            (lambda _, spent=growing(0): spent, r"data\(1\) gave no batches"),  # noqa: B008
            (lambda _: None, "expected it to give batches, got NoneType"),
            (lambda _: [{"x": X}], r"batch 1 of data\(0\): expected \(x, y\)"),
            (lambda _: (X, Y), r"batch 1 of data\(0\): expected \(x, y\)"),
            (lambda _: [(X, Y), (X, Y[:3])], r"batch 2 of data\(0\): .* one number of rows"),
        ],
    )
    def test_mistakes(self, data, message):
        with pytest.raises((TypeError, ValueError), match=message):
            fit(data, epochs=2)

    @pytest.mark.once
    def test_a_pytorch_data_loader(self):
        torch = peer("torch")
        rows = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
        loader = torch.utils.data.DataLoader(rows, batch_size=16)
        expected = by_hand([(x.numpy(), y.numpy()) for x, y in loader] * 2)
        assert_allclose(fit(lambda _: loader, epochs=2).params["weight"], expected, rtol=1e-5)
