"""`jaxnets train` and `jaxnets eval`."""

import csv
import json
import types
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from sklearn.metrics import f1_score

import jaxnets as jn
from jaxnets.cli import fit_options, main, report, training_parser
from jaxnets.text._recipes import networks
from tests.support import FIXTURES, SAMPLE, mistake
from tests.text.reading.support import TICKETS, as_csv, many
from tests.text.test_networks import cached
from tests.text.test_tasks import noisy, tickets

NEWS = jn.datasets.ag_news(SAMPLE)


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, rows, *header, **dialect):
    Path(name).write_text(as_csv(rows, *header, **dialect), "utf-8")
    return name


def metrics(run):
    return json.loads(Path(run, "metrics.json").read_text())


def weights(run):
    return Path(run, "model.safetensors").read_bytes()


@pytest.mark.slow
def test_a_split_is_held_out_and_the_model_then_refitted(capsys, monkeypatch):
    rows, fits, fit = (
        sorted(zip(*NEWS.train, strict=True), key=lambda r: r[1]),
        [],
        jn.text.Classifier.fit,
    )
    monkeypatch.setattr(
        jn.text.Classifier, "fit", lambda *a, **k: fits.append((a, fit(*a, **k))) or fits[-1][1]
    )
    main(["train", save("my news.csv", rows)])
    out, err = capsys.readouterr()
    ((seen, labels), first), (everything, _) = fits
    held = [row for row in rows if row[0] not in seen]
    accuracy = np.mean([first.predict([text]) == [label] for text, label in held])
    assert set(np.unique(labels, return_counts=True)[1]) == {104}
    assert list(zip(*everything, strict=True)) == rows
    assert f"Held-out accuracy: {accuracy:.2%} (macro F1 " in out
    assert "refitted on all 520 rows" in out
    assert "text from column 'text', label from column 'label'" in err
    saved = metrics("runs/my_news")
    assert (saved["test_accuracy"], saved["test_examples"]) == (accuracy, 104)
    assert (saved["train_examples"], saved["held_out"]) == (520, True)


@pytest.mark.slow
def test_resuming_a_finished_run_repeats_its_score_and_claims_no_refit(capsys):
    command = ["train", save("news.csv", list(zip(*NEWS.train, strict=True))), "--resume"]
    main(command)
    first = capsys.readouterr()
    main(command)
    second = capsys.readouterr()
    assert second.out == first.out
    assert "Fitting again" in first.err
    assert "Fitting again" not in second.err
    assert "already finished" in second.err


@pytest.mark.slow
def test_a_test_file_is_scored_as_eval_scores_it(capsys):
    train = save("a.csv", [(t, "x", c) for t, c in zip(*NEWS.train, strict=True)], ("p", "q", "r"))
    test = save(
        "b.csv", [(c, t, c[0]) for t, c in zip(*NEWS.test, strict=True)], ("r", "p", "label")
    )
    main(["train", train, "--test", test, "--out", "run"])
    guesses, saved = jn.text.Classifier.load("run").predict(NEWS.test.texts), metrics("run")
    f1 = f1_score(NEWS.test.labels, guesses, average="macro")
    headline = f"{np.equal(guesses, NEWS.test.labels).mean():.2%} (macro F1 {f1:.2%}) on 120 rows"
    assert f"Test accuracy: {headline}" in capsys.readouterr().out
    main(["eval", "run", test])
    assert f"Accuracy: {headline}" in capsys.readouterr().out
    main(["eval", "run", test, "--json"])
    scores = json.loads(capsys.readouterr().out)
    assert scores["test_macro_f1"] == pytest.approx(f1)
    assert scores.items() <= saved.items()


def test_a_spreadsheets_file_gives_the_same_model():
    untidy = as_csv([(f" {c}", t, "") for t, c in TICKETS], ("Label", "Text ", ""), delimiter=";")
    Path("b.csv").write_bytes(f"Tickets;;\n;;\n{untidy};;\n".replace("\n", "\r\n").encode("cp1252"))
    for name in save("a.csv", TICKETS), "b.csv":
        main(["train", name, "--test", name, "--max-steps", "3"])
    assert weights("runs/a") == weights("runs/b")


def test_too_few_rows_to_hold_out(capsys):
    main(["train", save("a.csv", TICKETS[:2])])
    assert "too few rows" in capsys.readouterr().out
    assert jn.text.Classifier.load("runs/a").predict([TICKETS[1][0]]) == [TICKETS[1][1]]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["transformer", "lstm", "bert"])
def test_a_network_is_not_refitted(model, capsys, monkeypatch):
    monkeypatch.setattr("jaxnets.cli._training.keep_freed_memory", lambda: None)
    if model == "bert":
        cached(networks.PRETRAINED, "model.safetensors")
    rows = list(zip(*NEWS.train, strict=True))[:60]
    main(["train", save("a.csv", rows), "--model", model, "--max-steps", "2"])
    assert (metrics("runs/a")["train_examples"], metrics("runs/a")["refitted"]) == (48, False)
    capsys.readouterr()
    main(["predict", "runs/a", "--input", "a.csv"])
    assert capsys.readouterr().out.count("\n") == 60


def failure(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    out, err = capsys.readouterr()
    assert (stop.value.code, out, Path("runs").exists()) == (2, "", False)
    return err.splitlines()[-1]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["same"] * 20, "at least two classes, got only 'same'"),
        (range(20), "nearly all labels are distinct (20 in 20 rows)"),
        ([*range(5001)] * 2, "5,001 classes are over the limit of 5,000"),
    ],
)
def test_labels_that_cannot_be_learnt(labels, message, capsys):
    error = failure(capsys, "train", save("a.csv", [("some text", c) for c in labels]))
    assert error.startswith("error: a.csv: ")
    assert message in error


def test_an_unseen_test_label(capsys):
    test = save("b.csv", [("a b", "World"), ("c d", "world"), ("e f", "Arts"), ("g h", "Arts")])
    train = save("a.csv", zip(*NEWS.test, strict=True))
    for command in ["train", train, "--test", test], ["eval", FIXTURES / "run_v1", test]:
        error = failure(capsys, *command)
        assert (
            "b.csv, line 3: the label 'world' was not seen in training (but 'World' was)" in error
        )
    main(["eval", str(FIXTURES / "run_v1"), test, "--allow-new-labels", "--json"])
    out, err = capsys.readouterr()
    assert json.loads(out)["classes"]["Arts"] == {
        "precision": 0,
        "recall": 0,
        "f1": 0,
        "examples": 2,
    }
    assert "(3) count as mistakes" in err


def test_classes_from_python_are_matched_as_a_file_spells_them(capsys):
    jn.text.Classifier.fit(["red one", "blue two"], ["1.0 ", "True"]).save("run")
    main(["eval", "run", save("a.csv", [("red one", "1"), ("blue two", "TRUE")]), "--json"])
    assert json.loads(capsys.readouterr().out)["test_accuracy"] == 1


def test_a_missing_file(capsys):
    assert "absent.csv: No such file" in mistake(capsys, main, "train", "absent.csv")


def test_users_text_stays_text(capsys):
    names = "\x1b[31m[/bold]", '<script>&"', "東京\u202e"
    rows = [(f"\x1b]0;{text}\x07", label) for text, label in many(30, names)]
    main(
        ["train", save("a.csv", rows, ("\x1b[2Jtext", "label")), "--text", "1", "--max-steps", "2"]
    )
    main(["predict", "runs/a", "--input", "a.csv"])
    out, err = capsys.readouterr()
    assert not {"\x1b", "\x07", "\u202e"} & {*out, *err}
    assert all(part in out for part in ("[/bold]", '<script>&"', "東京"))
    assert set(metrics("runs/a")["classes"]) == set(names)
    assert ElementTree.parse("runs/a/loss.svg").find(".//{*}script") is None


def test_many_classes_get_a_short_report(capsys):
    main(["train", save("a.csv", many(400, [f"class {i}" for i in range(40)])), "--max-steps", "2"])
    out = capsys.readouterr().out
    assert "The weakest of 40 classes" in out
    assert "Commonest mistakes" in out
    assert out.count("\n") < 62


@pytest.mark.slow
def test_repeats_do_not_pass_noise_off_as_skill(capsys):
    texts, labels = noisy(600, 2, 0.0)
    rows = [*zip(texts, labels, strict=True)] * 4
    main(["train", save("a.csv", rows)])
    out, err = capsys.readouterr()
    low, high = (saved := metrics("runs/a"))["test_interval"]
    assert low < 0.5 < high
    assert high - low > 0.16  # that of 120 texts, not of 480 rows
    assert "1,800 of 2,400 rows repeat an earlier text" in err
    assert f"commonest class gets {saved['test_baseline']:.1%}. The model is " in out
    main(["train", "a.csv", "--test", save("b.csv", [*rows[:3], ("new text", 1)])])
    assert "3 of 4 test texts (75%) are also in training" in capsys.readouterr().err


def test_a_wrong_label_heads_the_list_of_mistakes():
    texts, labels = noisy(400, 3, 1.0)
    test = [*zip(texts[300:], labels[300:], strict=True), ('k1 "k1",\nk1', 2)]
    main(
        [
            "train",
            save("a.csv", zip(texts[:300], labels, strict=False)),
            "--test",
            save("b.csv", test),
        ]
    )
    with Path("runs/a/mistakes.csv").open(newline="") as file:
        first = next(csv.DictReader(file))
    assert float(first.pop("confidence")) > 0.9
    assert first == {"predicted": "1", "label": "2", "text": 'k1 "k1",\nk1', "row": "102"}


@pytest.mark.slow
def test_several_labels_from_training_to_prediction(capsys):
    rows = [(text, ";".join(own)) for text, own in zip(*tickets(), strict=True)]
    main(["train", save("a.csv", rows)])
    out, err = capsys.readouterr()
    assert "split at ';'" in err
    assert "Held-out micro F1: 100.00% (macro F1 100.00%, precision at 1 100.00%)" in out
    test = [("a parcel", "ship;bill"), ("my invoice", "bill;new")]
    main(["eval", "runs/a", save("b.csv", test), "--json", "--allow-new-labels"])
    assert json.loads(capsys.readouterr().out)["test_micro_f1"] == 2 * 2 / (4 + 2)

    def predicted(*flags):
        main(["predict", "runs/a", "note 3 parcel and invoice", *flags])
        return capsys.readouterr().out

    assert sorted(predicted().split("\t")[::2]) == ["bill", "ship"]
    assert predicted("--top", "3").split("\t")[4] == "login"
    assert sorted(json.loads(predicted("--json"))["labels"]) == ["bill", "ship"]
    assert predicted("--threshold", "1") == "\n"
    main(["train", "a.csv", "--single-label", "--max-steps", "1"])
    assert len(metrics("runs/a-2")["classes"]) == 6


def test_weights_from_a_column_and_for_classes(capsys):
    rows = [(f"same {i}", c, w) for i in range(40) for c, w in (("a", 1), ("a", 1), ("b", "7,5"))]
    name = save("a.csv", rows, ("text", "label", "w"))
    for i, flags in enumerate([[], ["--weight", "w"], ["--class-weights", "a=0.5, b=4"]]):
        main(["train", name, "--test", name, "--out", str(i), *flags])
        assert jn.text.Classifier.load(str(i)).predict(["same 3"]) == ["b" if flags else "a"]
    capsys.readouterr()
    assert "line 2: expected a weight" in failure(
        capsys, "train", name, "--weight", "text", "--text", "w"
    )
    assert "LABEL=2" in failure(capsys, "train", name, "--class-weights", "a:2")


def test_a_script_may_have_an_option_of_the_same_name_as_a_newer_one():
    (parser := training_parser("mine")).add_argument("--max-size", type=int)
    given = parser.parse_args(["--max-size", "3"])
    assert given.max_size == 3
    assert "max_size" not in fit_options(given, "mine")


@pytest.mark.slow
def test_eval_says_how_many_of_its_texts_were_trained_on(capsys):
    seen, new = (list(zip(*part, strict=True)) for part in (NEWS.train, NEWS.test))
    main(["train", save("a.csv", [(f"{text} #{i}", c) for i, (text, c) in enumerate(seen)])])
    copies = [(f"{text.upper()} (99)", label) for text, label in seen[:30]]
    for file, shared in ("a.csv", 520), (save("b.csv", copies + new), 30), (save("c.csv", new), 0):
        capsys.readouterr()
        main(["eval", "runs/a", file, "--json"])
        out, err = capsys.readouterr()
        assert (f"{file}: {shared} of " in err) == ("also in training" in err) == (shared > 0)
        assert json.loads(out)["shared_examples"] == shared


def test_a_small_run_estimates_the_overlap_from_a_sample(capsys):
    jn.text.Classifier.fit(*NEWS.train, max_size=60_000).save("run")
    main(["eval", "run", save("a.csv", zip(*NEWS.train, strict=True)), "--json"])
    out, err = capsys.readouterr()
    assert "a.csv: about " in err
    assert json.loads(out)["shared_examples"] > 400


def test_no_cell_of_the_mistakes_is_a_formula():
    texts = ["=1+1", "+1", "-2+3", "@SUM(A1)", " =1", "\t1", "\uff1d1", "a=1"]
    data = types.SimpleNamespace(
        name="cells",
        train=(["one", *texts], ["-b", *["=a"] * 8]),
        test=(texts, ["-b"] * 8),
    )
    options = fit_options(training_parser("mine").parse_args(["--out", "run"]), "cells")
    report(jn.text.Classifier.fit(*data.train, **options), data, options)
    with Path("run/mistakes.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert {(row["predicted"], row["label"]) for row in rows} == {("'=a", "'-b")}
    assert {row["text"] for row in rows} == {"a=1", *(f"'{text}" for text in texts[:-1])}


PROSE = {
    "English": "why is the {} on my bill and how do I get rid of it",
    "Indonesian": "mengapa ada {} di tagihan saya dan bagaimana cara menghapusnya",
    "Dutch": "waarom staat er {} op mijn rekening en is dat in orde",
    "Chinese": "为什么我的账单上有{}这个项目",
    "code": "{}-4471/09:x2",
}


@pytest.mark.parametrize(
    ("language", "noise", "hint"),
    [
        ("English", 0.3, "--model embed is"),
        ("English", 0, None),
        *((name, 0.3, "multilingual") for name in ("Indonesian", "Dutch", "Chinese")),
        ("code", 0.3, None),
    ],
)
def test_an_encoder_is_advised_only_where_it_can_help(language, noise, hint, capsys):
    words = ["fee", "tax"] * 50
    labels = np.where(np.random.default_rng(0).random(100) < noise, words[::-1], words)
    texts = [f"{PROSE[language].format(word)} {i}" for i, word in enumerate(words)]
    main(["train", save("a.csv", zip(texts, labels, strict=True)), "--text", "1", "--epochs", "3"])
    hints = [line for line in capsys.readouterr().out.splitlines() if "--model embed" in line]
    assert [hint in line for line in hints] == [True] if hint else not hints
