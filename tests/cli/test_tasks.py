"""`jaxnets train` on scores, pairs, groups and several files."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

import jaxnets as jn
from jaxnets.cli import main
from tests.cli.test_labelled import metrics, save
from tests.support import mistake
from tests.text.reading.support import workbook
from tests.text.samples import matches, reviews
from tests.text.test_groups import customers
from tests.text.test_tasks import noisy

TEXTS, SCORES = reviews(300)
PAIRS, SAME = matches(100)
pytestmark = pytest.mark.usefixtures("_one_device")


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(*arguments):
    main(["train", *arguments, "--out", "run"])
    return metrics("run")


def mistakes():
    with Path("run/mistakes.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["train", *arguments])
    return capsys.readouterr().err.splitlines()[-1]


def test_scores_are_recognised_reported_and_predicted(capsys):
    rows = [
        (i, text, str(score).replace(".", ","))
        for i, (text, score) in enumerate(zip(TEXTS, SCORES, strict=True))
    ]
    save("a.csv", [*rows, (300, "no idea", "NA")], ("id", "text", "rating"), delimiter=";")
    texts, true = reviews(50, seed=1)
    found = train(
        "a.csv", "--test", save("b.csv", zip(true, texts, strict=True), ("rating", "text"))
    )
    out, err = capsys.readouterr()
    assert "left out 1 row without a score (line 302)" in err
    assert "300 rows, scores from 1 to 5" in err
    assert "will predict a number; if the labels are classes, pass --single-label" in err
    guessed = jn.text.Regressor.load("run").predict(texts)
    errors, correlation = np.abs(guessed - true), np.corrcoef(guessed, true)[0, 1]
    assert f"Test mean absolute error: {errors.mean():.4g} (correlation {correlation:.3f}" in out
    assert f"guessing the mean has an error of {np.abs(true - np.mean(true)).mean():.4g}." in out
    worst = mistakes()[0]
    assert (worst["text"], int(worst["row"])) == (texts[errors.argmax()], errors.argmax() + 2)
    main(["eval", "run", "b.csv", "--json"])
    assert json.loads(capsys.readouterr().out)["test_pearson"] == found["test_pearson"]
    main(["predict", "run", "--input", "b.csv", "--output", "out.csv"])
    assert (
        np.float32(jn.text.read("out.csv", label="predicted", regression=True)[1]).tolist()
        == guessed.tolist()
    )
    capsys.readouterr()
    assert "gives scores; leave out" in mistake(capsys, main, "predict", "run", "a", "--top", "1")


@pytest.mark.parametrize(
    ("heading", "cells", "flags", "is_score"),
    [
        ("label", np.arange(1, 6), [], False),
        ("label", np.arange(1, 6), ["--regression"], True),
        ("label", np.arange(20), [], False),
        ("price", np.arange(20), [], True),
        ("label", np.arange(20) / 4, [], True),
        ("label", np.arange(20) / 4, ["--single-label"], False),
        ("category", np.arange(20) / 10 + 1.01, [], False),
    ],
)
def test_only_evident_scores_are_taken_for_them(heading, cells, flags, is_score):
    save("a.csv", zip(TEXTS[:60], np.resize(cells, 60), strict=True), ("text", heading))
    assert ("test_pearson" in train("a.csv", *flags)) == is_score


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1,500", "2,250", "3"], "line 2: the comma in '1,500' may mark decimals or thousands"),
        (["1", "2", "high"], "line 4: expected a score, got 'high'"),
        (["1", "2", "1e999"], "line 4: expected a score"),
        (["2", "2", "2"], "at least two different"),
    ],
)
def test_scores_that_cannot_be_read(cells, message, capsys):
    save("a.csv", zip(TEXTS, cells, strict=False), ("text", "label"))
    assert message in refusal(capsys, "a.csv", "--regression")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("header", "flags", "first"),
    [
        (("sentence1", "sentence2"), [], "sentence1"),
        (("hypothesis", "premise"), [], "premise"),
        (("Frage", "Antwort"), ["--pair", "Antwort", "Frage"], "Antwort"),
    ],
)
def test_pairs_are_recognised_and_their_columns_remembered(header, flags, first, capsys):
    save(
        "a.csv", [(*pair, same) for pair, same in zip(PAIRS, SAME, strict=True)], (*header, "label")
    )
    assert train("a.csv", *flags)["test_accuracy"] > 0.9
    out, err = capsys.readouterr()
    assert f"pairs of texts from columns {first!r} and" in err
    assert '"A first text" "A second text"' in out
    pairs = [pair[:: 1 if first == header[0] else -1] for pair in PAIRS[:4]]
    main(["predict", "run", *(half for pair in pairs for half in pair)])
    expected = capsys.readouterr().out
    main(
        [
            "predict",
            "run",
            "--input",
            save("b.csv", [pair[::-1] for pair in PAIRS[:4]], header[::-1]),
        ]
    )
    assert capsys.readouterr().out == expected
    main(["predict", "run", "--input", save("c.txt", pairs, None, delimiter="\t")])
    assert capsys.readouterr().out == expected
    assert "two texts for each, not 1" in mistake(capsys, main, "predict", "run", "a")
    assert "--pair A B" in mistake(
        capsys, main, "predict", "run", "--input", "a.csv", "--text", header[0]
    )


@pytest.mark.slow
def test_a_file_with_a_label_and_a_score_gives_either():
    rows = [
        (*pair, same, same + i / 999)
        for i, (pair, same) in enumerate(zip(PAIRS, SAME, strict=True))
    ]
    save("a.csv", rows, ("first", "second", "label", "score"))
    assert train("a.csv", "--regression")["columns"]["label"] == "score"
    assert list(mistakes()[0]) == ["error", "predicted", "score", "text", "second_text", "row"]


@pytest.mark.slow
def test_a_group_stays_on_one_side(capsys):
    save("a.csv", zip(*customers(), strict=True), ("text", "label", "customer"))
    main(["train", "a.csv", "--out", "leaky"])
    assert (
        metrics("leaky")["test_accuracy"]
        > 0.85
        > 0.75
        > train("a.csv", "--group", "customer")["test_accuracy"]
    )
    assert "a split by 'customer' of a.csv" in capsys.readouterr().out


@pytest.mark.slow
def test_several_files_are_one_set_and_a_mistake_names_its_place():
    rows = [(text, f"c{label}") for text, label in zip(*noisy(300, 3, 0.7), strict=True)]
    sheets = {
        "test": [("text", "label"), ("other", "c9")],
        "train": [("label", "text"), *(row[::-1] for row in rows[200:])],
    }
    Path("b.xlsx").write_bytes(workbook(**sheets))
    found = train(save("a.csv", rows[:200]), "--seed", "1", "b.xlsx")
    main(["train", save("all.csv", rows), "--seed", "1", "--out", "one"])
    assert Path("run/model.safetensors").read_bytes() == Path("one/model.safetensors").read_bytes()
    assert found["dataset"] == "a.csv + b.xlsx"
    assert {row["file"] for row in mistakes()} == {"a.csv", "b.xlsx"}
    for row in mistakes():
        assert rows[int(row["row"]) - 2 + 200 * (row["file"] == "b.xlsx")] == (
            row["text"],
            row["label"],
        )


def test_a_small_file_follows_the_others_in_its_task():
    save("few.csv", [("a fine room", 4), ("a bad room", 2)])
    found = train("few.csv", save("a.csv", zip(TEXTS, SCORES, strict=True)))
    assert (found["train_examples"], "test_pearson" in found) == (302, True)


def test_the_report_says_what_each_threshold_would_answer(capsys):
    texts, labels = noisy(200, 3, 0.9, seed=1)
    save("b.csv", zip([*texts, "東京"], [*labels, 0], strict=True))
    found = train(save("a.csv", zip(*noisy(400, 3, 0.9), strict=True)), "--test", "b.csv")
    classifier, out = jn.text.Classifier.load("run"), capsys.readouterr().out
    for own in found["by_confidence"][:3]:
        given = classifier.predict([*texts, "東京"], min_confidence=own["min_confidence"])
        right = [a == str(b) for a, b in zip(given, [*labels, 0], strict=True) if a is not None]
        assert (own["answered"], own["accuracy"]) == pytest.approx(
            (len(right) / 201, np.mean(right))
        )
        assert f"{own['answered']:.1%}" in out.partition("With --min-confidence")[2]


@pytest.mark.slow
def test_a_column_of_numbers_does_not_stand_in_for_half_of_a_pair(capsys):
    rows = [(*pair, same) for pair, same in zip(PAIRS, SAME, strict=True)]
    train(save("a.csv", rows, ("sentence1", "sentence2", "label")))
    save("b.csv", [(i, pair[1]) for i, pair in enumerate(PAIRS)], ("id", "sentence2"))
    with pytest.raises(SystemExit, match="2"):
        main(["predict", "run", "--input", "b.csv"])
    assert "cannot tell which two columns hold the pair" in capsys.readouterr().err


def test_a_model_of_pairs_says_that_a_file_is_empty(capsys):
    jn.text.Classifier.fit(PAIRS, SAME, progress=False).save("run")
    for name, content in {"a.csv": "", "b.txt": " \n\n", "c.json": "[]"}.items():
        Path(name).write_text(content)
        for flags in (), ("--pair", "a", "b"):
            assert "is empty" in mistake(capsys, main, "predict", "run", "--input", name, *flags)
