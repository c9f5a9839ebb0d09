"""When validation happens, scores of the whole set, added losses, and callbacks' values."""

import dataclasses
import itertools
import json

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.metrics import f1_score, roc_auc_score

import jaxnets as jn
from tests.layers.support import KEY, normal

pytestmark = pytest.mark.usefixtures("_one_device")
X = normal(50, 4)
Y = (X[:, 0] + normal(50, seed=1) > 0).astype(np.int32)
MODEL = jn.Dense(4, 2)


def fit(data=(X, Y), model=MODEL, **options):
    usual = {"loss": jn.kernels.cross_entropy, "optimizer": optax.sgd(0.5), "validation": (X, Y)}
    return jn.fit(model, data, key=KEY, batch_size=8, progress=False, **usual | options)


def validated(result):
    return [record["step"] for record in result.history if "validation_loss" in record]


def endless(epoch):
    return itertools.repeat((X[:8], Y[:8]))


@pytest.mark.slow
def test_validate_every_takes_the_place_of_epochs():
    assert validated(fit(epochs=2, validate_every=5)) == [5, 10, 14]
    assert validated(fit(endless, max_steps=250, validate_every=70)) == [70, 140, 210, 250]
    few = fit(lambda epoch: [(X, Y)] * 3 * (epoch < 2), max_steps=99, validate_every=4)
    assert validated(few) == [4, 6]


def test_patience_counts_validations():
    result = fit(endless, optimizer=optax.sgd(0.0), max_steps=1000, validate_every=3, patience=2)
    assert (validated(result), result.step) == ([3, 6, 9], 3)


def test_scikit_learn_scores_the_whole_set_in_its_order_and_can_be_monitored():
    def auc(outputs, y):
        assert type(outputs) is np.ndarray
        assert y.tolist() == Y.tolist()
        return roc_auc_score(y, outputs[:, 1] - outputs[:, 0])

    result = fit(epochs=6, validation_metrics={"auc": auc}, monitor="auc")
    best = max(record.get("validation_auc", 0) for record in result.history)
    assert best == pytest.approx(auc(np.asarray(MODEL.apply(result.params, X)), Y))


@pytest.mark.slow
@pytest.mark.parametrize("loss", [jn.kernels.cross_entropy, jn.kernels.linear_cross_entropy])
def test_masked_and_unweighted_positions_are_left_out_of_batches_of_any_length(loss):
    def batches(epoch):
        for length, labels in (3, Y), (5, np.where(np.arange(50) % 4, Y, -100)):
            x, y = X[: 2 * length].reshape(2, length, 4), labels[: 2 * length].reshape(2, length)
            yield x, y, np.arange(length) < np.array([[length], [2]])

    def f1(outputs, y, weights):
        return f1_score(y, outputs.argmax(-1), sample_weight=weights)

    model, options = jn.Sequential(MODEL), {"weights": lambda y: y >= 0, "loss": loss}
    result = fit(batches, model, validation=batches, validation_metrics={"f1": f1}, **options)
    rows = [0, 1, 2, 3, 4, 1, 2, 3, 5, 6]
    expected = f1_score(Y[rows], model.apply(result.params, X[rows]).argmax(-1))
    assert result.history[-1]["validation_f1"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation_metrics": {"each": lambda outputs, y: y}}, r"each to give one number"),
        ({"validation_metrics": {"accuracy": f1_score}}, "'accuracy' is taken"),
        ({"validation_metrics": {"f1": f1_score}, "validation": None}, "needs validation data"),
        ({"validate_every": 5, "validation": None}, "needs validation data"),
        ({"validate_every": 0}, "validate_every: expected a positive integer"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(jn.InputError, match=message):
        fit(**options)


@dataclasses.dataclass(frozen=True)
class Adding(jn.Composite):
    inner: jn.Layer

    def forward(self, run, x, mask):
        run.add_loss(jnp.mean((y := run("inner", x)) ** 2))
        return y


@dataclasses.dataclass(frozen=True)
class Leaving(jn.Layer):
    def init(self, key):
        return {"unused": jnp.zeros(1)}

    def init_state(self):
        return {"loss": jnp.zeros(())}

    def apply(self, params, x, *, mask=None, state=None):
        return x

    def apply_train(self, params, x, *, key, mask=None, state=None):
        return x, {"loss": jnp.mean(x**2)}


ONES, THREES = ((np.full((8, 1), value, np.float32), np.zeros(8)) for value in (1, 3))


@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_an_added_loss_trains_and_validates(precision):
    model = jn.Sequential(*[Adding(jn.Bias(1))] * 2)  # equal blocks share a trace
    options = {
        "loss": lambda outputs, y: 0 * y,
        "optimizer": optax.sgd(0.25),
        "precision": precision,
    }
    result = fit(ONES, model, validation=THREES, **options)
    assert [own["inner"]["bias"].item() for own in result.params.values()] == [-1, -0.5]
    assert result.history == [{"step": 1, "epoch": 1, "loss": 2, "validation_loss": 4 + 2.25}]


def test_a_loss_left_in_the_state_is_validations_own():
    model = jn.Sequential(jn.Dropout(0.5), Leaving())
    loss = lambda outputs, y, state: state["1"]["loss"]  # noqa: E731
    assert fit(ONES, model, validation=THREES, loss=loss).history[0]["validation_loss"] == 9


def test_an_added_loss_is_one_number():
    class Each(jn.Composite):
        def forward(self, run, x, mask):
            return run.add_loss(x)

    with pytest.raises(ValueError, match=r"one real number, got float32\[8, 1\]"):
        Each().apply({}, ONES[0])


def test_callbacks_add_numbers_to_the_record(tmp_path):
    def norm(record, params):
        return {"norm": np.linalg.norm(params["weight"]), "loss": -1, "note": "text"}

    def twice(record):
        record["twice"] = jnp.float32(2 * record["norm"])

    result = fit(max_steps=1, validation=None, callbacks=[norm, twice], folder=tmp_path)
    [record], size = result.history, np.linalg.norm(result.params["weight"])
    assert (record["norm"], record["twice"]) == pytest.approx((size, 2 * size))
    assert record["loss"] > 0
    assert json.loads((tmp_path / "metrics.jsonl").read_text()).keys() > record.keys()
    assert "note" not in record
