"""Pairs of texts, in every model."""

import collections
import json

import jax
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

import jaxnets as jn
from jaxnets.cli import main
from jaxnets.text import Classifier, Regressor
from jaxnets.text._tokenizers import pairs as module
from jaxnets.text._tokenizers.ngrams import MASK_64, MIX, Featurizer, scramble
from tests.interop import bert
from tests.interop.pretrained import CROSS_ENCODER
from tests.support import FIXTURES, cached, peer
from tests.text.samples import letters, matches, unicode_texts

pytestmark = pytest.mark.usefixtures("_one_device")


def accuracy(classifier, pairs, labels):
    return np.mean(np.equal(classifier.predict(pairs), labels))


def by_its_model(fitted, pairs):
    ids, mask, *types = fitted.encode(pairs)
    more = {"types": types[0]} if types else {}
    apply = jax.jit(fitted.model.apply)
    return jax.nn.softmax(apply(fitted.params, ids, mask=mask, state=fitted.state, **more))


def as_documented(pair):
    """A pair's ids, by docs/formats.md."""
    single = Featurizer(3, letters=True)
    first, second = ({*single.occurrences(single.fold([half])[0])} for half in pair)
    found = [(own, (own in first) + 2 * (own in second)) for own in first | second]
    for kind in 0, 1, 3:
        sides = collections.Counter(side for own, side in found if own % 8 == kind)
        for side, count in sides.items():
            steps = range(-(-10 * count // sides.total()))
            found += [(64 * step + 8 * kind + 6, side) for step in steps]
    return sorted(
        scramble((4 * own + side) * MIX & MASK_64) // 8 * 8 + own % 8 for own, side in found
    )


def test_the_features_are_those_of_the_format(monkeypatch):
    monkeypatch.setattr(module, "_PAIRS_AT_ONCE", 7)
    texts = unicode_texts(20)
    pairs = [("", ""), ("a", "a"), *matches(6)[0], *zip(texts, [*texts[1:], ""], strict=True)]
    ids, sizes = module.PairFeaturizer(3, letters=True)(pairs)
    found = [sorted(own.tolist()) for own in np.split(ids, sizes.cumsum()[:-1])]
    assert found == list(map(as_documented, pairs))


@pytest.mark.slow
def test_bag_sees_that_words_match_though_it_knows_none_of_them(tmp_path):
    fitted, (pairs, labels) = Classifier.fit(*matches(200), folder=tmp_path), matches(100, seed=1)
    assert accuracy(fitted, pairs, labels) > 0.97
    found = fitted.probabilities(pairs)
    assert_array_equal(Classifier.load(tmp_path).probabilities(list(map(list, pairs))), found)
    assert_allclose(by_its_model(fitted, pairs), found, atol=1e-5)
    assert fitted.predict([]) == []
    assert fitted.predict([("", ""), ("日", "本")], min_confidence=0) == [None, None]


@pytest.mark.slow
def test_the_wrong_kind_of_text_is_refused():
    fitted, pair = Classifier.fit(*letters(20)), ("a b", "c")
    for wrong in pair, [pair, "a"], [("a", None)], [("a", "b", "c")]:
        with pytest.raises(TypeError, match="expected pairs of strings"):
            fitted.predict(wrong)
    with pytest.raises(TypeError, match="only a model that was fitted on pairs"):
        Classifier.load(FIXTURES / "run_v2").predict([pair])
    with pytest.raises(TypeError, match=r"for pairs, pass list\(zip"):
        Classifier.fit(pd.DataFrame([pair, pair]), [0, 1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("bag", {}),
        ("embed", {}),
        ("transformer", {"epochs": 15, "learning_rate": 0.01}),
        ("lstm", {"epochs": 10, "learning_rate": 0.01}),
        ("bert", {"epochs": 20, "learning_rate": 0.01}),
    ],
)
def test_every_model_tells_the_first_text_from_the_second(model, options, tmp_path):
    if model in ("embed", "bert"):
        options = options | {"pretrained": bert.write_tokenizer(bert.write(tmp_path / "tiny"))}
    Classifier.fit(*letters(300), model, folder=tmp_path / "run", **options)
    loaded, (pairs, labels) = Classifier.load(tmp_path / "run"), letters(60, seed=1)
    assert accuracy(loaded, pairs, labels) > 0.9
    pairs += [("", ""), ("b c d " * 9, "a"), ("a", "e f " * 200)]
    assert_allclose(by_its_model(loaded, pairs), loaded.probabilities(pairs), atol=1e-4)


def of_pair(tensors, first, second):
    ids, later = bert.ids_of(first), bert.ids_of(second)[1:]
    return bert.logits(tensors, ids + later, np.array([0] * len(ids) + [1] * len(later)))


PAIRS = [("a b", "c d e"), ("", "a"), ("f", "f")]


@pytest.mark.parametrize("backend", ["", "xla"])  # end to end, and padded
def test_a_hugging_face_classifier_reads_pairs_too(tmp_path, backend, monkeypatch):
    monkeypatch.setenv("JAXNETS_BACKEND", backend)
    Classifier.load(bert.write_classifier(tmp_path / "theirs")).save(tmp_path / "ours")
    expected = jax.nn.softmax(np.array([of_pair(bert.classifier_tensors(), *p) for p in PAIRS]))
    for folder in "theirs", "ours":
        assert_allclose(
            Classifier.load(tmp_path / folder).probabilities(PAIRS), expected, atol=1e-5
        )


def write_cross_encoder(folder, function):
    marks = {"sentence_transformers": {"activation_fn": function}} if function else {}
    bert.write_classifier(folder, id2label={"0": "LABEL_0"}, **marks)
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors |= {name: tensors[name][:1] for name in ("classifier.weight", "classifier.bias")}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    "function", [None, "torch.nn.Identity", "torch.nn.modules.activation.Sigmoid"]
)
def test_a_cross_encoder_is_a_regressor(function, tmp_path, capsys):
    folder = write_cross_encoder(tmp_path / "theirs", function)
    expected = np.array([of_pair(bert.classifier_tensors(), *pair)[0] for pair in PAIRS])
    expected = jax.nn.sigmoid(expected) if "Sigmoid" in str(function) else expected
    Regressor.load(folder).save(tmp_path / "ours")
    assert_allclose(Regressor.load(tmp_path / "ours").predict(PAIRS), expected, atol=1e-5)
    main(["predict", str(folder), "--pair", *PAIRS[0]])
    assert float(capsys.readouterr().out) == pytest.approx(float(expected[0]), abs=1e-5)
    with pytest.raises(jn.InputError, match="gives scores"):
        Classifier.load(folder)


@pytest.mark.once
def test_the_published_cross_encoder_scores_as_sentence_transformers_does():
    folder, query = (
        cached(CROSS_ENCODER, "model.safetensors"),
        "How many people live in [SEP] Berlin?",
    )
    passages = ["Berlin has 3.5 million inhabitants.", "", "Paris is known for art. " * 200]
    pairs = [(query, passage) for passage in passages]
    expected = peer("sentence_transformers").CrossEncoder(str(folder)).predict(pairs)
    assert_allclose(Regressor.load(f"hf:{CROSS_ENCODER}").predict(pairs), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["pairs_run_v3", "embed_pairs_run_v3"])
def test_runs_of_format_3_give_what_they_gave(name):
    saved = json.loads((FIXTURES / f"{name}_expected.json").read_text())
    if "scores" in saved:
        found = Regressor.load(FIXTURES / name).predict(saved["pairs"])
    else:
        found = Classifier.load(FIXTURES / name).probabilities(saved["pairs"])
    assert_allclose(found, saved.get("scores") or saved["probabilities"], atol=1e-5)
