"""The transformer, the LSTM and BERT, as `Classifier` trains, saves and runs them."""

import functools
import json
import shutil
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxnets as jn
from jaxnets.text import Classifier
from jaxnets.text._batching.buckets import Labelled
from jaxnets.text._examples import TrainingSet
from jaxnets.text._recipes import networks
from jaxnets.text._recipes.options import Options
from jaxnets.text._tokenizers.subwords import Subwords
from tests.support import FIXTURES, SAMPLE, cached, run
from tests.text.test_tasks import noisy

ODD = ["", " \n", "🙂🙂", "東京の株価", "हिन्दी", "\ud800 lone", "\0", "[CLS]", "word " * 5000]
# The class is the order of two words, which no bag of single words can tell.
TEXTS = [f"{a} item{i % 7} {b}" for i in range(32) for a, b in (("up", "down"), ("down", "up"))]
LABELS = ["fell", "rose"] * 32


@functools.cache
def trained(model):
    with jax.default_device(jax.devices()[0]):
        return Classifier.fit(TEXTS, LABELS, model, epochs=40, learning_rate=5e-3, progress=False)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["transformer", "lstm"])
def test_it_learns_word_order_and_survives_a_run_folder(model, tmp_path):
    trained(model).save(tmp_path)
    loaded = Classifier.load(tmp_path)
    assert loaded.predict(TEXTS) == LABELS
    texts = ODD + TEXTS[:3]
    found = loaded.probabilities(texts)
    assert_array_equal(found, trained(model).probabilities(texts))

    def one(ids, mask):
        return jax.nn.softmax(loaded.model.apply(loaded.params, ids, mask=mask))

    assert_allclose(jax.jit(jax.vmap(one))(*loaded.encode(texts)), found, atol=1e-5)
    assert_allclose(loaded.probabilities(texts[-1:]), found[-1:], atol=1e-5)
    assert loaded.probabilities([]).shape == (0, 2)


@pytest.mark.slow
def test_bfloat16_keeps_float32_parameters():
    fitted = Classifier.fit(
        TEXTS, LABELS, "transformer", dtype="bfloat16", epochs=40, learning_rate=5e-3
    )
    assert fitted.predict(TEXTS) == LABELS
    assert {leaf.dtype.name for leaf in jax.tree.leaves(fitted.params)} == {"float32"}
    assert (
        jax.eval_shape(fitted.model.apply, fitted.params, fitted.encode(["a"])[0]).dtype
        == "bfloat16"
    )


@pytest.mark.slow
def test_validation_rows_stay_out_of_training_and_the_vocabulary(monkeypatch):
    monkeypatch.setattr(TrainingSet, "groups", lambda data, kind="near": np.arange(len(data)))
    monkeypatch.setattr(TrainingSet, "unseen", lambda data, held: held)
    labels, numbers = np.arange(2000) % 2, list(map(str, range(2000)))
    held = networks.hold_out(
        TrainingSet.of(numbers, labels, None, None, None, None), Options("lstm")
    )
    words = ["heldout" if out else f"word{label}" for out, label in zip(held, labels, strict=True)]
    texts = [f"{word}." for word in words]
    fitted = Classifier.fit(texts, labels, "lstm", epochs=20, learning_rate=1e-9, progress=False)
    scores = [record for record in fitted.history if "validation_accuracy" in record]
    assert [record["validation_accuracy"] for record in scores] == [0.5] * (1 + networks.PATIENCE)
    assert scores[0]["step"] == -(-1800 // 32)
    assert [fitted.encode([word])[1].sum() for word in ("word0", "heldout")] == [2, 9]


@pytest.mark.slow
def test_calibration_is_the_same_where_the_validation_outputs_were_lost(monkeypatch):
    def probabilities():
        with jax.default_device(jax.devices()[0]):
            fitted = Classifier.fit(*noisy(1500, 3, 0.6), "transformer", epochs=4, progress=False)
        return fitted.probabilities(texts)

    texts, labels = noisy(2000, 3, 0.6, seed=1)
    usual = probabilities()
    assert abs(usual.max(-1).mean() - np.mean(usual.argmax(-1) == labels)) < 0.08  # of 150 rows
    monkeypatch.setattr(Labelled, "keeps_outputs", False)
    assert_array_equal(probabilities(), usual)


def test_the_burn_preset():
    cached(networks.BURN_TOKENS, "tokenizer.json")
    recipe = networks.burn(TEXTS, 4, Options("transformer", "burn"))
    sizes = [a.size for a in jax.tree.leaves(jax.eval_shape(recipe.model.init, jax.random.key(0)))]
    block = 4 * (256 * 256 + 256) + 2 * 256 * 1024 + 1024 + 256 + 4 * 256
    assert sum(sizes) == (28_996 + 256) * 256 + 4 * block + 2 * 256 + 256 * 4 + 4
    assert recipe.model.layers[2].block.quiet
    assert recipe.tokenizer(["word " * 300]).lengths.tolist() == [256]
    rates = recipe.schedule(3e-4, 10_000)(np.array([499, 999, 3999]))
    assert_allclose(rates, [1.5e-4, 3e-4, 1.5e-4], rtol=1e-5)


@pytest.mark.once
def test_a_pretrained_encoder_learns_from_a_few_texts(tmp_path):
    cached(networks.PRETRAINED, "model.safetensors")
    data = jn.datasets.ag_news(SAMPLE)
    with jax.default_device(jax.devices()[0]):
        Classifier.fit(*data.train, "bert", max_steps=25, batch_size=8, folder=tmp_path)
    guesses = Classifier.load(tmp_path).predict(data.test.texts)
    assert np.mean(np.equal(guesses, data.test.labels)) > 0.8


def test_a_vocabulary_covers_any_script_and_folds_case():
    tokenizer = Subwords.learn(TEXTS, 1000, 16)
    ids, mask = tokenizer(["UP Down", "ｕｐ down", "é", "e\u0301", "東", "京", ""]).padded()
    assert mask.sum(1).tolist() == [3, 3, 4, 4, 5, 5, 1]
    assert [len(np.unique(ids[i : i + 2], axis=0)) for i in (0, 2, 4)] == [1, 1, 2]


@pytest.mark.slow
def test_a_vocabulary_is_the_same_in_every_process(tmp_path):
    code = (
        "import jaxnets as jn; from jaxnets.text._tokenizers.subwords import Subwords;"
        "print(ascii(Subwords.learn(jn.datasets.ag_news().train.texts, 2000, 9).files()))"
    )
    first, second = (run([sys.executable, "-c", code], tmp_path, RAYON_NUM_THREADS=n) for n in "15")
    assert first.stdout == second.stdout != ""


@pytest.mark.parametrize("name", ["transformer", "lstm"])
def test_runs_of_format_1_predict_what_they_did(name):
    expected = json.loads((FIXTURES / "network_runs_v1_expected.json").read_text())
    found = Classifier.load(FIXTURES / f"{name}_run_v1").probabilities(expected["texts"])
    assert_allclose(found, expected[name], atol=1e-5)


def test_a_damaged_or_foreign_tokenizer(tmp_path):
    path = shutil.copytree(FIXTURES / "lstm_run_v1", tmp_path / "run") / "tokenizer.json"
    larger = Subwords.learn(jn.datasets.ag_news(SAMPLE).train.texts, 2000, 9).tokenizer.to_str()
    for text, message in (larger[:99], r"damaged.*tokenizer\.json"), (larger, "does not match"):
        path.write_text(text, "utf-8")
        with pytest.raises(ValueError, match=message):
            Classifier.load(path.parent)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "lstm", "preset": "burn"}, "preset burn is for model transformer, not lstm"),
        ({"preset": "other"}, "preset: expected one of burn"),
        ({"pretrained": "name"}, "pretrained is for model embed or bert, not bag"),
        ({"model": "lstm", "max_size": 10**6}, "max_size is for model bag"),
        ({"dtype": "bfloat16"}, "bag trains only in float32"),
        ({"model": "lstm", "dtype": "float16"}, "dtype: expected"),
        ({"learning_rate": float("nan")}, "learning_rate: expected a positive number"),
        ({"resume": True}, "resume: expected the folder"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ValueError, match=message):
        Classifier.fit(TEXTS, LABELS, **options)
