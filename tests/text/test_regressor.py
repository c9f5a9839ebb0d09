"""Scores as the task."""

import json
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn import metrics
from sklearn.linear_model import Ridge

import jaxnets as jn
from jaxnets.text import Classifier, Regressor
from jaxnets.text._examples import TrainingSet
from jaxnets.text._recipes import linear_head
from jaxnets.text._tasks.score import score_regression
from tests.interop.bert import write, write_tokenizer
from tests.support import FIXTURES
from tests.text.samples import letters, reviews

TEXTS, SCORES = reviews(400)
NEW, TRUE = reviews(100, seed=1)
pytestmark = pytest.mark.usefixtures("_one_device")


@pytest.fixture(scope="module")
def fitted():
    with jax.default_device(jax.devices()[0]):
        return Regressor.fit(pd.Series(TEXTS), pd.Series(SCORES))


@pytest.mark.slow
def test_it_learns_and_is_saved_and_its_model_gives_the_score_itself(fitted, tmp_path):
    found = fitted.predict(NEW)
    assert (found.shape, found.dtype, fitted.predict([]).shape) == ((100,), np.float32, (0,))
    assert np.abs(found - TRUE).mean() < 0.15
    fitted.save(tmp_path)
    assert json.loads((tmp_path / "classifier.json").read_text())["format"] == 3
    for copy in Regressor.load(tmp_path), pickle.loads(pickle.dumps(fitted)):
        assert_array_equal(copy.predict(NEW), found)
    ids, mask = fitted.encode(NEW)
    y = fitted.model.apply(fitted.params, ids, mask=mask, state=fitted.state)
    assert_allclose(y, found[:, None], atol=1e-5)
    with pytest.raises(jn.InputError, match=r"gives scores; load it with jn\.text\.Regressor"):
        Classifier.load(tmp_path)
    with pytest.raises(jn.InputError, match=r"gives classes; load it with jn\.text\.Classifier"):
        Regressor.load(FIXTURES / "run_v2")


@pytest.mark.parametrize(("scale", "shift"), [(1e6, 5e6), (1e-6, 0), (-1, 2000)])
def test_the_units_do_not_matter(fitted, scale, shift):
    found = Regressor.fit(TEXTS, np.array(SCORES) * scale + shift).predict(NEW)
    assert_allclose((found - shift) / scale, fitted.predict(NEW), atol=0.03)


@pytest.mark.slow
def test_the_plain_step_agrees_with_the_kernel(fitted, monkeypatch):
    monkeypatch.setenv("JAXNETS_BACKEND", "xla")
    assert_allclose(Regressor.fit(TEXTS, SCORES).predict(NEW), fitted.predict(NEW), atol=1e-3)


def test_a_small_model_and_weights():
    wrong = [6 - score for score in SCORES]
    weights = [1] * len(TEXTS) + [0] * len(TEXTS)
    small = Regressor.fit(TEXTS * 2, SCORES + wrong, weights=weights, max_size=20_000)
    assert np.abs(small.predict(NEW) - TRUE).mean() < 0.2


def test_a_few_texts_repeated_are_learnt_and_noise_is_not():
    found = Regressor.fit(["good", "bad"] * 20, [5, 1] * 20).predict(["good", "bad"])
    assert_allclose(found, [5, 1], atol=0.6)
    noise = np.random.default_rng(0).normal(10, 1, len(TEXTS))
    assert Regressor.fit(TEXTS, noise).predict(NEW).std() < 0.2


def test_a_run_is_not_resumed_on_scores_in_other_units(tmp_path):
    Regressor.fit(TEXTS, SCORES, folder=tmp_path)
    Regressor.fit(TEXTS, SCORES, folder=tmp_path, resume=True)
    with pytest.raises(jn.InputError, match="fingerprint"):
        Regressor.fit(TEXTS, [2 * score for score in SCORES], folder=tmp_path, resume=True)


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ([1, float("nan")], "got nan at position 1"),
        ([None, 1], "got None at position 0"),
        ([1, "2"], "got '2' at position 1"),
        ([1, [2]], "at position 1"),
        ([1, 1e39], "within ±1e\\+30"),
        ([2, 2], "at least two different"),
        ([1], "a score for each text"),
    ],
)
def test_bad_scores(scores, message):
    with pytest.raises(jn.InputError, match=message):
        Regressor.fit(["a", "b"], scores)


def test_the_head_is_scikit_learns_ridge(monkeypatch):
    monkeypatch.setattr(linear_head, "TOLERANCE", 1e-9)
    random = np.random.default_rng(0)
    x = random.normal(3, np.arange(1, 9), (200, 8))
    data = TrainingSet.of_scores(["t"] * 200, x[:, 0] + random.normal(size=200), None, None)
    (ours := linear_head.Regression(x.astype(np.float32), data)).penalize(3)
    head, _ = ours.fit(np.arange(50))
    peer = Ridge(3 * x.var(0).sum()).fit(x[50:], data.y[50:, 0])
    assert_allclose((x @ head["weight"] + head["bias"])[:, 0], peer.predict(x), atol=2e-3)


def test_the_scores_of_a_test():
    true, guessed = np.array(TRUE), np.random.default_rng(0).normal(TRUE).round(1)
    found = score_regression(true, guessed, 100)
    expected = {
        "test_mean_absolute_error": metrics.mean_absolute_error(true, guessed),
        "test_root_mean_squared_error": metrics.root_mean_squared_error(true, guessed),
        "test_pearson": stats.pearsonr(true, guessed).statistic,
        "test_spearman": stats.spearmanr(true, guessed).statistic,
        "test_baseline": metrics.mean_absolute_error(true, np.full(100, true.mean())),
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected)
    assert score_regression(true, np.ones(100), 100)["test_pearson"] is None
    interval = stats.ttest_1samp(abs(true - guessed)[:8], 0).confidence_interval()
    assert_allclose(score_regression(true[:8], guessed[:8], 8)["test_interval"], interval)
    assert score_regression(true[:1], guessed[:1], 1)["test_interval"] is None


@pytest.mark.parametrize(
    ("heading", "form", "error"),
    [
        ("score", "{:.2E}", None),
        ("worth", "{:.2E}", "score"),
        ("score", "{}%", "expected a score, got '0.5%'"),
        ("worth", "{}%", "score"),
    ],
)
def test_a_column_of_ids_is_never_taken_for_the_scores(tmp_path, heading, form, error):
    rows = [f"{i},this is the text {i},{form.format(i + 0.5)}" for i in range(9)]
    (path := tmp_path / "rows.csv").write_text("\n".join([f"id,text,{heading}", *rows]))
    if error:
        with pytest.raises(jn.InputError, match=error):
            jn.text.read(path, regression=True)
    else:
        assert jn.text.read(path, regression=True)[1] == [i + 0.5 for i in range(9)]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["transformer", "lstm"])
def test_a_network_learns_scores_in_their_own_units(model):
    fitted = Regressor.fit(TEXTS, np.array(SCORES) * 100, model, epochs=12, learning_rate=3e-3)
    assert np.abs(fitted.predict(NEW) / 100 - TRUE).mean() < 0.35


@pytest.mark.slow
@pytest.mark.parametrize("model", ["embed", "bert"])
def test_a_pretrained_model_learns_the_scores_of_pairs(model, tmp_path):
    folder, (pairs, labels) = write_tokenizer(write(tmp_path / "tiny")), letters(300)
    more = {"epochs": 20, "learning_rate": 0.01} if model == "bert" else {}
    fitted = Regressor.fit(pairs, 50 + 10 * np.array(labels), model, pretrained=folder, **more)
    pairs, labels = letters(60, seed=1)
    assert np.abs(fitted.predict(pairs) - 50 - 10 * np.array(labels)).mean() < 2
