"""What is wrong with a file is said, and no row goes missing unsaid."""

import gzip
import io
import json
import zipfile

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

import jaxnets as jn
from jaxnets._io import source
from tests.text.reading.support import as_csv, many

GOOD = as_csv(many(4))


def zipped(member):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(member, GOOD)
    return buffer.getvalue()


REFUSED = {
    "is empty": [b"", " \n\n", b"\xef\xbb\xbf", gzip.compress(b"")],
    "has no rows": ["text,label\n", "text,label\n,\n\n"],
    "no row with both": ["text,label\na b,\nc d,\n"],
    "no column of labels": ["one text\nanother text\n", json.dumps(["a b", "c d"], indent=1)],
    "line 6: a quote is never closed": [f'{GOOD}"open,a\nb,c\n'],
    "line 6: a quote is unclosed": [f'{GOOD}"open,a\n"b",c\n'],
    "line 6: expected 2 columns, got 3": [f"{GOOD}one, two,a\n"],
    "binary file": [np.random.default_rng(0).bytes(3000), bytes(range(8)) * 9, bytes(500)],
    "damaged workbook": [zipped("xl/workbook.xml")],
    "archive.*; give CSV": [zipped("data.csv"), b"\xfd7zXZ\0" + bytes(20)],
    "web page": ["<!DOCTYPE html><p>Sign in, please</p>"],
    "cut-off gzip": [gzip.compress(GOOD.encode())[:-9]],
    "line 5: not text in the encoding utf-16": [GOOD.encode("utf-16")[:-1]],
    "damaged Parquet": [b"PAR1\x15" + bytes(99)],
    "line 2: not valid JSON": [
        '{"text": "a", "label": 1}\n{"text": "b", \n',
        '[{"text": "a", "label": 1}\n{"text": "b", "label": 2}]',
        '[{"text": "a", "label": 1},\n{"text": "b", "label": 2}',
        '[{"text": "a", "label": 1}]\nmore',
        '{"text": "a", "label": 1}\n{"text": ' + "[" * 100_000,
    ],
    "several parts; choose one of 'a', 'b'": [json.dumps({k: [["a text", "x"]] for k in "ab"})],
    "line 2: expected one label, got several": [
        "__label__a one\n__label__a __label__b two\n",
        '{"text": "a", "label": "a"}\n{"text": "b", "label": ["a", "b"]}',
    ],
}


@pytest.mark.parametrize(
    ("message", "data"),
    [pytest.param(m, data, id=m) for m, files in REFUSED.items() for data in files],
)
def test_each_fault_has_its_own_message(message, data, read):
    with pytest.raises(ValueError, match=rf"data\.csv.*{message}"):
        read(data)


def test_a_folder(tmp_path):
    with pytest.raises(ValueError, match="is a folder"):
        jn.text.read(tmp_path)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_rows_left_out_are_counted_and_placed(end, read, capsys):
    lines = ["text,label", '"two', 'lines",a', ",a", "", "unlabelled", "kept,b", *["more, "] * 9]
    assert read(end.join(lines)) == (["two\nlines", "kept"], ["a", "b"])
    err = capsys.readouterr().err
    assert "left out 1 row without text (line 4)" in err
    assert "left out 1 row without text or label (line 5)" in err
    assert "left out 10 rows without a label (lines 6, 8, 9, 10, 11, ...)" in err
    assert "2 rows, 2 labels; text from column 'text', label from column 'label'" in err


def test_missing_values_in_json(read, capsys):
    items = '{"text": "a", "label": NaN}, {"label": 1}, null, {"text": "b", "label": true}'
    assert read(f"[{items}]") == (["b"], ["true"])
    assert "1 row without text (item 2)" in capsys.readouterr().err


def test_labels_that_differ_in_case_stay_apart_with_a_warning(read, capsys):
    assert read("text,label\na,Spam\nb,ham\nc,spam\n")[1] == ["Spam", "ham", "spam"]
    assert "line 4: the labels 'Spam' and 'spam' differ only in case" in capsys.readouterr().err


def test_rows_that_may_be_broken_are_mentioned(read, capsys):
    read('text,label,,\n"it broke,a\nswallowed,y\nit is 15",z\nlate, very late,b\na b,a\nc d,b\n')
    err = capsys.readouterr().err
    assert "lines 2 to 4: quotes make these one row" in err
    assert "1 row with cells past the last heading, perhaps from an unquoted text (line 5)" in err


@pytest.mark.parametrize(
    ("start", "filler", "place"),
    [
        (GOOD, "x", "line 6"),
        (f'{GOOD}"', "x\n", "line 6"),
        (GOOD, '"\n",', "line 6"),
        ("__label__a b\n", "x", "line 2"),
        ('{"text": "a", "label": 1}\n{"text": "', "x", "line 2"),
        ('[{"text": "a", "label": 1}, {"text": "', "x", "item 2"),
    ],
    ids=["line", "quote", "fields", "fasttext", "json lines", "json array"],
)
def test_the_limit_on_a_record(start, filler, place, read, monkeypatch):
    monkeypatch.setattr(source, "MOST_RECORD_BYTES", 2 << 20)
    with pytest.raises(ValueError, match=f"{place}: a record is over the limit of 2 MB"):
        read(start + filler * ((3 << 20) // len(filler)))


def test_that_limit_is_on_a_row_of_parquet_too(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxnets._io.binary.MOST_RECORD_BYTES", 1000)
    table = pyarrow.table({"text": ["a b", "c" * 2000], "label": ["x", "y"]})
    parquet.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="row 2: a record is over the limit"):
        jn.text.read(tmp_path / "a.parquet")


def test_that_limit_is_not_on_the_file(read, monkeypatch):
    monkeypatch.setattr(source, "MOST_RECORD_BYTES", 1 << 17)
    rows = many(10_000)
    for data in as_csv(rows), json.dumps(rows), "\n".join(map(json.dumps, rows)):
        assert len(read(data)[0]) == len(rows)


def test_bombs_are_refused_before_they_are_parsed(read, tmp_path):
    with pytest.raises(ValueError, match="expands to over 250 times"):
        read(gzip.compress(b'a,"b"x\n' * (1 << 20)) * 500)  # parsing would give another message
    texts = pyarrow.DictionaryArray.from_arrays(np.zeros(10**6, np.int32), ["x" * 100_000])
    table = pyarrow.table({"text": texts, "label": np.arange(10**6) % 2})
    parquet.write_table(table, tmp_path / "bomb.parquet", store_schema=False)
    with pytest.raises(ValueError, match="expands to over 250 times"):
        jn.text.read(tmp_path / "bomb.parquet")
