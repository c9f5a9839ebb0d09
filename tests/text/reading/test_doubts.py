"""Where a reading is doubtful there is a question, and the option that it names settles it."""

import json
import shlex

import pytest

import jaxnets as jn
from jaxnets.cli import main
from jaxnets.text._reading import Reading, read_examples
from tests.support import mistake
from tests.text.reading.support import as_csv, columns_of, many, texts_in

ROWS = many(30)
TEXTS, LABELS = columns_of(ROWS)


def lines(form, rows=ROWS):
    return "".join(form.replace("TEXT", text).replace("LABEL", label) for text, label in rows)


def by_class(heading, item):
    return "".join(
        heading.replace("LABEL", name) + lines(item, [row for row in ROWS if row[1] == name])
        for name in dict.fromkeys(LABELS)
    )


def jsonl(records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


def label_studio(labels, **others):
    return [
        {
            "id": i,
            "annotations": [
                {
                    "completed_by": 1,
                    "result": [{"value": {"choices": own}, "type": "choices"}],
                    "was_cancelled": False,
                }
            ],
            "data": {"text": text},
            "total_annotations": 1,
            "cancelled_annotations": 0,
            "project": 1,
            **{key: values[i % len(values)] for key, values in others.items()},
        }
        for i, (text, own) in enumerate(zip(TEXTS, labels, strict=True))
    ]


@pytest.mark.parametrize(
    "others", [{}, {"updated_by": [1, 2]}, {"comment_count": [0, 1], "ground_truth": [0, 0, 1]}]
)
@pytest.mark.parametrize("multi_label", [None, True, False])
def test_an_annotation_tools_own_columns_are_no_labels(others, multi_label, save):
    path = save(json.dumps(label_studio(zip(LABELS), **others)), "export.json")
    with pytest.raises(ValueError, match=r"'annotations\[\].result\[\].value.choices'.*--label"):
        read_examples(path, Reading(multi_label=multi_label))


@pytest.mark.parametrize(
    "path",
    [
        "annotations[0].result[0].value.choices",
        "annotations[0].result[0].value.choices[0]",
        "annotations.0.result.0.value.choices",
        "annotations[].result[].value.choices",
        "annotations.result.value.choices",
    ],
)
def test_the_label_can_be_inside_lists(path, read):
    assert read(json.dumps(label_studio(zip(LABELS))), label=path) == (TEXTS, LABELS)


def test_a_path_serves_for_training_and_is_remembered(save, tmp_path, capsys):
    path, run = save(json.dumps(label_studio(zip(LABELS))), "a.json"), str(tmp_path / "run")
    main(["train", str(path), "--label", "annotations[0].result[0].value.choices", "--out", run])
    assert list(jn.text.Classifier.load(run).classes) == ["billing", "outage", "praise"]
    main(["eval", run, str(path)])
    assert capsys.readouterr().err.count("label from column 'annotations[0].result[0]") == 2


def test_a_column_that_never_varies_is_no_label(read, save):
    with pytest.raises(ValueError, match="no column of labels"):
        read(jsonl({"text": text, "project": 1} for text in TEXTS))
    rows = [{"text": t, "multi_label": False, "annotation": c} for t, c in ROWS]
    with pytest.raises(ValueError, match="holds the label"):
        read(jsonl(rows))
    rows = [(t, 1, i % 2, i % 3 // 2) for i, t in enumerate(TEXTS)]
    found = read_examples(save(as_csv(rows, ("text", "live", "a", "b"))), Reading(multi_label=None))
    assert sorted(found.first_places) == ["a", "b"]


@pytest.mark.parametrize(
    "record",
    [
        lambda i, c: {"annotator": i % 2},
        lambda i, c: {"spans": [{"start": 0, "label": c}], "answer": ["accept", "ignore"][i % 2]},
        lambda i, c: {"accept": [c, "urgent"], "answer": ["accept", "ignore"][i % 2]},
        lambda i, c: {"queue": c, "is_urgent": i % 2, "is_closed": i % 3 // 2},
    ],
)
def test_a_column_about_the_row_is_not_taken_for_its_label(record, save):
    path = save(jsonl({"text": t} | record(i, c) for i, (t, c) in enumerate(ROWS)))
    with pytest.raises(ValueError, match="cannot tell which column holds the label"):
        read_examples(path, Reading(multi_label=None))


SEVERAL = [[label, "urgent"][: 1 + i % 2] for i, label in enumerate(LABELS)]


@pytest.mark.parametrize(
    "cell",
    [
        lambda own: json.dumps({"choices": own}),
        lambda own: json.dumps({"choices": own}) if own[1:] else own[0],
        lambda own: str({"choices": own}),
        lambda own: json.dumps([{"name": name} for name in own]),
        lambda own: str(own) if own[1:] else own[0],
        lambda own: str(tuple(own)),
        lambda own: str(set(own)),
        lambda own: "{" + ",".join(own) + "}",
    ],
)
def test_a_cell_that_wraps_its_labels(cell, save):
    path = save(as_csv(zip(TEXTS, map(cell, SEVERAL), strict=True)))
    assert read_examples(path, Reading(multi_label=None)).labels == SEVERAL


def test_a_key_that_holds_one_label_or_an_object_of_several(read):
    topics = [{"choices": own} if own[1:] else own[0] for own in SEVERAL]
    data = jsonl({"text": t, "topic": topic} for t, topic in zip(TEXTS, topics, strict=True))
    assert read(data, multi_label=True) == (TEXTS, SEVERAL)
    with pytest.raises(ValueError, match="line 2: expected one label, got several"):
        read(data)


@pytest.mark.parametrize(
    ("value", "path"),
    [
        (lambda c: json.dumps({"name": c, "score": 0.9}), "label.name"),
        (lambda c: json.dumps([{"start": 0, "labels": [c]}]), "label[].labels"),
        (lambda c: [[0, 5, c]], "label[0][2]"),
    ],
)
def test_a_structure_is_no_label_but_a_part_of_it_can_be(value, path, read):
    rows = [(text, value(label)) for text, label in ROWS]
    for data in as_csv(rows), jsonl({"text": text, "label": label} for text, label in rows):
        with pytest.raises(ValueError, match=r"expected a label, got the structure.*--label"):
            read(data)
        assert read(data, label=path) == (TEXTS, LABELS)


def test_labels_may_have_brackets(read):
    labels = ["(0, 5]", "[none]", "(other)", "(1, 2)"] * 2
    assert read(as_csv(zip(TEXTS, labels, strict=False)))[1] == labels


RASA = 'version: "3.1"\nnlu:\n' + by_class("- intent: LABEL\n  examples: |\n", "    - TEXT\n")
OTHER_FORMATS = [
    ("YAML", RASA),
    ("YAML", by_class("LABEL:\n", "  - hello, TEXT\n")),
    ("YAML", lines("- text: TEXT\n  label: LABEL\n")),
    ("YAML", lines("- {text: TEXT, label: LABEL}\n")),
    ("YAML", lines("text: TEXT\nlabel: LABEL\n---\n")),
    ("TOML", lines('[[examples]]\ntext = "TEXT"\nlabel = "LABEL"\n\n')),
    ("TOML", by_class("[LABEL]\nexamples = [\n", '  "TEXT",\n')),
    ("XML", "<rows>\n" + lines('  <row label="LABEL">hi, TEXT</row>\n') + "</rows>\n"),
    ("XML", "<table>\n" + lines("<tr>\n<td>TEXT</td>\n<td>LABEL</td>\n</tr>\n")),
    ("XML", ("<?xml version='1.0'?>\n" + lines("<a b='LABEL'>\nTEXT\n</a>\n")).encode("utf-16")),
    ("Markdown", by_class("## intent:LABEL\n", "- TEXT\n")),
    ("Markdown", "# Intents\n\n" + by_class("## LABEL\n\n", "* TEXT\n")),
    ("CoNLL", "Ann NNP B-PER\n, , O\nsaid VBD O\nin IN O\nLyon NNP B-LOC\n\n" * 9),
    ("SQL", lines("INSERT INTO tickets VALUES ('TEXT', 'LABEL');\n")),
    ("Python", lines("{'text': 'TEXT', 'label': 'LABEL'}\n")),
]


@pytest.mark.parametrize(("name", "data"), OTHER_FORMATS, ids=[name for name, _ in OTHER_FORMATS])
def test_another_format_is_refused_by_name(name, data, read):
    with pytest.raises(ValueError, match=f"data.txt looks like {name}.*give CSV"):
        read(data, "data.txt")
    assert read(data, "data.txt", label="first word")[0]


@pytest.mark.parametrize(
    ("data", "what"),
    [
        (lines("Q: TEXT\nA: LABEL\n\n"), "the names of a record's fields"),
        (lines("TY  - JOUR\nTI  - TEXT\nKW  - LABEL\n"), "the names of a record's fields"),
        (lines("said\tTEXT\nmeant\tLABEL\n"), "the names of a record's fields"),
        ("const a = [\n" + lines('{ t: "TEXT", c: "LABEL" },\n') + "];", "pieces of code"),
        (jsonl({"tokens": t.split(), "tags": list("OOBOOOBO")} for t in TEXTS), "a tag for each"),
    ],
    ids=["questions", "RIS", "tabs", "JavaScript", "tokens"],
)
def test_what_is_evidently_no_label_gets_a_question(data, what, read):
    with pytest.raises(ValueError, match=f"seems to hold {what}") as caught:
        read(data, "data.txt", multi_label=True)
    label = shlex.split(str(caught.value).rpartition("--label")[2])[0]
    assert len(read(data, "data.txt", label=label, multi_label=True)[0]) >= len(ROWS)


def test_a_text_inside_a_list_is_named_by_its_path(read):
    data = jsonl({"messages": [{"content": text}], "label": label} for text, label in ROWS)
    with pytest.raises(ValueError, match=r"holds the text.*'messages\[\].content'"):
        read(data)
    assert read(data, text="messages[0].content") == (TEXTS, LABELS)


def test_a_score_under_a_labels_name_is_no_label(read):
    with pytest.raises(ValueError, match="got the structure"):
        read(json.dumps([[text, {"cats": {label: 1.0}}] for text, label in ROWS]))


def test_texts_to_predict_are_refused_only_if_the_files_name_agrees(save):
    def texts(name, **options):
        return len(texts_in(save(RASA, name), **options))

    with pytest.raises(ValueError, match=r"looks like YAML.*--lines"):
        texts("nlu.yml")
    assert texts("nlu.yml", lines=True) == texts("nlu.txt") == RASA.count("\n")


@pytest.mark.parametrize(
    ("form", "text", "label"),
    [
        ("LABEL: TEXT\n", "TEXT", "LABEL:"),
        ("- TEXT\tLABEL\n", "- TEXT", "LABEL"),
        ("<html><p>TEXT</p></html>\tLABEL\n", "<html><p>TEXT</p></html>", "LABEL"),
        ("LABEL,Subject: TEXT\n", "Subject: TEXT", "LABEL"),
        ("# TEXT;LABEL\n", "# TEXT", "LABEL"),
        ("Subject: TEXT,LABEL\n", "Subject: TEXT", "LABEL"),
    ],
)
def test_rows_that_only_resemble_another_format(form, text, label, read):
    expected = [lines(part + "\n").splitlines() for part in (text, label)]
    assert list(read(lines(form), "data.txt")) == expected


def test_signs_as_labels(read):
    rows = [(text, "+-"[i % 2]) for i, text in enumerate(TEXTS)]
    assert read(lines("LABEL TEXT\n", rows), "data.txt") == columns_of(rows)


def test_the_rule_under_a_markdown_header_is_no_row(read):
    assert read("| text | label |\n|:---|---:|\n" + lines("| TEXT | LABEL |\n")) == (TEXTS, LABELS)


def test_a_few_commas_make_no_columns(read):
    with pytest.raises(ValueError, match="no column of labels: few lines have a ','"):
        read(lines("TEXT\n") + lines("TEXT, thanks\n", ROWS[:5]) + "ok, bye\n", "notes.txt")


FIRSTS = [f"a customer writes to us about thing {chr(97 + i % 10)}" for i in range(30)]


@pytest.mark.parametrize(
    "header",
    [
        ("sentence1", "sentence2", "label"),
        ("premise", "hypothesis", "label"),
        ("question", "sentence", "label"),
        ("query", "text", "label"),
        ("text_pair", "text", "label"),
        ("textA", "textB", "label"),
        ("Satz", "Folge", "label"),
        None,
    ],
)
def test_half_of_a_pair_is_not_dropped(header, read, save):
    data = as_csv(zip(FIRSTS, TEXTS, LABELS, strict=True), header, delimiter="\t")
    with pytest.raises(
        ValueError, match="holds text too; read the two as a pair with --pair"
    ) as caught:
        read(data, label=3)
    options = shlex.split(str(caught.value).partition("join them with")[2].partition(", or")[0])
    both = [f"{first} {second}" for first, second in zip(FIRSTS, TEXTS, strict=True)]
    assert read(data, text=options[1::2], label=3) == (both, LABELS)
    assert read(data, text=2, label=3) == (TEXTS, LABELS)
    assert read(data, pair=(1, 2), label=3) == ([*zip(FIRSTS, TEXTS, strict=True)], LABELS)


def test_an_answer_is_half_of_a_pair_only_where_the_label_says_yes_or_no(read):
    def data(labels):
        rows = zip(TEXTS, [f"we will see {text}" for text in TEXTS], labels, strict=True)
        return as_csv(rows, ("question", "answer", "label"))

    assert read(data(LABELS)) == (TEXTS, LABELS)
    with pytest.raises(ValueError, match="'answer' holds text too"):
        read(data([0, 1] * 15))


def test_a_subject_that_repeats_is_no_half_of_a_pair(read):
    rows = zip(FIRSTS, TEXTS, LABELS, strict=True)
    assert read(as_csv(rows, ("Betreff", "Inhalt", "Kategorie"))) == (TEXTS, LABELS)


@pytest.mark.parametrize("name", ["company", "Product Name", "Kunde"])
def test_a_long_name_is_no_half_of_a_pair(name, read):
    rows = [(f"Bank of {chr(65 + i % 12)}town and Sons", *row) for i, row in enumerate(ROWS)]
    assert read(as_csv(rows, (name, "details", "category"))) == (TEXTS, LABELS)


def test_a_column_that_tells_equal_texts_apart_is_not_dropped(read):
    aspects = [("food", "good"), ("service", "bad"), ("price", "good")]
    rows = [(text, *aspects[(i + j) % 3]) for i, text in enumerate(TEXTS) for j in (0, 1)]
    with pytest.raises(ValueError, match="'aspect' holds text too"):
        read(as_csv(rows, ("text", "aspect", "label")))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("subject", lambda i, c: ["Where is my order", "Please call me back"][i % 2]),
        ("status", lambda i, c: ["Open", "Rejected", "Waiting for the customer"][i % 3]),
        ("state", lambda i, c: ["completed", "pending", "cancelled"][i % 3]),
        ("answer", lambda i, c: f"we have looked into that for you, case {chr(97 + i)}"),
        ("answer", lambda i, c: "accept"),
        ("question", lambda i, c: "What could we do better?"),
        ("context", lambda i, c: f"this is about {c} and the like"),
        ("context", lambda i, c: ["web chat", "phone call"][i // 7 % 2]),
        ("claim", lambda i, c: ["water damage", "car theft"][i // 7 % 2]),
        ("events", lambda i, c: [{"author": "Ann Lee", "public": i % 2, "body": "we are on it"}]),
    ],
)
def test_an_ordinary_export_gets_no_question(name, value, read):
    rows = [
        {"id": i, "date": f"2024-01-{i % 9 + 10}", name: value(i, c), "body": t, "category": c}
        for i, (t, c) in enumerate(ROWS)
    ]
    assert read(jsonl(rows)) == (TEXTS, LABELS)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("answer", "accept", "reject"),
        ("answer", "accept", "ignore"),
        ("status", "Validated", "Discarded"),
        ("review", "approved", "rejected"),
        ("was_cancelled", False, True),
        ("is_correct", 1, 0),
    ],
)
def test_a_rejected_label_is_not_taken_as_true(name, good, bad, read, capsys):
    data = jsonl({"text": t, "label": c, name: good if i else bad} for i, (t, c) in enumerate(ROWS))
    for options in {}, {"text": "text", "label": "label"}:
        with pytest.raises(ValueError, match=f"line 1: column '{name}' says.*--rejected drop"):
            read(data, **options)
    assert read(data, rejected="drop") == (TEXTS[1:], LABELS[1:])
    assert "left out 1 row marked as rejected (line 1)" in capsys.readouterr().err
    assert read(data, rejected="keep") == (TEXTS, LABELS)
    assert len({*read(data, label=name)[1]}) == 2


def test_the_command_drops_rejected_rows(save, tmp_path, capsys):
    rows = [(*row, "reject" if i % 5 == 0 else "accept") for i, row in enumerate(ROWS)]
    path = save(as_csv(rows, ("text", "label", "answer")))
    command = ["train", str(path), "--out", str(tmp_path / "run")]
    assert "--rejected drop" in mistake(capsys, main, *command)
    main([*command, "--rejected", "drop"])
    assert json.loads((tmp_path / "run" / "metrics.json").read_text())["train_examples"] == 24
