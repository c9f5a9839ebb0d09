"""`explain` and `min_confidence`."""

import numpy as np
import pytest

import jaxnets as jn
from jaxnets.text import Classifier, Regressor, _explaining
from tests.support import FIXTURES
from tests.text.samples import matches, reviews, unicode_texts
from tests.text.test_tasks import noisy, tickets

ODD = ["", "?!", "İSTANBUL½ 東京都に行く…", "invoice invoice, INVOICE", *unicode_texts(30)]


@pytest.fixture(scope="module")
def topics():
    texts, labels = tickets()
    return Classifier.fit(texts[::2] + ODD, [own[0] for own in labels[::2]] + ["odd"] * len(ODD))


def logits_less_bias(fitted, text):
    """By the model's own `apply`, with its bias set to 0."""
    params, (ids, mask) = (
        fitted.params | {"1": {"bias": 0 * fitted.params["1"]["bias"]}},
        fitted.encode([text]),
    )
    length = -(-ids.shape[1] // 1024) * 1024  # one shape, to compile once
    ids, mask = (np.pad(a, [(0, 0), (0, length - a.shape[1])]) for a in (ids, mask))
    return np.asarray(fitted.model.apply(params, ids, mask=mask, state=fitted.state), float)[0]


def total(reasons):
    return sum(share for _, share in reasons)


@pytest.mark.parametrize("name", [None, "run_v2", "run_v3"])
def test_the_shares_of_bag_add_up_to_its_logit(name, topics):
    fitted = Classifier.load(FIXTURES / name) if name else topics
    for text in ["The parcel and the invoice: oil prices rise", *ODD]:
        logits = logits_less_bias(fitted, text)
        logits -= 0 if fitted.multi_label else logits.mean()
        for label, logit in list(zip(fitted.classes, logits, strict=True))[:2]:
            reasons = fitted.explain(text, label)
            assert total(reasons) == pytest.approx(logit, abs=1e-4)
            assert all(piece and piece in text for piece, _ in reasons)


@pytest.mark.slow
def test_so_do_those_of_a_pair_and_of_a_score():
    pairs, labels = matches(60)
    fitted = Regressor.fit(pairs, np.array(labels) * 10.0)
    for pair in *pairs[:4], *matches(2, seed=1)[0], ("", "a"), (ODD[2], ODD[2]):
        assert total(fitted.explain(pair)) == pytest.approx(
            logits_less_bias(fitted, pair)[0], abs=1e-4
        )


def test_the_telling_piece_comes_first_as_it_was_written(topics):
    (first, share), *rest = topics.explain("Hello, my PASSWORD is gone")
    assert (first, {piece for piece, _ in rest}) == ("PASSWORD", {"Hello", ",", "my", "is", "gone"})
    assert share > 3 * max(abs(other) for _, other in rest)
    assert topics.explain("a parcel and a password", "ship")[-1][0] == "password"
    reasons = Regressor.fit(*reviews(400)).explain("good meal and awful view")
    assert [(piece, round(2 * share)) for piece, share in reasons[:2]] == [
        ("awful", -2),
        ("good", 1),
    ]
    with pytest.raises(jn.InputError, match="label: expected one of bill"):
        topics.explain("a", "absent")
    with pytest.raises(TypeError, match="expected strings"):
        topics.explain(["a"])


@pytest.mark.parametrize("name", ["lstm_run_v1", "run_v1"])
def test_other_models_lose_a_pieces_share_without_it(name):
    fitted = Classifier.load(FIXTURES / name)

    def evidence(text):
        logs = np.log(fitted.probabilities([text])[0].astype(float))
        return logs[1] - logs.mean()

    text = "oil rises, oil falls"
    without = {
        "oil": "rises, falls",
        "rises": "oil , oil falls",
        ",": "oil rises oil falls",
        "falls": "oil rises, oil ",
    }
    expected = {piece: evidence(text) - evidence(rest) for piece, rest in without.items()}
    assert dict(fitted.explain(text, fitted.classes[1])) == pytest.approx(expected, abs=1e-5)
    assert fitted.explain("") == []


def test_a_long_text_is_removed_in_runs_of_words(monkeypatch):
    monkeypatch.setattr(_explaining, "MOST_REMOVALS", 3)
    shares = _explaining.by_removal(
        ("a b c d", "e f"), lambda own: np.array([len("".join(t)) for t in own])
    )
    assert shares == {"a b": 4, "c d": 3, "e f": 3}


def test_unsure_texts_and_those_with_no_known_feature_get_none():
    fitted, texts = Classifier.fit(*noisy(400, 3, 0.8)), [*noisy(100, 3, 0.8, seed=1)[0], "k0 k1"]
    confidence, labels = fitted.probabilities(texts).max(1), fitted.predict(texts)
    least = float(np.median(confidence))
    expected = [
        label if own >= least else None for label, own in zip(labels, confidence, strict=True)
    ]
    assert fitted.predict(texts, min_confidence=least) == expected
    assert 45 < expected.count(None) < 55
    lists = [None if label is None else [label] for label in expected]
    assert fitted.predict(texts, top=1, min_confidence=least) == lists
    assert fitted.predict(["", "東京", "k1 東京"], min_confidence=0) == [None, None, 1]
    assert Classifier.load(FIXTURES / "lstm_run_v1").predict([" "], min_confidence=0) == [None]
    with pytest.raises(jn.InputError, match="min_confidence: expected a probability"):
        fitted.predict(texts, min_confidence=90)
