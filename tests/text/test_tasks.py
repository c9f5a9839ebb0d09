"""One label or several: splits, calibration, decisions, weights and scores."""

import json
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from sklearn import metrics

from jaxnets.text import Classifier, _splits
from jaxnets.text._examples import TrainingSet
from jaxnets.text._tasks import Guesses, OneLabel, SeveralLabels
from jaxnets.text._tasks.labels import interval
from tests.support import FIXTURES

TOPICS = {"bill": "invoice charge", "ship": "parcel courier", "login": "password locked"}


def tickets(count=300, seed=0):
    """Each has the words of one or two topics."""
    random = np.random.default_rng(seed)
    labels = [sorted(random.choice(list(TOPICS), 1 + i % 2, False).tolist()) for i in range(count)]
    words = [[random.choice(TOPICS[name].split()) for name in own] for own in labels]
    return [f"note {i} {' and '.join(own)}" for i, own in enumerate(words)], labels


def noisy(count, classes, sureness, seed=0):
    """Each has one word, which names its class that often, among some that mean nothing."""
    random = np.random.default_rng(seed)
    words = random.integers(0, classes, count)
    labels = np.where(random.random(count) < sureness, words, random.integers(0, classes, count))
    others = random.integers(0, 3000, (count, 6))
    return [
        f"k{w} " + " ".join(f"x{n}" for n in own) for w, own in zip(words, others, strict=True)
    ], labels


@pytest.fixture(scope="module")
def several():
    return Classifier.fit(*tickets())


@pytest.mark.slow
def test_several_labels_are_learnt_and_saved(several, tmp_path):
    texts, labels = tickets(60, seed=1)
    several.save(tmp_path)
    for classifier in several, Classifier.load(tmp_path), pickle.loads(pickle.dumps(several)):
        assert classifier.multi_label
        assert list(map(sorted, classifier.predict(texts))) == labels
    ids, mask = several.encode(texts)
    logits = several.model.apply(several.params, ids, mask=mask, state=several.state)
    assert_allclose(several.probabilities(texts), special.expit(logits), atol=1e-5)
    assert several.predict([]) == []
    # An earlier release would take the softmax, so it has to refuse the folder.
    assert json.loads((tmp_path / "classifier.json").read_text())["format"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("model", ["transformer", "lstm"])
def test_a_network_learns_several_labels(model):
    with jax.default_device(jax.devices()[0]):
        fitted = Classifier.fit(*tickets(1000), model, epochs=6, learning_rate=5e-3, progress=False)
    texts, labels = tickets(60, seed=1)
    assert list(map(sorted, fitted.predict(texts))) == labels


def test_every_form_of_several_labels_gives_one_training_set():
    texts, labels = tickets(20)
    frame = pd.DataFrame([{name: int(name in own) for name in sorted(TOPICS)} for own in labels])
    forms = [
        (list(map(set, labels)), None, None),
        (pd.Series([np.array(own[::-1] + own) for own in labels]), None, None),
        (list(map(tuple, labels)), None, True),
        ([own if own[1:] else own[0] for own in labels], None, None),
        (frame, None, None),
        (frame.to_numpy(bool), sorted(TOPICS), None),
        (frame.to_numpy().tolist(), sorted(TOPICS), None),
    ]
    for given, classes, multi_label in forms:
        data = TrainingSet.of(texts, given, classes, multi_label, None, None)
        assert [sorted(data.classes[i] for i in row if i >= 0) for row in data.y] == labels


def test_a_text_may_have_no_label():
    texts, labels = tickets()
    fitted = Classifier.fit([*texts, *(f"note {i} hello" for i in range(90))], labels + [[]] * 90)
    assert fitted.predict(["note 7 hello", "note 7 parcel"]) == [[], ["ship"]]


@pytest.mark.parametrize("spelt", [",".join, str, tuple, lambda own: "|".join(own)])
def test_labels_that_only_look_like_lists_stay_one_class(spelt, capsys):
    texts, labels = tickets(40)
    fitted = Classifier.fit(texts, list(map(spelt, labels)), max_steps=1)
    assert (len(fitted.classes), type(fitted.predict(["parcel"])[0])) == (6, type(spelt(labels[0])))
    assert "looks like a list, but counts as one class" in capsys.readouterr().err


def test_labels_that_look_like_scores(capsys):
    texts = [f"text {i}" for i in range(70)]
    for labels, warned in (np.arange(70) % 7 / 6, True), (np.arange(70) % 7, False):
        Classifier.fit(texts, labels.round(3), max_steps=1)
        assert ("look like scores" in capsys.readouterr().err) == warned


def test_top_and_threshold(several):
    texts = ["oil prices", "a late goal", ""]
    for classifier in Classifier.load(FIXTURES / "run_v2"), several:
        rows = [
            dict(zip(classifier.classes, row, strict=True))
            for row in classifier.probabilities(texts)
        ]
        for top, threshold in (1, None), (2, None), (99, None), (None, 0.2), (1, 0.26), (None, 1):
            ranked = (sorted(row, key=row.get, reverse=True)[:top] for row in rows)
            expected = [
                [name for name in names if row[name] >= (threshold or 0)]
                for names, row in zip(ranked, rows, strict=True)
            ]
            assert classifier.predict(texts, top=top, threshold=threshold) == expected
    for wrong in {"top": 0}, {"threshold": 1.5}, {"threshold": float("nan")}:
        with pytest.raises(ValueError, match=f"{next(iter(wrong))}: expected"):
            several.predict(texts, **wrong)


@pytest.mark.parametrize("task", [OneLabel(), SeveralLabels()])
def test_repeats_stay_on_one_side_and_a_lone_class_trains(task):
    texts = [f"{' Text' if i % 3 else 'text'} {i % 200}" for i in range(600)] + ["lone"] * 2
    labels = [i % 200 % 4 for i in range(600)] + [9, 9]
    y, _ = task.encode(labels if task == OneLabel() else [[label] for label in labels], None)
    groups = TrainingSet.of(texts, labels, None, None, None, None).groups()
    strata = task.strata(y)
    held, folds = _splits.hold_out(strata, groups, 121, 3), _splits.folds(strata, groups, 5)
    for split in held, folds:
        assert (split[:600].reshape(3, 200) == split[:200]).all()
    assert np.bincount(np.array(labels)[held]).tolist() == [30] * 4
    assert np.bincount(folds + 1).tolist() == [2, *[120] * 5]


@pytest.mark.slow
@pytest.mark.parametrize(("classes", "sureness"), [(2, 0.0), (2, 0.6), (30, 0.7)])
def test_confidence_matches_accuracy_on_new_texts(classes, sureness):
    texts, labels = noisy(3000, classes, sureness)
    fitted = Classifier.fit(texts * 2, [*labels] * 2, progress=False)  # repeats must not flatter it
    texts, labels = noisy(4000, classes, sureness, seed=1)
    found = fitted.probabilities(texts)
    assert abs(found.max(-1).mean() - np.mean(found.argmax(-1) == labels)) < 0.05


def test_calibration_recovers_a_known_scale_and_the_best_threshold():
    random = np.random.default_rng(0)
    logits, ones = random.normal(-1, 2, (8000, 6)).astype(np.float32), np.ones(8000, np.float32)
    y = (logits + random.gumbel(size=logits.shape)).argmax(-1)
    assert OneLabel().calibrate(4 * logits, y, ones).scale == pytest.approx(0.25, rel=0.06)

    has = random.random(logits.shape) < special.expit(logits)
    y = np.where(has, np.arange(6, dtype=np.int32), -1)
    task, scale, shift = SeveralLabels().calibrate(2 * logits + 3, y, ones)
    assert (scale, shift) == pytest.approx((0.5, -1.5), rel=0.04)
    found = special.expit(scale * (2 * logits + 3) + shift)
    best = max(metrics.f1_score(has, found >= t / 20, average="micro") for t in range(1, 20))
    assert metrics.f1_score(has, task.decide(found), average="micro") >= best


def test_scores_agree_with_scikit_learn_and_scipy():
    true, guessed = np.random.default_rng(0).random((2, 90, 4)) < 0.4
    labels, guesses = ([["abcd"[i] for i in np.flatnonzero(r)] for r in a] for a in (true, guessed))
    found = SeveralLabels().scores("abcd", labels, Guesses(guesses, ["b"] * 90, [0.5] * 90), 90)
    for kind in "micro", "macro":
        assert found[f"test_{kind}_f1"] == pytest.approx(
            metrics.f1_score(true, guessed, average=kind)
        )
    assert found["test_accuracy"] == metrics.accuracy_score(true, guessed)
    assert found["test_precision_at_1"] == true[:, 1].mean()
    assert found["test_baseline"] == true.mean(0).max()
    for right in 0, 7, 40:
        wanted = stats.binomtest(right, 40).proportion_ci(method="wilson")
        assert_allclose(interval(right / 40, 40), wanted, atol=1e-4)


def test_the_loss_of_several_labels_weighs_those_that_are_present():
    logits, y = np.float32([[2, -1, 0.5], [-3, 0, 80]]), np.int32([[2, 0], [-1, -1]])
    has = np.array([[1, 0, 1], [0, 0, 0]])
    expected = np.logaddexp(0, logits * (1 - 2 * has)) * np.where(has, [3, 5, 0.5], 1)
    assert_allclose(SeveralLabels(class_weights=(3, 5, 0.5)).loss(logits, y), expected.sum(1), 1e-6)


@pytest.mark.parametrize("model", ["bag", pytest.param("transformer", marks=pytest.mark.slow)])
def test_weights_decide_between_rows_that_disagree(model):
    texts = [f"{word} {i}" for word in ("maybe", "maybe", "maybe", "plain") for i in range(60)]
    labels = ["common"] * 120 + ["rare"] * 60 + ["common"] * 60

    def answer(**weights):
        with jax.default_device(jax.devices()[0]):
            fitted = Classifier.fit(texts, labels, model, epochs=15, progress=False, **weights)
        return fitted.predict(["maybe 3", "plain 3"])

    assert answer() == ["common", "common"]
    assert answer(class_weights="balanced") == ["rare", "common"]
    assert answer(weights=[0] * 120 + [1] * 120) == ["rare", "common"]


def test_balanced_weights_give_each_class_the_same_total():
    texts, labels, rows = list("abcdef"), [1.0, 1, 1, 1, 2, 2], [1, 2, 3, 4, 5, 0]
    data = TrainingSet.of(texts, labels, None, None, rows, "balanced")
    assert_allclose(np.bincount(data.y, data.weights), [7.5, 7.5])
    assert_array_equal(
        TrainingSet.of(texts, labels, None, None, None, {2: 3}).weights, [1] * 4 + [3] * 2
    )
    lists = TrainingSet.of(texts[:3], [["x", "y"], ["x"], ["x"]], None, None, None, "balanced")
    assert_allclose(lists.task.class_weights, [2 / 3, 2])


@pytest.mark.parametrize(
    ("model", "batch_size"),
    [("bag", 1), ("bag", 32), pytest.param("transformer", 8, marks=pytest.mark.slow)],
)
def test_a_weight_balances_a_rare_class_at_any_batch_size(model, batch_size):
    """The texts tell nothing, so the best answer is each class's share of all the weight."""
    labels = (["common"] * 49 + ["rare"]) * 8
    options = {"class_weights": {"rare": 49}, "batch_size": batch_size, "progress": False}
    with jax.default_device(jax.devices()[0]):
        fitted = Classifier.fit(["the same"] * 400, labels, model, **options)
    assert fitted.probabilities(["the same"])[0, 1] == pytest.approx(0.5, abs=0.12)
