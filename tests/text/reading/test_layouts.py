"""The layouts in which data sets are published, beyond a table with a row for each text."""

import gzip
import json
import sys

import pytest

import jaxnets as jn
from jaxnets.cli import main
from tests.support import real_data
from tests.text.reading.support import as_csv, columns_of, many, workbook

ROWS = many(30)


@pytest.mark.parametrize(
    "rows",
    [
        [("a warm, funny film", "1"), ("dull from the start", "0"), ("slow , and too long", "0")],
        [("good , fun", "1"), ("bad , dull", "0"), ("slow , long", "0")],
        [("Where is it ?", "LOC:city"), ("Who , then ?", "HUM:ind"), ("And Rome ?", "LOC:city")],
        ROWS,
    ],
)
def test_the_first_word_is_the_label(rows, read, capsys):
    assert read("".join(f"{c} {text}\n" for text, c in rows), "train.txt") == columns_of(rows)
    assert "label from column 'first word'" in capsys.readouterr().err


def test_texts_that_merely_begin_alike_have_no_label(read):
    lines = "the bill is in the post\nthe app is a mess\na note on the app\na refund\n" * 6
    with pytest.raises(ValueError, match="no column of labels"):
        read(lines, "texts.txt")
    assert read(lines, "texts.txt", label="first word")[1][:3] == ["the", "the", "a"]
    orders = [("1 apple please", "order"), ("1 is broken", "fault"), ("1 more", "order")]
    assert read(as_csv(orders, None)) == columns_of(orders)


def test_apostrophes_as_quotes_and_as_text(read):
    found = read("Sport;'Ein Tor; dann \"Schluss\"'\nWeb;Ein neues Telefon\n")
    assert found == (['Ein Tor; dann "Schluss"', "Ein neues Telefon"], ["Sport", "Web"])
    rows = [("'Hello'", "a"), ("'tis late, too", "b"), ("the users'", "a"), ("it's", "b")]
    assert read(as_csv(rows)) == columns_of(rows)


def test_spills_into_unnamed_columns(read, capsys):
    rows = [(c, text, "", "", "") for text, c in many(300)]
    for i in 7, 150, 290:
        rows[i] = (*rows[i][:2], f" and then a much longer piece, number {i}, of that text", "", "")
    assert read(as_csv(rows, ("v1", "v2", "", "", ""))) == columns_of(many(300))
    assert "3 rows with cells past the last heading" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("lines", "labels"),
    [
        ("__label__bill,refund me now\n__label__ship,it is late\n", ["bill", "ship"]),
        ("__label__bill; refund me now\n__label__ship; it is late\n", ["bill", "ship"]),
        ("__label__my bill\trefund me now\n__label__ship\tit is late\n", ["my bill", "ship"]),
    ],
)
def test_where_fasttexts_label_ends(lines, labels, read):
    assert read(lines, "train.txt") == (["refund me now", "it is late"], labels)


def test_some_of_fasttexts_labels_have_a_space_before_their_comma(read):
    lines = "__label__a,one\n__label__my bill,two, too\n__label__a,three\n"
    assert read(lines, "train.txt") == (["one", "two, too", "three"], ["a", "my bill", "a"])


def test_a_tab_within_fasttexts_text_ends_no_label(read):
    lines = "".join(f"__label__{c} title{i}\t{text}\n" for i, (text, c) in enumerate(ROWS))
    assert read(lines, "train.txt")[1] == columns_of(ROWS)[1]


def test_a_rare_comma_in_fasttexts_label_gets_a_warning(read, capsys):
    read("__label__a one\n__label__b two\n__label__a,three four\n", "train.txt")
    assert "in '__label__a,', the label ends at a space" in capsys.readouterr().err


def test_a_part_is_announced_and_can_be_named(save, capsys):
    other = many(6, "xy")
    files = {
        "a.json": json.dumps({"val": other, "train": ROWS}),
        "a.xlsx": workbook(Notes=[], val=other, train=ROWS),
    }
    for name, content in files.items():
        path = save(content, name)
        assert jn.text.read(path) == columns_of(ROWS)
        assert "reading 'train'" in capsys.readouterr().err
        assert jn.text.read(f"{path}::val") == columns_of(other)
        with pytest.raises(ValueError, match=r"no part 'dev'; choose one of .*'val'"):
            jn.text.read(f"{path}::dev")


def test_json_with_a_list_of_texts_for_each_class(read):
    classes = {c: [text for text, label in ROWS if label == c] for _, c in ROWS}
    for whole in classes, {"train": classes, "test": classes}:
        assert read(json.dumps(whole), "a.json") == columns_of(ROWS)


def test_several_texts_in_one_cell_are_mentioned(read, capsys):
    read(json.dumps({"intents": [{"tag": c, "patterns": ["a b", "c d e"]} for c in "xy"]}))
    assert "2 rows whose text is a list of texts" in capsys.readouterr().err


def test_a_workbooks_numbers_and_its_extra(read, monkeypatch):
    data = workbook(a=[("text", "label"), (404, 1), ("line_x000D_\nend", 1.0), ("a b", True)])
    assert read(data, "a.xlsx") == (["404", "line\nend", "a b"], ["1", "1", "true"])
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ValueError, match="extra `xlsx`: pip install openpyxl"):
        read(data, "a.xlsx")


def write_classes(folder, rows):
    for i, (text, label) in enumerate(rows):
        (folder / label).mkdir(parents=True, exist_ok=True)
        (folder / label / f"{i:03}.txt").write_text(f"{text}\r\n")


def test_a_folder_for_each_class(tmp_path, capsys):
    write_classes(tmp_path / "train", ROWS)
    write_classes(tmp_path / "test", ROWS[::2])
    for clutter in "billing/.DS_Store", "outage/Thumbs.db", "README", "praise/empty.txt":
        (tmp_path / "train" / clutter).write_bytes(bytes(0 if "empty" in clutter else 99))
    assert jn.text.read(tmp_path) == jn.text.read(tmp_path / "train") == columns_of(ROWS)
    err = capsys.readouterr().err
    assert "1 row without text (file praise/empty.txt)" in err
    assert "in no class's folder, such as README" in err
    assert jn.text.read(f"{tmp_path}::test") == columns_of(ROWS[::2])


def test_splits_have_folders_in_them_and_a_class_called_train_has_none(tmp_path):
    vehicles = many(6, ("bus", "train"))
    write_classes(tmp_path / "news-train", vehicles)
    write_classes(tmp_path / "news-test", vehicles[::3])
    assert jn.text.read(tmp_path) == jn.text.read(tmp_path / "news-train") == columns_of(vehicles)


def test_texts_and_labels_in_two_files(save, capsys):
    texts = save('one, "two\n\n{"three"}\n__label__four\n\n\n', "text.csv")
    labels = save(gzip.compress("a\r\nb\r\nb\r\né".encode("utf-8-sig")), "labels")
    expected = ['one, "two', '{"three"}', "__label__four"], ["a", "b", "é"]
    assert jn.text.read(texts, label_file=labels) == expected
    assert "1 row without text (line 2)" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"text\.csv has 4 lines and .*labels has 3"):
        jn.text.read(texts, label_file=save("a\nb\nb\n", "labels"))


@pytest.mark.slow
def test_the_commands_follow_these_layouts(save, tmp_path, capsys):
    def trained(name, *arguments):
        main(["train", *map(str, arguments), "--out", str(tmp_path / name)])
        return json.loads((tmp_path / name / "metrics.json").read_text())

    texts, labels = (save("\n".join(c), f"{i}.txt") for i, c in enumerate(columns_of(ROWS)))
    options = "--label-file", labels, "--test", texts, "--test-label-file", labels
    assert trained("two", texts, *options)["test_examples"] == 30
    splits = save(json.dumps({"train": ROWS, "test": ROWS[::3]}), "splits.json")
    assert trained("json", splits, "--test", splits)["test_examples"] == 10

    first = save("".join(f"{c} {text}\n" for text, c in ROWS), "first.txt")
    trained("first", first)
    capsys.readouterr()
    answers = []
    for file in first, texts:  # the label is no part of a text to predict from
        main(["predict", str(tmp_path / "first"), "--input", str(file)])
        answers.append(capsys.readouterr().out)
    assert answers[0] == answers[1]


@pytest.mark.parametrize(
    ("task", "written"),
    [
        ("sst2", lambda rows: "".join(f"{c} {text}\n" for text, c in rows)),
        ("trec50", lambda rows: "".join(f"{c} {text}\n" for text, c in rows).encode("cp1252")),
        ("gnad", lambda rows: as_csv([r[::-1] for r in rows], None, delimiter=";", quotechar="'")),
        ("clinc150", lambda rows: "".join(f"{c} {text}\n" for text, c in rows)),
        ("clinc150", lambda rows: json.dumps({"oos_val": [], "train": rows}, indent=2)),
    ],
)
def test_real_sets_laid_out_as_their_authors_publish_them(task, written, read):
    expected = jn.text.read(real_data("tasks") / task / "train.jsonl.gz")
    rows = list(zip(*expected, strict=True))
    for some in rows, rows[:: len(rows) // 400]:
        assert read(written(some), "train") == columns_of(some)


def test_one_json_object_with_a_text_is_one_row(read):
    row = {"body": "a b", "label": "x", "entities": [{"start": 0}]}
    assert read(json.dumps(row), "a.jsonl") == (["a b"], ["x"])
