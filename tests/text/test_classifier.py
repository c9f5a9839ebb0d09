import datetime
import json
import shutil
import types

import jax
import numpy as np
import pandas as pd
import pyarrow
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxnets as jn
from jaxnets._devices import Shardings
from jaxnets.predictor._program import Program
from jaxnets.text import Classifier, _running
from jaxnets.text import _text_model as module
from tests.support import CLASSES, FIXTURES, SAMPLE

RUN = FIXTURES / "run_v1"
LONG = " ".join(f"w{i}" for i in range(60_000))  # more than a batch for prediction holds
ODD = [
    "",
    " ",
    "😀🎉",
    "東京の株価",
    "Цены на нефть",
    "مرحبا",
    "\ud800\0",
    "a" * 500_000,
    LONG,
    "oil",
]


@pytest.fixture(scope="module")
def data():
    return jn.datasets.ag_news(SAMPLE)


@pytest.fixture(scope="module")
def fitted(data):
    return Classifier.fit(*data.train, classes=data.classes)


def in_numpy(classifier, text):
    ids, mask = classifier.encode([text])
    table, bias = map(np.asarray, jax.tree.leaves(classifier.params))
    weights = np.asarray(classifier.state["0"]["idf"])[ids[mask]].astype(float)
    known = np.linalg.norm(weights)
    whole = np.linalg.norm(np.where(weights, weights, classifier.model.unknown_weight))
    factor = max(known / whole, 0.05) if whole else 1
    odds = np.exp(factor * (weights @ table[ids[mask]] / (known or 1) + bias))
    return odds / odds.sum()


@pytest.mark.parametrize("name", ["run_v1", "run_v2", "run_v3", "run_with_checksums"])
def test_a_saved_run_still_gives_its_answers(name):
    """The folders are never regenerated: they stand for those that users have."""
    expected = json.loads((FIXTURES / f"{name}_expected.json").read_text())
    classifier = Classifier.load(FIXTURES / name)
    assert classifier.classes == CLASSES
    assert_allclose(classifier.probabilities([*expected]), list(expected.values()), atol=1e-5)


@pytest.mark.slow
def test_it_learns_the_sample(fitted, data):
    assert np.mean(np.equal(fitted.predict(data.test.texts), data.test.labels)) > 0.6
    assert fitted.history[-1]["loss"] < fitted.history[0]["loss"] / 10


def test_any_text_gets_the_answer_that_it_would_get_alone(fitted, data):
    texts = data.test.texts[:20] + ODD
    expected = [in_numpy(fitted, text) for text in texts]
    assert_allclose(fitted.probabilities(texts), expected, atol=1e-4)


def test_order_is_kept_across_batches(fitted, data, monkeypatch):
    monkeypatch.setattr(module, "_TEXTS_AT_ONCE", 5000)
    texts = [*data.test.texts[:30], *[""] * 30]
    rows = np.random.default_rng(0).integers(0, len(texts), 7000)
    expected = np.array([in_numpy(fitted, text) for text in texts])[rows]
    assert_allclose(fitted.probabilities(texts[row] for row in rows), expected, atol=1e-5)


def test_no_texts(fitted):
    assert fitted.predict([]) == []
    assert fitted.probabilities([]).shape == (0, 4)


@pytest.mark.parametrize("method", ["predict", "probabilities", "encode"])
@pytest.mark.parametrize(("texts", "message"), [({"text": "hi"}, "a dict"), ({"a", "b"}, "a set")])
def test_a_dict_or_a_set_is_no_list_of_texts(fitted, method, texts, message):
    with pytest.raises(TypeError, match=f"expected a list, got {message}"):
        getattr(fitted, method)(texts)


def test_an_existing_classifier_is_not_fitted_or_loaded_into():
    loaded = Classifier.load(RUN)
    with pytest.raises(jn.InputError, match=r"call Classifier\.fit\(\.\.\.\) and keep"):
        loaded.fit(["a", "b"], ["x", "y"])
    with pytest.raises(jn.InputError, match=r"call Classifier\.load"):
        loaded.load(RUN)


@pytest.mark.slow
def test_encode_serves_the_users_own_vmap(fitted, data):
    def one(ids, mask):
        return jax.nn.softmax(fitted.model.apply(fitted.params, ids, mask=mask, state=fitted.state))

    texts = ["", *data.test.texts[:3]]
    assert_allclose(jax.vmap(one)(*fitted.encode(texts)), fitted.probabilities(texts), atol=1e-5)


def test_a_saved_run_predicts_the_same_and_is_not_overwritten(fitted, data, tmp_path):
    fitted.save(tmp_path)
    with pytest.raises(ValueError, match="already exists"):
        Classifier.load(RUN).save(tmp_path)
    loaded, texts = Classifier.load(tmp_path), data.test.texts
    assert_array_equal(loaded.probabilities(texts), fitted.probabilities(texts))
    assert (loaded.classes, loaded.history) == (CLASSES, fitted.history)


def test_resuming_does_not_replace_a_model_that_is_no_classifier(tmp_path):
    model = jn.Dense(2, 2)
    jn.save(tmp_path / "model.safetensors", model, model.init(jax.random.key(0)))
    (tmp_path / "metrics.jsonl").touch()
    with pytest.raises(ValueError, match="not of texts"):
        Classifier.fit(["a", "b"], ["x", "y"], folder=tmp_path, resume=True)
    with pytest.raises(ValueError, match="not a run on texts"):
        Classifier.load(tmp_path)
    assert jn.load(tmp_path / "model.safetensors").model == model


def test_a_run_that_was_cut_off_as_it_saved_is_resumed(tmp_path):
    Classifier.load(RUN).save(tmp_path)
    (tmp_path / "classifier.json").rename(tmp_path / "metrics.jsonl")
    Classifier.fit(["a", "b"], ["x", "y"], max_steps=1, folder=tmp_path, resume=True)
    assert Classifier.load(tmp_path).classes == ("x", "y")


@pytest.mark.parametrize("name", ["new", "."])
def test_an_interrupted_save_leaves_nothing(name, tmp_path, monkeypatch):
    def interrupt(path, description):
        assert path.with_name("model.safetensors").exists()
        raise KeyboardInterrupt

    monkeypatch.setattr("jaxnets._runs._write_json", interrupt)
    with pytest.raises(KeyboardInterrupt):
        Classifier.load(RUN).save(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_columns_of_any_kind_give_one_model():
    texts, labels = ["red one", "blue two", "red three"], ["r", "b", "r"]
    frame = pd.DataFrame({"text": texts, "label": pd.Categorical(labels)}, index=[7, 3, 5])
    given = [(texts, labels), (frame.text, frame.label), map(pyarrow.array, (texts, labels))]
    first, *rest = (Classifier.fit(*pair, max_steps=1).probabilities(frame.text) for pair in given)
    assert_array_equal(rest, [first] * 2)


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b"", lambda b: b[:-4] + bytes(4)])
def test_damaged_features(damage, tmp_path):
    path = shutil.copytree(FIXTURES / "run_v2", tmp_path / "run") / "features.npy"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match="damaged"):
        Classifier.load(path.parent)


def test_numbers_as_labels_sort_as_numbers():
    fitted = Classifier.fit(np.array(["ten", "two", ""]), np.array([10.0, 2, 2]), epochs=20)
    assert fitted.classes == (2, 10)
    assert fitted.predict(["ten", "two"]) == [10, 2]


@pytest.mark.parametrize(
    "labels",
    [[False, True], [2, 10], [0.5, 1.0], ["1.0", "2.0"], [(1, "a"), (2, "b")], [[3], [4]]],
    ids=repr,
)
def test_labels_come_back_in_their_own_type(labels, tmp_path):
    texts = ["red apple", "blue sky"]
    fitted = Classifier.fit(texts, labels, epochs=20, folder=tmp_path)
    resumed = Classifier.fit(texts, labels, epochs=20, folder=tmp_path, resume=True)
    for classifier in fitted, resumed, Classifier.load(tmp_path):
        assert repr(classifier.predict(texts)) == repr(labels)


def test_labels_that_json_cannot_hold_are_saved_by_name_with_a_notice(tmp_path, capsys):
    days = [datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)]
    fitted = Classifier.fit(["red", "blue"], days, epochs=20, folder=tmp_path)
    assert fitted.predict(["red", "blue"]) == days
    assert "will give names such as '2020-01-01'" in capsys.readouterr().err
    assert Classifier.load(tmp_path).classes == ("2020-01-01", "2020-01-02")


def test_labels_are_tidied_and_blank_ones_left_out_as_in_a_file(tmp_path, capsys):
    texts = ["wrong invoice", "paid twice", "hello", "late parcel", "hi", "lost parcel"]
    labels = ["bill", "bill ", "", " ship", " ", "ship\u200b"]
    pd.DataFrame({"text": texts, "label": labels}).to_csv(tmp_path / "a.csv", index=False)
    expected = Classifier.fit(*jn.text.read(tmp_path / "a.csv"), class_weights={"bill": 2})
    capsys.readouterr()
    found = Classifier.fit(texts, labels, weights=[1] * 6, class_weights={"bill ": 2})
    assert "left out 2 rows with a blank label (positions 2, 4)" in capsys.readouterr().err
    assert found.classes == expected.classes == ("bill", "ship")
    assert_allclose(found.probabilities(texts), expected.probabilities(texts), atol=1e-6)
    tagger = Classifier.fit(texts[:3], [["bill", ""], ["bill ", "ship"], [" "]], max_steps=1)
    assert tagger.classes == ("bill", "ship")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"texts": "ab"}, "put it in a list"),
        ({"texts": ["a", None]}, "got None at position 1"),
        ({"texts": ["a"]}, "got 2 for 1 texts"),
        ({"labels": ["x", "x"]}, "at least two classes"),
        ({"labels": [1, float("nan")]}, "one for every text"),
        ({"labels": pd.Series(["x", None], dtype="string")}, "got <NA> at position 1"),
        ({"texts": pd.Series(["a", np.nan])}, "got nan at position 1"),
        ({"texts": pd.DataFrame({"a": ["a", "b"], "b": ["c", "d"]})}, "one column"),
        ({"labels": [["x"], ["y"]], "multi_label": False}, "one string or number for each"),
        ({"labels": [["x"], ["y", None]]}, "got None at position 1"),
        ({"labels": [[], []]}, "at least two classes, got none"),
        ({"labels": np.eye(2), "classes": "xyz"}, "one for each of 2 columns"),
        ({"weights": [1]}, "one for each of 2 texts"),
        ({"weights": [1, -1]}, "from 0 up, got -1"),
        ({"weights": [0, 0]}, "some above 0"),
        ({"class_weights": "equal"}, 'expected "balanced" or a dict'),
        ({"class_weights": {"z": 2}}, "among x, y, got 'z'"),
        ({"max_size": 1000}, "max_size: expected at least"),
        ({"texts": ["a"] * 12, "labels": range(12)}, "nearly all labels are distinct"),
        ({"classes": ["x", "z"]}, "got 'y'"),
        ({"model": "forest"}, "expected one of bag"),
        ({"seed": -1}, "seed"),
        ({"epochs": 0}, "epochs"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Classifier.fit(**{"texts": ["a", "b"], "labels": ["x", "y"]} | options)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 4', "newer format 4; upgrade"),
        ('"version": 1', '"version": 4', "version 4; upgrade"),
        ('"buckets": 128', '"buckets": 64', "does not match the model"),
        ('"World", ', "", "does not match the model"),
        ("]}", "", "damaged"),
    ],
)
def test_runs_that_cannot_be_used(old, new, message, tmp_path):
    path = shutil.copytree(RUN, tmp_path / "run") / "classifier.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        Classifier.load(path.parent)


@pytest.fixture
def calls(monkeypatch):
    """Each call of a program for prediction: the program, and its arguments."""
    found, real = [], Program.__call__

    def spied(program, shardings, *arguments):
        found.append((program.inline, *arguments))
        return real(program, Shardings.on(jax.devices()[:1]), *arguments)

    monkeypatch.setattr(Program, "__call__", spied)
    return found


@pytest.mark.parametrize(
    ("options", "word"), [({}, "HIGHEST"), ({"precision": "tensorfloat32"}, "HIGH,")]
)
def test_predictions_have_the_same_precision_as_a_predictors(options, word, calls):
    Classifier.load(FIXTURES / "lstm_run_v1", **options).probabilities(["oil"])
    text = jax.jit(calls[0][0]).trace(*calls[0][1:]).lower(lowering_platforms=("cuda",)).as_text()
    assert {word in line for line in text.splitlines() if "dot_general" in line} == {True}


def test_an_unknown_precision():
    with pytest.raises(ValueError, match="precision: expected one of"):
        Classifier.load(RUN, precision="tf32")
    with pytest.raises(ValueError, match="precision: expected one of"):
        Classifier.fit(["a", "b"], ["x", "y"], precision="tf32")


@pytest.mark.slow
@pytest.mark.parametrize("run", ["run_v1", "lstm_run_v1"])
def test_an_accelerator_gets_fewer_calls_and_the_same_answers(run, data, calls, monkeypatch):
    classifier = Classifier.load(FIXTURES / run)
    texts = (data.train.texts * 9)[: 8000 if run == "run_v1" else 512]
    expected, on_cpu = classifier.probabilities(texts), len(calls)
    card = types.SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 60 << 30})
    monkeypatch.setattr(_running, "choose_devices", lambda *a, **k: [card])
    monkeypatch.setattr(_running, "Shardings", types.SimpleNamespace(on=lambda devices: None))
    assert_allclose(Classifier.load(FIXTURES / run).probabilities(texts), expected, atol=1e-5)
    assert len(calls) - on_cpu <= on_cpu / 3


def test_the_budget_of_tokens_can_be_set(data, calls, monkeypatch):
    classifier, texts = Classifier.load(FIXTURES / "lstm_run_v1"), data.train.texts[:8]
    expected, at_once = classifier.probabilities(texts), len(calls)
    monkeypatch.setenv("JAXNETS_BATCH_TOKENS", "1")
    assert_allclose(classifier.probabilities(texts), expected, atol=1e-5)
    assert (at_once, len(calls)) == (1, 9)
    monkeypatch.setenv("JAXNETS_BATCH_TOKENS", "8k")
    with pytest.raises(jn.InputError, match="JAXNETS_BATCH_TOKENS: expected a positive integer"):
        classifier.probabilities(texts)
