"""However the same rows are saved, they read the same."""

import csv
import gzip
import json
import sys
import unicodedata

import pandas
import pyarrow
import pytest
from pyarrow import parquet

import jaxnets as jn
from tests.text.reading.support import EXPECTED, TICKETS, as_csv, columns_of, many, workbook

CLEAN = as_csv(TICKETS)
OBJECTS = [{"text": text, "label": label} for text, label in TICKETS]
JSONL = "".join(f"{json.dumps(each)}\n" for each in OBJECTS)
SAVED = {
    "clean": CLEAN,
    "no header": as_csv(TICKETS, None),
    "semicolons": as_csv(TICKETS, delimiter=";"),
    "tabs": as_csv(TICKETS, delimiter="\t"),
    "pipes": as_csv(TICKETS, delimiter="|"),
    "all quoted": as_csv(TICKETS, quoting=csv.QUOTE_ALL),
    "backslashes": as_csv(TICKETS, quoting=csv.QUOTE_ALL, doublequote=False, escapechar="\\"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "decomposed": unicodedata.normalize("NFD", CLEAN),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "cp1252", "utf-32")},
    **{name: CLEAN.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be")},
    "spaces": as_csv([(f" {t}\xa0", f"  {c} ") for t, c in TICKETS], (" TEXT ", "Label ")),
    "swapped": as_csv([row[::-1] for row in TICKETS], ("label", "text")),
    "empty columns": as_csv([(*row, "", "") for row in TICKETS], ("text", "label", "", "")),
    "empty rows": as_csv([r for row in TICKETS for r in (row, (), ("", ""), (" ",))]),
    "titles": f"Tickets, all teams\nExported,2024-01-31\n\n{CLEAN}",
    "a title that is a known name": f"Comments\n{CLEAN}",
    "excel's hint": "sep=;\n" + as_csv(TICKETS, delimiter=";"),
    "joined": as_csv(TICKETS[:3]) + as_csv(TICKETS[3:]),
    "joined with marks": "".join(f"\ufeff{as_csv(part)}" for part in (TICKETS[:3], TICKETS[3:])),
    "an index": as_csv([(i, *row) for i, row in enumerate(TICKETS)], ("", "text", "label")),
    "pandas' header": as_csv(TICKETS, (0, 1)),
    "json lines": JSONL,
    "json lines, crlf, utf-16": JSONL.replace("\n", "\r\n").encode("utf-16"),
    "json array": json.dumps(OBJECTS),
    "json array, indented": json.dumps(OBJECTS, indent=2, ensure_ascii=False),
    "json pairs": json.dumps(TICKETS),
    "json pairs, by line": "\n".join(map(json.dumps, TICKETS)),
    "json rows under a header": json.dumps([("text", "label"), *TICKETS]),
    "r's row numbers": as_csv([(i, *row) for i, row in enumerate(TICKETS)], delimiter="\t"),
    "single quotes": as_csv(TICKETS, delimiter=";", quotechar="'"),
    "single quotes around all": as_csv(TICKETS, quotechar="'", quoting=csv.QUOTE_ALL),
    "single quotes, escaped and spaced": "".join(
        "'{}', '{}'\n".format(*(cell.replace("\\", "\\\\").replace("'", "\\'") for cell in row))
        for row in TICKETS
    ),
    "json columns of other names, in a split": json.dumps(
        {part: dict(zip("XY", EXPECTED, strict=True)) for part in ("testing", "training")}
    ),
    "json under a key": json.dumps({"name": "tickets", "version": 2, "data": OBJECTS}, indent=1),
    "json splits": json.dumps({"val": TICKETS[:1], "train": TICKETS, "test": TICKETS[:2]}),
    "json columns": json.dumps(dict(zip(("text", "label"), EXPECTED, strict=True))),
    **{
        f"pandas' json, {orient}": pandas.DataFrame(OBJECTS).to_json(orient=orient)
        for orient in ("columns", "split", "table", "index")
    },
    "xlsx": workbook(Tickets=[("text", "label"), *TICKETS]),
    "xlsx, no header": workbook(Tickets=TICKETS),
    "xlsx, titled and indented, after an empty sheet": workbook(
        Empty=[],
        Tickets=[["All tickets"], [], *((None, *row) for row in [("text", "label"), *TICKETS])],
        Other=many(),
    ),
    "json, nested": json.dumps([{"data": {"text": t}, "labels": [c]} for t, c in TICKETS]),
}


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("name", ["data.csv", "data"])
@pytest.mark.parametrize("data", SAVED.values(), ids=SAVED)
def test_ways_of_saving_the_same_rows(data, name, zipped, read):
    data = data.encode() if isinstance(data, str) else data
    assert read(gzip.compress(data) if zipped else data, name) == EXPECTED


def test_fasttext_has_its_label_anywhere(read):
    lines = "__label__a one, two\r\nthree; __label__b four\n\n__label__a\tx__label__y\n"
    assert read(lines, "train.txt") == (["one, two", "three; four", "x__label__y"], list("aba"))


def test_a_table_may_have_fasttexts_labels(read):
    assert read("__label__a,one two\n__label__b,three four\n")[0] == ["one two", "three four"]


def test_tabs_without_quoting(read):
    for texts in (['"Hi" she said', "a b", "c d"], ['"It opens here', "a b", 'ends here"']):
        rows = list(zip("xyx", texts, strict=True))
        assert read("".join(f"{c}\t{t}\n" for c, t in rows), "sms.tsv") == (texts, list("xyx"))


def test_parquet(tmp_path, monkeypatch):
    rows = [*many(600), ("no label", None), (None, "praise")]
    texts, labels = columns_of(rows)
    table = pyarrow.table({"Body": texts, "y": pyarrow.array(labels).dictionary_encode()})
    parquet.write_table(table, path := tmp_path / "data.parquet", row_group_size=250)
    assert jn.text.read(path) == columns_of(rows[:-2])
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ValueError, match="pip install pyarrow"):
        jn.text.read(path)


@pytest.mark.parametrize(
    "data",
    [
        "text,label\na b,1\nc d,1.0\ne f, 1.00\ng h,1.5\ni j,007\n",
        "text;label\na b;1\nc d;1,0\ne f;1,00\ng h;1.5\ni j;007\n",
        json.dumps([{"text": "a b", "label": c} for c in (1, 1.0, "1", 1.5, "007")]),
    ],
)
def test_one_and_one_point_zero_are_one_label(data, read):
    assert read(data)[1] == ["1", "1", "1", "1.5", "007"]


@pytest.mark.parametrize("form", [as_csv, lambda rows: as_csv(rows, None), json.dumps])
@pytest.mark.parametrize("place", [0, 4])
def test_a_field_may_be_very_long(form, place, read):
    rows, limit = many(6), csv.field_size_limit()
    rows[place] = 'some "words", and\nmore' * 100_000, "billing"
    assert read(form(rows)) == columns_of(rows)
    assert csv.field_size_limit() == limit
