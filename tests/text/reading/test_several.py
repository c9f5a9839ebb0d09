"""Several labels to a text, as files have them."""

import json

import pytest

import jaxnets as jn
from jaxnets.text._reading import Reading, read_examples
from tests.text.reading.support import as_csv
from tests.text.test_tasks import TOPICS, tickets

TEXTS, LABELS = tickets(30)
ROWS = list(zip(TEXTS, LABELS, strict=True))


def cells(spelt, **dialect):
    return as_csv([(text, spelt(own)) for text, own in ROWS], **dialect)


def marks(own, between):
    return between.join(f"__label__{name}" for name in own)


def flags(yes, no):
    rows = [
        (i, t, *(yes if n in own else no for n in sorted(TOPICS)))
        for i, (t, own) in enumerate(ROWS)
    ]
    return as_csv(rows, ("id", "comment_text", *sorted(TOPICS)))


FILES = {
    "commas.csv": cells(",".join),
    "spaced.csv": cells(", ".join, delimiter=";"),
    "semicolons.csv": cells(";".join),
    "bars.tsv": cells("|".join, delimiter="\t"),
    "doccano.csv": cells("#".join),
    "words.csv": cells(" ".join),
    "python.csv": cells(str),
    "json.csv": cells(json.dumps),
    "numpy.csv": cells(lambda own: str(own).replace(",", "")),
    "marks.csv": cells(lambda own: marks(own, ",")),
    "fasttext.txt": "".join(f"{marks(own, ' ')} {text}\n" for text, own in ROWS),
    "joined.txt": "".join(f"{marks(own, ',')} {text}\n" for text, own in ROWS),
    "lists.jsonl": "\n".join(json.dumps({"id": t[:7], "text": t, "x": own}) for t, own in ROWS),
    "digits.csv": flags(1, 0),
    "floats.csv": flags("1.00E+00", ""),
    "truths.csv": flags("TRUE", "FALSE"),
}


def recognised(tmp_path, content, name="a.csv"):
    (tmp_path / name).write_text(content, "utf-8")
    return read_examples(tmp_path / name, Reading(multi_label=None))


@pytest.mark.parametrize("name", FILES)
def test_every_layout_is_recognised_and_announced(name, tmp_path, capsys):
    found = recognised(tmp_path, FILES[name], name)
    assert (found.texts, found.labels) == (TEXTS, LABELS)
    assert "several to a text (1.5 on average" in capsys.readouterr().err
    assert jn.text.read(tmp_path / name, multi_label=True) == (TEXTS, LABELS)


def test_numbers_with_commas_between(tmp_path):
    content = "so glad for you\t17\nthanks a lot\t15\nthanks, so glad\t15,17\nnice, thanks\t15,0\n"
    assert recognised(tmp_path, content, "a.tsv").labels == [
        ["17"],
        ["15"],
        ["15", "17"],
        ["15", "0"],
    ]


@pytest.mark.parametrize(
    "labels",
    [
        ["Arts, Culture", "Sport", "Food, Drink"],
        ["Portland, OR", "Salem, OR", "Portland, ME", "Bangor, ME"],
        ["very good", "good", "bad", "very bad"],
        ["lost card", "card fee", "top up", "fee due"],
        ["news|world", "news|local", "news", "sport|tennis"],
        ["C", "C#", "F#", "Java"],
        ["#bug", "#idea", "bug"],
        ["FOOD#QUALITY", "FOOD#PRICES", "DRINKS#QUALITY", "SERVICE#GENERAL"],
        ["1", "1,5", "2", "2,5", "5"],
        ["0", "0,167", "0,333", "1"],
        ["1", "1,1", "1,2", "2", "2,1"],
        ["['a']", "['b']"],
    ],
)
def test_one_label_that_has_a_separator_in_it(labels, tmp_path):
    found = recognised(tmp_path, as_csv([(f"some text {i}", c) for i, c in enumerate(labels * 4)]))
    assert found.labels == labels * 4


def test_one_flag_in_each_row_is_one_label(tmp_path):
    rows = [(f"some text {i}", i % 2, 1 - i % 2) for i in range(8)]
    assert recognised(tmp_path, as_csv(rows, ("text", "a", "b"))).labels == ["b", "a"] * 4


def test_an_empty_list_is_kept_and_an_empty_cell_is_not(tmp_path):
    for none in "[]", '"[]"':
        some = json.dumps(["a", "é, b"]) if none == "[]" else json.dumps(json.dumps(["a", "é, b"]))
        lines = [f'{{"text": "t", "label": {own}}}' for own in (some, none, "null")]
        assert recognised(tmp_path, "\n".join(lines), "a.jsonl").labels == [["a", "é, b"], []]


def test_read_still_gives_one_class_unless_it_is_asked(tmp_path, capsys):
    (path := tmp_path / "a.csv").write_text(FILES["commas.csv"])
    assert jn.text.read(path)[1] == list(map(",".join, LABELS))
    assert "looks like a list, but counts as one class" in capsys.readouterr().err
    path.write_text(cells("+".join))
    assert jn.text.read(path, multi_label=True, separator="+")[1] == LABELS
    path.write_text(flags(1, 0))
    found = jn.text.read(path, label=["ship", "bill"], multi_label=True)[1]
    assert list(map(set, found)) == [{*own} - {"login"} for own in LABELS]
    with pytest.raises(ValueError, match="line 4: expected 0 or 1 in column 'id', got '2'"):
        jn.text.read(path, label=["ship", "id"], multi_label=True)


def test_a_stray_cell_does_not_lose_a_column_of_flags(tmp_path):
    with pytest.raises(ValueError, match="line 2: expected 0 or 1 in column 'bill', got 'n/a'"):
        recognised(tmp_path, flags(1, 0).replace("locked,0", "locked,n/a", 1))
