"""Near copies of a text stay on one side of every split, and other texts are left apart."""

import json
import random

import numpy as np
import pytest

import jaxnets as jn
from jaxnets.cli import main
from jaxnets.text import Classifier
from jaxnets.text._examples import TrainingSet
from jaxnets_kernels.native import library
from tests.support import SAMPLE, needs_native
from tests.text.reading.support import as_csv

NEWS = jn.datasets.ag_news(SAMPLE).train.texts
NAMES = "Anna", "Bo", "Carla", "Dev", "Emma", "Farid", "Gus", "Hana"
SIGNATURES = (
    "Sent from my telephone, so please excuse any slips of the thumb",
    "This message is confidential and meant only for whoever it is addressed to",
    "Kind regards from all of us at the northern branch office",
)


def word(draw):
    return "".join(draw.choices("abcdefghijklmnop", k=6))


def with_a_word_changed(text, draw):
    words = text.split()
    words[draw.randrange(len(words))] = word(draw)
    return " ".join(words)


CHANGES = {
    "number": lambda text, draw: f"{text} (ref {draw.randrange(10**5)})",
    "code": lambda text, draw: f"[T{draw.getrandbits(32):08x}] {text}",
    "date": lambda text, draw: f"{draw.randint(1, 28)} {draw.choice(['May', 'June'])}: {text}",
    "name": lambda text, draw: f"Hi {word(draw)}, {text} Thanks, {draw.choice(NAMES)}",
    "signature": lambda text, draw: f"{text}\n{draw.choice(SIGNATURES)}",
    "case": lambda text, draw: draw.choice([text.upper(), text.replace(" ", ", ")]) + "!",
    "word": with_a_word_changed,
}


def copied(change="number", count=150, times=4, texts=NEWS):
    """Returns shuffled rows of a text, a random label, and the number of the text's original."""
    draw = random.Random(0)
    labels = draw.choices("abc", k=count)
    rows = [(CHANGES[change](texts[i], draw), labels[i], i) for i in [*range(count)] * times]
    return draw.sample(rows, len(rows))


def folds_of(texts, labels):
    return TrainingSet.of(texts, labels, None, None, None, None).folds()


@pytest.mark.parametrize("change", CHANGES)
def test_no_fold_parts_the_copies_of_a_text(change):
    texts, labels, originals = zip(*copied(change), strict=True)
    counts = [np.bincount(np.take(originals, rows)) for rows in folds_of(texts, labels)]
    assert sum(int((own == 4).sum()) for own in counts) >= 148
    assert max(own.sum() for own in counts) <= 68


@pytest.mark.parametrize(
    "letters", ["0123456789", "的一是不了人我在有他这中大来上国个到说们为子和你地出道"]
)
def test_copies_in_numbers_alone_and_in_a_script_without_spaces(letters):
    draw, space = random.Random(1), " " * letters.isascii()
    originals = [
        space.join("".join(draw.choices(letters, k=3)) for _ in range(12)) for _ in range(150)
    ]
    texts, labels, originals = zip(*copied("number", texts=originals), strict=True)
    for rows in folds_of(texts, labels):
        assert {*np.bincount(np.take(originals, rows))} == {0, 4}


@pytest.mark.slow
def test_near_copies_do_not_pass_noise_off_as_skill(tmp_path, capsys):
    rows = [row[:2] for row in copied()]
    (path := tmp_path / "a.csv").write_text(as_csv(rows + rows[:7]), "utf-8")
    main(["train", str(path), "--out", str(tmp_path / "run")])
    scores = json.loads((tmp_path / "run" / "metrics.json").read_text())
    low, high = scores["test_interval"]
    assert low < 1 / 3 < high
    assert high - low > 0.25  # that of 30 texts, not of 120 rows
    assert (scores["repeated_examples"], scores["near_copies"]) == (7, 450)
    assert "7 of 607 rows repeat an earlier text, and 450 more are near" in capsys.readouterr().err
    assert Classifier.load(tmp_path / "run").probabilities(NEWS[200:]).max(-1).mean() < 0.45


def test_texts_that_share_only_a_signature_are_apart():
    texts = [f"{text[:60]} {SIGNATURES[i % 3]}" for i, text in enumerate(NEWS)]
    data = TrainingSet.of(texts, np.arange(len(texts)) % 2, None, None, None, None)
    assert len({*data.groups()}) > 0.99 * len(texts)


@pytest.mark.parametrize("rows", [20, 400])
@pytest.mark.parametrize("slot", [word, lambda draw: draw.randrange(10**6)], ids=["name", "number"])
def test_a_class_of_one_template_is_still_tested(rows, slot, tmp_path, capsys):
    draw = random.Random(0)
    forms = "please refund the order of {} in full today", "where is the parcel that {} sent to me"
    table = [(forms[i % 2].format(slot(draw)), "ab"[i % 2]) for i in range(2 * rows)]
    (path := tmp_path / "a.csv").write_text(as_csv(table), "utf-8")
    main(["train", str(path), "--out", str(tmp_path / "run"), "--epochs", "2"])
    scores = json.loads((tmp_path / "run" / "metrics.json").read_text())
    assert [own["examples"] for own in scores["classes"].values()] == [rows // 5] * 2
    assert f"{2 * rows} of {2 * rows} rows follow a few templates" in capsys.readouterr().err


@needs_native
def test_the_search_is_the_same_without_the_library(monkeypatch):
    texts = [row[0] for change in CHANGES for row in copied(change, 12, 2, [t[:70] for t in NEWS])]
    texts += [
        "",
        " ",
        "?!",
        "7",
        "é ü 東京 12",
        "a\ud800b",
        "a b c d e f g h " * 40,
        "a b c d e f g",
    ]

    def search():
        return TrainingSet.of(texts, np.arange(len(texts)) % 2, None, None, None, None).copies

    native = search()
    monkeypatch.setattr(library, "library", lambda: None)
    np.testing.assert_equal(tuple(search()), tuple(native))
