"""`jaxnets predict RUN --input FILE`."""

import gzip
import io
import json
import os
import re
import select
import shutil
import subprocess
import sys
import threading
import tracemalloc

import pytest

import jaxnets as jn
from jaxnets.cli import _predict as texts
from jaxnets.cli import main
from jaxnets.text._reading import Columns, Reading, feed_texts
from tests.support import FIXTURES, environment, mistake
from tests.text.reading.support import as_csv, many, texts_in

RUN = FIXTURES / "run_v1"
TEXTS = ["Oil rises, stocks slip", "", 'A "late" goal, they say', "NA", "", "Chips, cheaper", ""]
LINES = "".join(f"{text}\n" for text in TEXTS)
FILES = {
    "plain.txt": LINES,
    "windows.txt": LINES.replace("\n", "\r\n").encode("utf-16"),
    "plain.gz": gzip.compress(LINES.encode()),
    "unquoted.csv": f"text\n{LINES}",
    "one column.csv": as_csv([[text] for text in TEXTS], ["Message"]),
    "no header.csv": as_csv([[text] for text in TEXTS], None),
    "labelled.csv": as_csv([(t, "a") if t else () for t in TEXTS]),
    "numbered.tsv": as_csv(enumerate(TEXTS), None, delimiter="\t"),
    "titled.csv": "Inbox;\n;\n" + as_csv(enumerate(TEXTS), ("id", "body"), delimiter=";"),
    "objects.jsonl": "".join(json.dumps({"text": t}) * bool(t) + "\n" for t in TEXTS),
    "array.json": json.dumps([{"id": 1, "text": text or None} for text in TEXTS]),
    "strings.json": json.dumps(TEXTS),
    "fasttext.txt": "".join(f"__label__a {text}\n" for text in TEXTS),
}
NEEDS_ITS_NAME = "one column.csv", "no header.csv"


@pytest.mark.parametrize("name", FILES)
def test_a_text_for_every_row(name, tmp_path, monkeypatch):
    data = FILES[name].encode() if isinstance(FILES[name], str) else FILES[name]
    (tmp_path / name).write_bytes(data)
    assert texts_in(tmp_path / name) == TEXTS
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert name in NEEDS_ITS_NAME or texts_in("-") == TEXTS


@pytest.mark.parametrize(
    "lines",
    [
        ["Hello, world", "Hi, there", "Hi, again"],
        ["[URGENT] printer", "{not json}", '"unclosed, quote'],
        ["1,000 dead", "2,500 jobs cut"],
        ["Review", "text", "label"],
        ["Question, where is my order?"],
        ["it is late", "it is wrong", "Questions, comments, complaints", "thanks a lot"],
        ["Market 12,50 EUR", "Bakery 8,99 EUR", "Fuel stop 40,50 EUR"],
        [],
    ],
)
def test_plain_lines_stay_whole(lines, tmp_path):
    (tmp_path / "lines").write_text("\n".join(lines))
    assert texts_in(tmp_path / "lines") == lines


SENTENCES = [text for text, _ in many(6)]


@pytest.mark.parametrize(
    ("name", "header", "form", "options"),
    [
        ("a.csv", "review_text\n", "{t}", {}),
        ("a.csv", "Beschreibung\n", "{t}", {}),
        ("a.csv", "0\n", "{t}", {}),
        ("a.csv", ",0\n", "{i},{t}", {}),
        ("a.csv", "Nr.;Beschreibung\n", "{i};{t}", {}),
        ("a.csv", "What went wrong today\n", "{t}", {"header": 1}),
        ("piped", "review\n", "{t}", {}),
        ("piped", "ticket,review_text\n", "T-{i},{t}", {}),
        ("piped", "", "x\t{t}", {"columns": Columns(["2"])}),
    ],
)
def test_the_answers_are_in_step_with_the_rows(name, header, form, options, tmp_path):
    rows = (form.format(i=i, t=text) for i, text in enumerate(SENTENCES))
    (tmp_path / name).write_text(header + "\n".join(rows))
    assert texts_in(tmp_path / name, **options) == SENTENCES


def test_a_column_is_remembered_by_number_only_if_it_has_words(tmp_path):
    (tmp_path / "a.csv").write_text(as_csv(enumerate(SENTENCES), None))
    assert texts_in(tmp_path / "a.csv", Columns([1], 2, 2)) == SENTENCES


def test_a_steady_pipe_is_answered_before_it_ends(monkeypatch):
    ours, theirs = os.pipe()
    answered, in_time = threading.Event(), []

    def write():
        for _ in range(3000):
            os.write(theirs, b"some line\n")
            if answered.wait(0.01):
                break
        in_time.append(answered.is_set())
        os.close(theirs)

    monkeypatch.setattr("jaxnets._io.source.PAUSE_SECONDS", 0.5)
    threading.Thread(target=write).start()
    with os.fdopen(ours) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        feed_texts("-", lambda texts: answered.set(), 9999, Reading(), Columns())
    assert in_time == [True]


def test_lines_overrides_what_it_looks_like(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\na,b\n")
    assert texts_in(tmp_path / "a.csv", lines=True) == ["text,label", "a,b"]


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_file_gets_what_its_texts_would_get_as_arguments(flags, tmp_path, capsys, monkeypatch):
    main(["predict", str(RUN), *TEXTS, *flags])
    # The file's header is its first line.
    expected = re.sub(r'(?<="row": )\d+', lambda row: str(int(row[0]) + 1), capsys.readouterr().out)
    monkeypatch.setattr(texts, "_MOST_TEXTS", 2)
    (path := tmp_path / "a.csv").write_text(FILES["labelled.csv"])
    main(["predict", str(RUN), "--input", str(path), *flags])
    out, err = capsys.readouterr()
    assert (out, out.count("\n")) == (expected, len(TEXTS))
    assert "3 rows without text (lines 3, 6, 8)" in err


def test_a_run_remembers_its_columns(tmp_path, capsys):
    run, path = shutil.copytree(RUN, tmp_path / "run"), tmp_path / "a.csv"
    path.write_text(as_csv([("late goal wins", "oil shares fall")], ("Question", "Comment")))
    command = ["predict", str(run), "--input", str(path)]
    assert "--text" in mistake(capsys, main, *command)
    columns = {"text": ["comment"], "label": "x", "width": 3}
    (run / "metrics.json").write_text(json.dumps({"columns": columns}))
    main(command)
    assert "text from column 'Comment'" in capsys.readouterr().err
    main([*command, "--text", "Question"])
    assert "text from column 'Question'" in capsys.readouterr().err


@pytest.fixture
def trained_on_message(tmp_path):
    run = shutil.copytree(RUN, tmp_path / "run")
    columns = {"text": ["message"], "label": "queue", "width": 2}
    (run / "metrics.json").write_text(json.dumps({"columns": columns}))
    return run


@pytest.mark.parametrize("command", [["predict", "--input"], ["eval"]])
@pytest.mark.parametrize("header", [("note", "body"), ("text", "reply"), ("subject", "body"), None])
def test_a_file_without_the_column_that_training_used_gets_a_question(
    command, header, trained_on_message, tmp_path, capsys
):
    label = jn.text.Classifier.load(RUN).classes[0]
    rows = [(text, f"we will look into {text}", label) for text in SENTENCES]
    (path := tmp_path / "a.csv").write_text(as_csv(rows, header and (*header, "queue")))
    arguments = [command[0], str(trained_on_message), *command[1:], str(path)]
    arguments += ["--label", "3"] * (command == ["eval"])
    assert re.search("took the text from 'message'.*--text", mistake(capsys, main, *arguments))
    main([*arguments, "--text", "1"])
    assert "text from column" in capsys.readouterr().err


def test_the_only_column_with_text_stands_in_for_trainings(trained_on_message, tmp_path, capsys):
    rows = [(i, "2024-01-31", f"Ann Lee{'e' * i}", text) for i, text in enumerate(SENTENCES)]
    (path := tmp_path / "a.csv").write_text(as_csv(rows, ("id", "date", "from", "note")))
    main(["predict", str(trained_on_message), *SENTENCES])
    expected = capsys.readouterr().out
    main(["predict", str(trained_on_message), "--input", str(path)])
    assert capsys.readouterr().out == expected


def test_eval_asks_which_column_stands_in_for_the_label(trained_on_message, tmp_path, capsys):
    classes = jn.text.Classifier.load(RUN).classes
    rows = [(text, classes[i % 2], classes[i // 3]) for i, text in enumerate(SENTENCES)]
    (path := tmp_path / "a.csv").write_text(as_csv(rows, ("message", "category", "gold")))
    error = mistake(capsys, main, "eval", trained_on_message, path)
    assert re.search("took the label from 'queue'.*--label", error)


@pytest.mark.parametrize(
    "name", ["inbox", "inbox.csv", "mistyped.jsonl.gz", "book.xlsx::May", "./mail", "-"]
)
def test_a_files_name_is_not_classified(name, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for file in "inbox", "inbox.csv":
        (tmp_path / file).write_text(LINES)
    (tmp_path / "mail").mkdir()
    assert f"--input {name}," in mistake(capsys, main, "predict", RUN, "oil", name)
    main(["predict", str(RUN), "mail", "cannot open inbox.csv", "example.com", "a " * 5000])
    assert capsys.readouterr().out.count("\n") == 4


def test_one_notice_counts_the_cut_texts_of_every_batch(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(texts, "_MOST_TEXTS", 2)
    (path := tmp_path / "a.txt").write_text(f"short\n{'x' * (2**20 + 1)}\n" * 3)
    main(["predict", str(FIXTURES / "run_v3"), "--input", str(path), "--lines"])
    assert re.findall("(.*) too long", capsys.readouterr().err) == ["3 of 6 texts were"]


def test_rows_before_a_bad_one_are_answered(tmp_path, capsys):
    (path := tmp_path / "a.csv").write_text(as_csv(many(6000)) + '"open')
    with pytest.raises(SystemExit):
        main(["predict", str(RUN), "--input", str(path)])
    out, err = capsys.readouterr()
    assert out.count("\n") == 6000
    assert "line 6002: a quote is never closed" in err


@pytest.mark.slow
@pytest.mark.parametrize("form", [as_csv, json.dumps])
def test_memory_does_not_grow_with_the_file(form, tmp_path):
    def peak(rows):
        (tmp_path / "a.csv").write_text(form([(text * 25, label) for text, label in many(rows)]))
        tracemalloc.start()
        try:
            feed_texts(tmp_path / "a.csv", len, 1000, Reading(Columns(["1"])), Columns())
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(24_000) < 1.2 * peak(8000)


@pytest.mark.slow
def test_a_pipe_is_answered_line_by_line(tmp_path):
    command = [sys.executable, "-m", "jaxnets", "predict", RUN, "--input", "-"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(tmp_path), **pipes) as process:
        for text in TEXTS[:3]:
            print(text, file=process.stdin, flush=True)
            assert select.select([process.stdout], [], [], 120)[0]
            label = process.stdout.readline().split("\t")[0]
            assert [label] == jn.text.Classifier.load(RUN).predict([text])
        process.stdin.close()
        assert process.wait(60) == 0


def test_the_precision_reaches_the_classifier(monkeypatch, capsys):
    seen, real = [], jn.text.Classifier._probabilities
    spy = lambda self, *given: seen.append(self.precision) or real(self, *given)  # noqa: E731
    monkeypatch.setattr(jn.text.Classifier, "_probabilities", spy)
    main(["predict", str(RUN), "oil", "--precision", "tensorfloat32"])
    assert seen == ["tensorfloat32"]
