"""The `embed` model, and the head that `bert` starts from."""

import json

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression

import jaxnets as jn
from jaxnets._pretrained import hub
from jaxnets.cli import main
from jaxnets.text import Classifier
from jaxnets.text._examples import TrainingSet
from jaxnets.text._recipes import linear_head
from jaxnets.text._recipes.options import PRETRAINED
from jaxnets.text._tokenizers.subwords import Subwords
from tests.support import FIXTURES, SAMPLE, cached
from tests.text.reading.support import as_csv
from tests.text.test_tasks import tickets

NEWS = jn.datasets.ag_news(SAMPLE)
TEXTS, LABELS = NEWS.train.texts[:80], NEWS.train.labels[:80]


@pytest.fixture(autouse=True)
def _one_device():
    cached(PRETRAINED, "model.safetensors")
    with jax.default_device(jax.devices()[0]):
        yield


def accuracy(classifier, texts=NEWS.test.texts, labels=NEWS.test.labels):
    return np.mean(np.equal(classifier.predict(texts), labels))


def test_the_regression_is_scikit_learns(monkeypatch):
    monkeypatch.setattr(linear_head, "TOLERANCE", 1e-9)
    random = np.random.default_rng(0)
    x, weights = random.normal(3, np.arange(1, 9), (200, 8)), random.random(200) + 0.5
    y = (x[:, :3] + random.normal(0, 2, (200, 3))).argmax(-1)
    data = TrainingSet.of(["t"] * 200, y, None, None, weights, None)
    head, _ = linear_head.Regression(x.astype(np.float32), data).fit(np.arange(50))
    peer, penalty = (
        LogisticRegression(tol=1e-9, max_iter=9999),
        linear_head.PENALTY * x.var(0).sum(),
    )
    peer.fit(x[50:], y[50:], weights[50:] / weights.mean() / penalty)
    found = jax.nn.softmax(x @ head["weight"] + head["bias"])
    assert_allclose(found, peer.predict_proba(x), atol=2e-3)


@pytest.mark.once
def test_few_rows_are_enough_and_the_run_needs_no_hub(tmp_path, monkeypatch):
    fitted = Classifier.fit(TEXTS, LABELS, "embed", folder=tmp_path)
    assert accuracy(fitted) > max(0.9, accuracy(Classifier.fit(TEXTS, LABELS)) + 0.05)
    monkeypatch.delattr(hub, "fetch")
    loaded, texts = Classifier.load(tmp_path), ["", "東京", "word " * 999, *TEXTS[:2], ""]
    assert_array_equal(loaded.probabilities(texts), fitted.probabilities(texts))
    assert loaded.probabilities([]).shape == (0, 4)
    assert abs(accuracy(Classifier.load(tmp_path, int8=True)) - accuracy(fitted)) < 0.03
    Classifier.fit(TEXTS, LABELS, "embed", folder=tmp_path, resume=True)


@pytest.mark.once
def test_ngrams_tell_what_the_encoder_cannot_see():
    """Its tokenizer gives one id to every emoji."""
    texts = [f"{text[:30]} {'🦆🦉'[i % 2]}" for i, text in enumerate(NEWS.train.texts[:120])]
    labels = ["duck", "owl"] * 60
    fitted = Classifier.fit(texts[:100], labels[:100], "embed")
    assert accuracy(fitted, texts[100:], labels[100:]) == 1
    texts = ["", "word " * 400 + "🦉", texts[-1]]
    ids, mask = fitted.encode(texts)
    logits = fitted.model.apply(fitted.params, ids, mask=mask, state=fitted.state)
    assert_allclose(fitted.probabilities(texts), jax.nn.softmax(logits), atol=1e-4)


@pytest.mark.once
@pytest.mark.parametrize("model", ["embed", "bert"])
def test_several_labels(model):
    fitted, (texts, labels) = Classifier.fit(*tickets(100), model), tickets(30, seed=1)
    assert list(map(sorted, fitted.predict(texts))) == labels


@pytest.mark.once
def test_one_text_a_class():
    fitted = Classifier.fit(["a late goal", "shares fell"], ["sport", "money"], "embed")
    assert fitted.predict(["the stock market", "football"]) == ["money", "sport"]


@pytest.mark.once
def test_the_command_encodes_each_text_once(tmp_path, monkeypatch, capsys):
    seen, real = [], Subwords.__call__
    monkeypatch.setattr(Subwords, "__call__", lambda s, t, cuts: seen.extend(t) or real(s, t, cuts))
    (path := tmp_path / "a.csv").write_text(
        as_csv(zip(TEXTS * 2, LABELS * 2, strict=True)), "utf-8"
    )
    main(["train", str(path), "--model", "embed", "--out", str(tmp_path / "run")])
    assert sorted(seen) == sorted(TEXTS)
    assert "refitted on all 160 rows" in capsys.readouterr().out
    main(["export", str(tmp_path / "run"), "--onnx", str(tmp_path / "a.onnx")])
    assert "checked with ONNX Runtime" in capsys.readouterr().out


@pytest.mark.once
def test_bert_starts_where_the_frozen_encoder_is():
    assert accuracy(Classifier.fit(TEXTS, LABELS, "bert", max_steps=1)) > 0.8


def test_a_saved_run_still_gives_its_answers():
    expected = json.loads((FIXTURES / "embed_run_v1_expected.json").read_text())
    found = Classifier.load(FIXTURES / "embed_run_v1").probabilities([*expected])
    assert_allclose(found, list(expected.values()), atol=1e-5)
