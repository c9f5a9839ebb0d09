import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics

import jaxnets as jn
from jaxnets._errors import InputError
from jaxnets.training._data import Batch
from tests.support import Linear
from tests.training import job

pytestmark = pytest.mark.usefixtures("_one_device")
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.standard_normal((11, 3), np.float32), RANDOM.integers(0, 4, 11)
WEIGHT = RANDOM.standard_normal((3, 4), np.float32)
# Each epoch adds 1 to a weight that starts at 0, so an output is the number of the epoch.
COUNTING = {
    "model": Linear(1, 1),
    "data": (np.ones((1, 1), np.float32), np.zeros((1, 1), np.float32)),
    "validation": (np.ones((1, 1), np.float32), np.full((1, 1), 3, np.float32)),
    "params": {"weight": np.zeros((1, 1), np.float32)},
    "optimizer": optax.stateless(lambda updates, _: jax.tree.map(jnp.ones_like, updates)),
    "loss": lambda a, b: (a - b) ** 2,
    "epochs": 9,
}


def fit(data=(X, Y), model=None, **options):
    usual = {
        "loss": jn.kernels.cross_entropy,
        "optimizer": optax.sgd(0.0),
        "key": jax.random.key(0),
        "params": {"weight": WEIGHT},
        "progress": False,
    }
    return jn.fit(model or Linear(3, 4), data, **usual | options)


class Filled(job.Watched):
    def batch(self, rows, size):
        x, y = (np.resize(a[rows], (size, *a.shape[1:])) for a in self.arrays)
        return Batch(x, y, weights=np.arange(size) < len(rows))


@pytest.mark.parametrize("validation", [(X, Y), Filled((X, Y))], ids=["short", "filled"])
def test_scores_count_each_example_once(validation):
    logits = X.astype(float) @ WEIGHT
    loss = np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(11), Y])
    history = fit(validation=validation, batch_size=4, epochs=2, max_steps=4).history
    assert [r["step"] for r in history if "validation_loss" in r] == [3, 4]
    right = np.sum(logits.argmax(1) == Y)
    assert 0 < right < 11
    assert_allclose(history[3]["validation_loss"], loss, rtol=1e-6)
    assert_allclose(history[3]["validation_accuracy"], right / 11, rtol=1e-6)
    assert_allclose(np.dot([r["accuracy"] for r in history[:3]], [4, 4, 3]), right, rtol=1e-6)


def test_accuracy_over_positions_leaves_out_masked_ones():
    x, mask = RANDOM.standard_normal((5, 6, 3), np.float32), np.tri(5, 6, dtype=bool)
    y = np.where(mask & (np.arange(6) > 0), 0, (x @ WEIGHT).argmax(-1))
    [*_, last] = fit((x, y, mask), validation=(x, y, mask), batch_size=2).history
    expected = ((x @ WEIGHT).argmax(-1) == y)[mask].mean()
    assert_allclose(last["validation_accuracy"], expected, rtol=1e-6)


def test_one_logit_has_no_accuracy_and_the_rate_is_that_of_the_step():
    def loss(logits, y):
        return optax.sigmoid_binary_cross_entropy(logits[:, 0], y.astype(jnp.float32))

    options = {"loss": loss, "params": None, "learning_rate": optax.linear_schedule(1.0, 0.0, 2)}
    history = fit((X, Y % 2), Linear(3, 1), epochs=2, **options).history
    assert list(history[0]) == ["step", "epoch", "loss", "learning_rate"]
    assert [record["learning_rate"] for record in history] == [1, 0.5]


@pytest.mark.parametrize(
    ("options", "best", "last"),
    [
        ({}, 3, 9),
        ({"patience": 2}, 3, 5),
        ({"patience": 1, "metrics": {"accuracy": lambda a, b: a >= 2}}, 2, 3),
        ({"metrics": {"accuracy": lambda a, b: a}, "monitor": "loss"}, 3, 9),
        ({"metrics": {"gap": lambda a, b: abs(a - 6)}, "monitor": "-gap"}, 6, 9),
    ],
)
def test_the_best_epoch_is_kept(options, best, last):
    result = fit(**COUNTING | options)
    assert (result.params["weight"].item(), result.step) == (best, best)
    assert [r["validation_loss"] for r in result.history] == [(n - 2) ** 2 for n in range(last)]


@pytest.mark.slow
def test_the_best_state_is_kept_with_its_params(unbroken):
    result, _ = unbroken
    ids, labels, mask = job.HELD_OUT
    logits = jax.jit(job.MODEL.apply)(result.params, ids, mask=mask, state=result.state)
    losses = [record.get("validation_loss", np.inf) for record in result.history]
    assert_allclose(np.mean(jn.kernels.cross_entropy(logits, labels)), min(losses), rtol=1e-5)
    assert losses[-1] > min(losses)


def test_a_validation_loss_that_is_not_finite_stops_training():
    with pytest.raises(FloatingPointError, match="check the validation data"):
        fit(validation=(X, Y + 4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patience": 2}, "patience needs validation"),
        ({"validation": (X, Y), "monitor": "f1"}, "expected one of loss, accuracy, got 'f1'"),
        ({"validation": (X[:0], Y[:0])}, "validation: expected at least one"),
        ({"metrics": {"loss": np.subtract}}, "cannot name a metric"),
        ({"metrics": [np.subtract]}, "metrics: expected"),
        ({"data": Filled((X, Y)), "loss": lambda a, b: a.sum()}, "a value for each of 32"),
        ({"resume": True}, "resume needs the folder"),
        ({"settings": {"path": object()}}, "what JSON can hold"),
        ({"checkpoint_seconds": -1}, "checkpoint_seconds: expected"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(**options)


def f1(logits, y):
    guess, true = logits.argmax(-1) == 1, y == 1
    return 2 * (guess & true).sum(dtype=float) / (guess.sum(dtype=float) + true.sum(dtype=float))


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (f1, "got one number"),
        (lambda logits, y: f1(logits, y)[None], r"got shape \(1,\)"),
        (lambda logits, y: logits.mean(0), r"got shape \(4,\)"),
        (metrics.f1_score, "is from sklearn"),
        (lambda logits, y: metrics.f1_score(y, logits.argmax(-1)), "needs NumPy arrays"),
        (lambda logits, y: metrics.roc_auc_score(y, logits[:, 1]), "needs NumPy arrays"),
        (lambda logits, y: float(logits.sum()), "needs NumPy arrays"),
    ],
)
def test_a_score_of_a_whole_set_is_refused_in_one_line(metric, message):
    with pytest.raises(InputError, match=f"^.*{message}.* validation_metrics"):
        fit(metrics={"f1": metric})


def test_a_metric_of_the_parameters_alone_may_be_one_number():
    (record,) = fit(metrics={"size": lambda _, y, params: abs(params["weight"]).sum()}).history
    assert_allclose(record["size"], abs(WEIGHT).sum(), rtol=1e-6)
