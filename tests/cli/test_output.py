"""`jaxnets predict --output`, `--min-confidence` and `--explain`."""

import csv
import datetime
import decimal
import json
import os
import tracemalloc
from pathlib import Path

import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

import jaxnets as jn
from jaxnets._io import tables
from jaxnets.cli import _predict, main
from tests.support import FIXTURES, mistake
from tests.text.reading.support import as_csv, workbook

RUN = FIXTURES / "run_v2"
HEADER = ["id", " my  note", "text", "predicted"]
ROWS = [
    ["007", " spaced, with a comma ", "The team won\r\nthe cup", "x"],
    ["-1.5", 'a "quote"', "Oil prices rise as shares fall", ""],
    ["NA", "café \x01 _x0041_", "", "y"],
]
FORMATS = ["csv", "tsv", "jsonl", "xlsx", "parquet"]


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_predict, "_MOST_RECORDS", 2)


def read(name):
    """The header and the rows, by each format's own library."""
    if name.endswith("xlsx"):
        unescape, rows = openpyxl.utils.escape.unescape, openpyxl.load_workbook(name).active.values
        return [[unescape(cell) if type(cell) is str else cell for cell in row] for row in rows]
    if name.endswith("sv"):
        with Path(name).open(encoding="utf-8", newline="") as file:
            return list(csv.reader(file, delimiter="," if name.endswith("csv") else "\t"))
    lines = [] if name.endswith("parquet") else Path(name).read_bytes().splitlines()
    records = list(map(json.loads, lines)) or parquet.read_table(name).to_pylist()
    return [list(records[0]), *(list(record.values()) for record in records)]


def predict(data, source, suffix, *flags, run=RUN):
    if data is not None:
        Path(source).write_bytes(data.encode() if isinstance(data, str) else data)
    main(["predict", str(run), "--input", source, "--output", f"out.{suffix}", *flags])
    return read(f"out.{suffix}")


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("source", ["a.csv", "semicolons.csv", "a.jsonl", "a.json", "a.parquet"])
def test_the_rows_come_back_unchanged_with_their_answers(source, suffix, capsys):
    records = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
    parquet.write_table(pa.Table.from_pylist(records), "a.parquet")
    data = {
        "a.csv": as_csv(ROWS, HEADER, lineterminator="\r\n"),
        "semicolons.csv": as_csv(ROWS, HEADER, delimiter=";", quoting=1).encode("utf-16"),
        "a.jsonl": "".join(f"{json.dumps(record)}\n" for record in records),
        "a.json": json.dumps(records, indent=2),
    }.get(source)
    header, *rows = predict(data, source, suffix)
    assert header == [*HEADER, "predicted_2", "confidence"]
    assert [[cell or "" for cell in row[:4]] for row in rows] == ROWS
    classifier, texts = jn.text.Classifier.load(RUN), [row[2] for row in ROWS]
    assert [row[4] for row in rows] == classifier.predict(texts)
    expected = classifier.probabilities(texts).max(1)
    assert [float(row[5]) for row in rows] == pytest.approx(expected, abs=1e-6)
    out, err = capsys.readouterr()
    assert (out, f"Wrote 3 rows to out.{suffix}, with predicted_2, confidence" in err) == ("", True)


def test_a_workbooks_values_keep_their_types():
    day = datetime.datetime(2024, 1, 31, 9, 30)
    rows = [["text", 2024, None, "when"], ["oil", 7, True, day], ["cup", 2.5, "007", None]]
    assert [row[:4] for row in predict(workbook(inbox=rows), "a.xlsx", "xlsx")] == rows
    header, first, _ = predict(None, "a.xlsx", "parquet")
    assert (header[:4], first[:4]) == (["text", "2024", "3", "when"], ["oil", 7, "true", day])


def test_parquet_keeps_its_schema():
    table = pa.table(
        {
            "text": pa.array(["oil", None, "cup"]).dictionary_encode(),
            "small": pa.array([None, None, 3], pa.int8()),
            "price": pa.array([decimal.Decimal("1.10")] * 3, pa.decimal128(9, 2)),
            "at": pa.array([1, 2, 3], pa.timestamp("ms", "Asia/Tokyo")),
            "nested": pa.array([{"a": [b"\xff"]}] * 3),
        }
    )
    parquet.write_table(table, "a.parquet")
    predict(None, "a.parquet", "parquet", "--text", "text")
    assert parquet.read_table("out.parquet").select(range(5)).to_pylist() == table.to_pylist()
    assert parquet.read_schema("out.parquet").types[:5] == parquet.read_schema("a.parquet").types
    assert predict(None, "a.parquet", "xlsx", "--text", "text")[1][2:4] == [
        1.1,
        "1970-01-01 09:00:00.001000+09:00",
    ]


def test_json_keeps_its_nesting_its_digits_and_a_key_that_comes_late(monkeypatch):
    monkeypatch.setattr("jaxnets.text._reading.table.SAMPLE_ROWS", 2)
    lines = ['{"text": "oil", "n": 1.10, "id": 12345678901234567890123, "a": {"b": [1, null]}}'] * 3
    lines += ['{"text": "cup", "n": 2, "id": "x", "late": true}']
    predict("\n".join(lines) + "\n\n", "a.jsonl", "jsonl")
    written = Path("out.jsonl").read_text().splitlines()
    assert [line.partition(', "predicted"')[0] + "}" for line in written] == lines
    header, first, *_, last = predict(None, "a.jsonl", "parquet")
    assert header[:5] == ["text", "n", "id", "a", "late"]
    assert first[1:5] == [1.1, "12345678901234567890123", {"b": [1, None]}, None]
    assert last[1:5] == [2, "x", None, True]
    assert predict(None, "a.jsonl", "csv")[1][1:4] == [
        "1.10",
        "12345678901234567890123",
        '{"b": [1, null]}',
    ]


def test_a_formula_stays_text_in_a_spreadsheet(capsys):
    texts = ["=1+1", "+49 30 123", "@SUM(A1)", "\t=cmd|' /C calc'!A0", "#N/A", "-3"]
    rows = predict(as_csv([[text, "a"] for text in texts], ["text", "=A1"]), "a.csv", "csv")
    assert [row[0] for row in rows[1:]] == [*(f"'{text}" for text in texts[:4]), *texts[4:]]
    assert rows[0][1] == "'=A1"
    assert "an apostrophe now begins 5 of the cells" in capsys.readouterr().err
    assert [row[0] for row in predict(None, "a.csv", "xlsx")[1:]] == texts
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert {cell.data_type for row in sheet["A:B"] for cell in row} == {"s"}


@pytest.mark.parametrize(
    ("data", "source", "expected"),
    [
        ("oil rises\r\n\r\nthe cup\r\n", "a.txt", [["text"], ["oil rises"], [""], ["the cup"]]),
        ("1,oil rises\n\n2,the cup\n", "a.csv", [["1", "oil rises"], [], ["2", "the cup"]]),
        ("id,text\n1\n", "a.csv", [["id", "text"], ["1", ""]]),
        ("id,text\n", "a.csv", [["id", "text"]]),
        (
            '"text","x"\n"1","oil","a"\n"2","cup","b"\n',
            "r.csv",
            [["", "text", "x"], ["1", "oil", "a"], ["2", "cup", "b"]],
        ),
        ('["oil rises", "the cup"]', "a.json", [["text"], ["oil rises"], ["the cup"]]),
    ],
)
def test_files_of_other_shapes(data, source, expected):
    assert [row[:-2] for row in predict(data, source, "csv")] == expected


@pytest.mark.parametrize("suffix", FORMATS)
def test_the_file_appears_whole_or_not_at_all(suffix, capsys, monkeypatch):
    monkeypatch.setattr("jaxnets.text._reading.table.SAMPLE_ROWS", 2)
    Path("a.csv").write_text("id,text\n" + "1,oil\n" * 9 + "1,oil,too many\n")
    (output := Path(f"out.{suffix}")).write_text("earlier")
    with pytest.raises(SystemExit, match="2"):
        main(["predict", str(RUN), "--input", "a.csv", "--output", output.name])
    assert "line 11" in capsys.readouterr().err
    assert (output.read_text(), len(list(Path().iterdir()))) == ("earlier", 2)


def test_the_input_is_never_replaced(capsys, monkeypatch):
    Path("a.xlsx").write_bytes(workbook(inbox=[["text"], ["oil"]]))
    Path("soft.xlsx").symlink_to("a.xlsx")
    os.link("a.xlsx", "hard.xlsx")
    with Path("a.xlsx").open() as redirected:
        monkeypatch.setattr("sys.stdin", redirected)
        for source, target in [
            ("a.xlsx::inbox", "./a.xlsx"),
            ("a.xlsx", "soft.xlsx"),
            ("a.xlsx", "hard.xlsx"),
            ("-", "a.xlsx"),
        ]:
            command = "predict", RUN, "--input", source, "--output", target
            assert "would replace the input" in mistake(capsys, main, *command)


def test_what_a_sheet_cannot_hold_is_refused(capsys, monkeypatch):
    command = "predict", RUN, "--output", "out.xlsx"
    assert "row 3: a cell has room for 32,767" in mistake(
        capsys, main, *command, "a", "a " * 20_000
    )
    monkeypatch.setattr(tables, "_EXCEL_ROWS", 3)
    assert "room for 2 rows" in mistake(capsys, main, *command, "a", "b", "c")
    assert not list(Path().iterdir())


def test_unsure_texts_have_no_label_in_any_form(capsys):
    classifier, texts = jn.text.Classifier.load(RUN), ["The team won the cup", "said", "ŧŧŧŧ"]
    least = float(classifier.probabilities(texts)[:2].max(1).mean())
    expected, flags = (
        classifier.predict(texts, min_confidence=least),
        ["--min-confidence", str(least)],
    )
    assert expected == ["Sports", None, None]
    for suffix in FORMATS:
        assert [
            row[1] or None for row in predict("\n".join(texts), "a.txt", suffix, *flags)[1:]
        ] == expected
    assert "Left 2 of 3 texts unlabelled" in capsys.readouterr().err
    main(["predict", str(RUN), *texts, *flags])
    assert [
        line.split("\t")[0] or None for line in capsys.readouterr().out.splitlines()
    ] == expected
    main(["predict", str(RUN), *texts, *flags, "--json", "--top", "2"])
    found = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [(own["row"], own["label"], own["labels"] and len(own["labels"])) for own in found] == [
        (1, "Sports", 2),
        (2, None, None),
        (3, None, None),
    ]


def test_reasons_and_lists_of_labels(capsys):
    classifier, text = jn.text.Classifier.load(RUN), "The team won the cup final today"
    reasons = classifier.explain(text)[:5]
    main(["predict", str(RUN), text, "--explain", "--json"])
    found = json.loads(capsys.readouterr().out)["explanation"]
    assert found == [[piece, pytest.approx(share, 1e-5)] for piece, share in reasons]
    main(["predict", str(RUN), text, "--explain"])
    shown = capsys.readouterr().out.rstrip().split("\t")[2]
    assert shown.startswith(f'"{reasons[0][0]}" +{reasons[0][1]:.3g}, "')
    header, row = predict(text, "a.txt", "parquet", "--explain", "--top", "2")
    assert header == ["text", "predicted", "confidence", "probabilities", "explanation"]
    assert ([row[1]], row[2], row[4]) == (classifier.predict([text], top=2), row[3][0], shown)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_memory_does_not_grow_with_the_rows(suffix, monkeypatch):
    monkeypatch.setattr(_predict, "_MOST_RECORDS", 500)

    def peak(rows):
        Path("a.csv").write_text(
            as_csv([(i, f"oil {i} " * 30) for i in range(rows)], ("id", "text"))
        )
        tracemalloc.start()
        try:
            main(["predict", str(RUN), "--input", "a.csv", "--output", f"out.{suffix}"])
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(24_000) < 1.2 * peak(8000)
