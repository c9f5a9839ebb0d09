import copy
import gzip
import io
import json
import re
import sys
import tracemalloc

import numpy as np
import pandas
import pyarrow
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxnets as jn
from jaxnets import cli
from jaxnets.cli import _numeric_table as tables
from jaxnets.cli import _rows as rows
from tests.interop.fortran.support import (
    X,
    netcdf_answer,
    rrtmgp,
    run,
    two_layers,
    write_netcdf,
)
from tests.layers.support import normal, random_params
from tests.support import FIXTURES, mistake
from tests.support import run as run_process
from tests.text.reading.support import workbook

Y = two_layers(X, "softsign")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.txt").write_text(rrtmgp())
    np.save("rows.npy", X)
    return tmp_path


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(rows, "_VALUES", 12)
    monkeypatch.setattr(tables, "_CELLS", 15)


def predict(capsys, *options, model="model.txt", source="rows.npy"):
    cli.main(["predict", model, "--input", source, *options])
    return capsys.readouterr().out


def numbers(text):
    return np.array([line.split(",") for line in text.splitlines()], np.float64)


def table(delimiter=",", form="{}"):
    return "".join(delimiter.join(map(form.format, row)) + "\n" for row in X.tolist())


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def write(folder, content):
    (folder / "rows").write_bytes(content.encode() if isinstance(content, str) else content)
    return "rows"


def save(model):
    jn.save("saved", *(saved := jn.Checkpoint(model, random_params(model))))
    return saved


INPUTS = {
    "npy": npy(X),
    "big-endian npy in Fortran's order": npy(np.asfortranarray(X, ">f2")),
    "csv": table(),
    "header": "t,p,2m\n" + table(),
    "title, units and comments": "The run of 2024\n\na,b,c\n# 3 days to spin up\nK,Pa,1/s\n"
    + table(),
    "quotes": '"a, b",c,d\n' + table(", ", '"{}"'),
    "empty rows and columns": ",,,\na,b,c\n" + table().replace("\n", ",\n\n") + ",,,\n",
    "pandas' index": pandas.DataFrame(X, columns=list("abc")).to_csv(),
    "pandas' numbered columns and dates": pandas.DataFrame(
        X, pandas.date_range("2024", periods=len(X))
    ).to_csv(sep="\t"),
    "gzip": gzip.compress(table().encode()),
    "gzipped npy": gzip.compress(npy(X)),
    "xlsx": workbook(Empty=[], Rows=[["Run 4"], [], list("abc"), *X.tolist(), [None, ""]]),
    "rows commented out": "#version 2\n# 1,2,3\n####\n" + table() + "#run 5 of 10\n!a,b,c\n",
    "Excel's UTF-8": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "Excel's Unicode text": ("a\tb\tc\r\n" + table("\t")).encode("utf-16"),
    "Windows-1252": ("°C,µm,é\r" + table().replace("\n", "\r") + "\x1a").encode("cp1252"),
    "decimal commas": "sep=;\na;b;c\n" + table(";").replace(".", ","),
    "decimal commas and tabs": table("\t").replace(".", ","),
    "white space": "  a  b  c\n" + table("", "{:12.5E}").replace("E", "D"),
    "fields that touch": table("", "{:6.3f}"),
}


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("kind", INPUTS)
def test_a_line_for_each_row_of_a_file_or_standard_input(kind, folder, capsys, monkeypatch):
    out = predict(capsys, source=write(folder, INPUTS[kind]))
    assert_allclose(numbers(out), Y, atol=1e-6)
    with (folder / "rows").open() as stream:
        monkeypatch.setattr(sys, "stdin", stream)
        assert predict(capsys, source="-") == out


@pytest.mark.usefixtures("small_blocks")
def test_csv_json_and_npy_hold_the_same_bits(capsys):
    assert predict(capsys, "--output", "new/out.npy") == ""
    y = np.load("new/out.npy")
    assert_array_equal(np.float32(numbers(predict(capsys))), y, strict=True)
    lines = predict(capsys, "--json").splitlines()
    assert_array_equal(np.float32(list(map(json.loads, lines))), y)


def test_nan_stays_in_its_row_and_is_null_in_json(folder, capsys):
    out = predict(capsys, "--json", source=write(folder, "NaN,1,2\n" + table()))
    first, *rest = map(json.loads, out.splitlines())
    assert first == [None, None]
    assert_allclose(rest, Y, atol=1e-6)


def test_no_rows_one_row_and_one_column(folder, capsys):
    predict(capsys, "--output", "out.npy", source=write(folder, npy(X[:0])))
    assert np.load("out.npy").shape == (0, 2)
    assert_allclose(numbers(predict(capsys, source=write(folder, npy(X[0])))), Y[:1], atol=1e-6)
    (folder / "model.txt").write_text("2\n1 1\n1\n3\nlinear")
    assert predict(capsys, source=write(folder, npy([1, 2]))) == "4\n7\n"


def test_float64(capsys):
    assert_allclose(numbers(predict(capsys, "--dtype", "float64")), Y, atol=1e-14, rtol=0)


@pytest.mark.parametrize(
    "text",
    [
        "Play,H2O,Tlay\n" + table(),
        "# play h2o tlay\n" + table(" "),
        "id,play,h2o,tlay\n" + "".join(f"#{i},{r}\n" for i, r in enumerate(table().split())),
        "site,play,h2o,tlay\nname,Pa,kg,K\n" + "".join(f"x,{r}\n" for r in table().split()),
    ],
)
def test_a_header_of_the_models_input_names_gives_the_order(text, folder, capsys):
    write_netcdf(folder / "model.nc")
    out = predict(capsys, model="model.nc", source=write(folder, text))
    assert_allclose(numbers(out), netcdf_answer(X[:, [2, 0, 1]]), atol=1e-5)
    misspelt = write(folder, "play,water,tlay\n" + table())
    error = mistake(capsys, cli.main, "predict", "model.nc", "--input", misspelt)
    assert "expected the columns tlay, play, h2o" in error


def test_a_data_frames_columns_are_matched_by_name(folder):
    write_netcdf(folder / "model.nc")
    loaded = jn.interop.load_fortran("model.nc")
    jn.save("again", *loaded)
    frame = pandas.DataFrame(X, columns=["play", "h2o", "tlay"])
    expected, indexed = netcdf_answer(X[:, [2, 0, 1]]), pandas.read_csv(io.StringIO(frame.to_csv()))
    for predictor in jn.Predictor(*loaded), copy.copy(jn.Predictor(*jn.load("again"))):
        for x in frame, indexed, pyarrow.table(frame):
            assert_allclose(predictor(x), expected, atol=1e-5)
    with pytest.raises(ValueError, match="expected the columns tlay, play, h2o"):
        jn.Predictor(*jn.quantize(*loaded))(frame.rename(columns={"h2o": "water"}))

    nameless = jn.interop.load_fortran("model.txt")
    assert_allclose(jn.Predictor(*nameless)(indexed), Y, atol=1e-6)
    named = jn.Predictor(*nameless, input_names=frame.columns)
    assert_allclose(named(frame.iloc[:, ::-1]), Y, atol=1e-6)
    cased = jn.Predictor(*nameless, input_names=["T", "t", "p"])
    assert_allclose(cased(pandas.DataFrame(X[:, ::-1], columns=["p", "t", "T"])), Y, atol=1e-6)


def test_every_skipped_line_is_counted(folder, capsys):
    text = "a,b,c\n1,2,3\n\n# later\n4,5,6\n,,\n"
    cli.main(["predict", "model.txt", "--input", write(folder, text)])
    assert capsys.readouterr().err.splitlines() == [
        "rows: skipped 1 row of headings (line 1).",
        "rows: skipped 2 rows without values (lines 3, 6).",
        "rows: skipped 1 row of comments (line 4).",
    ]


@pytest.mark.parametrize("missing", ["", '""', "#NV", "#17"])
def test_a_missing_value_in_a_single_column(missing, folder, capsys):
    (folder / "model.txt").write_text("2\n1 1\n1\n3\nlinear\n")
    rows = write(folder, f"1\n{missing}\n2\n")
    assert "line 2" in mistake(capsys, cli.main, "predict", "model.txt", "--input", rows)


def test_a_first_row_that_may_number_the_columns_gets_a_notice(folder, capsys):
    cli.main(["predict", "model.txt", "--input", write(folder, "0,1,2\n" + table())])
    out, err = capsys.readouterr()
    assert (len(numbers(out)), "line 1 is taken as a row" in err) == (len(X) + 1, True)


def test_a_saved_model_of_sequences(folder, capsys):
    saved, x = save(jn.Conv1D(3, 2, 3)), normal(4, 5, 3)
    out = predict(capsys, model="saved", source=write(folder, npy(x)))
    assert_allclose(numbers(out), run(saved, x).reshape(4, 10), atol=1e-5)
    error = mistake(capsys, cli.main, "predict", "saved", "--input", write(folder, npy(x[..., 1:])))
    assert "cannot take rows of shape (5, 2)" in error
    assert "--dtype is for Fortran" in mistake(
        capsys, cli.main, "predict", "saved", "--input=rows", "--dtype=float64"
    )


def test_a_saved_model_of_ids(folder, capsys):
    vectors = save(jn.EmbeddingBag(5, 2)).params["table"]
    out = predict(capsys, model="saved", source=write(folder, "1 4\n2 2\n"))
    assert_allclose(numbers(out), vectors[[[1, 4], [2, 2]]].mean(1), atol=1e-6)
    for text, message in [("1 4\n2 2.5", "line 2: expected an id"), ("1 5", "from 0 to 4, got 5")]:
        assert message in mistake(
            capsys, cli.main, "predict", "saved", "--input", write(folder, text)
        )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,2\n", "line 1: expected 3 numbers in a row, got 2"),
        ("a,b,c\n\n1,2,3\n1,2,3,4\n", "line 4: expected 3 numbers in a row, got 4"),
        ("1,2,3\n4,x,6\n", "line 2, column 2: expected a number, got 'x'"),
        ("x,y,3\n4,5,6\n", "line 1, column 1: .*'x'"),
        ("NA,NA,NA\n4,5,6\n", "line 1, column 1: .*'NA'"),
        ("1,2,3\n#N/A,5,6\n", "line 2, column 1: .*'#N/A'"),
        ("1,2,3\n#DIV/0!,5,6\n", "line 2, column 1: .*'#DIV/0!'"),
        ("1,2,3\n#17,5,6\n7,8,9\n", "line 2, column 1: .*'#17'.*put a space after its #"),
        ("a,b,c\n#17,5,6\n7,8,9\n", "line 2, column 1: .*'#17'"),
        ("1 2 3\n!4 5 6\n7 8 9\n", "line 2, column 1: .*'!4'"),
        ("1;2;3\n#ref;5,5;6\n7;8;9\n", "line 2, column 1: .*'#ref'"),
        ("1,2,3\n#,5,6\n7,8,9\n", "line 2, column 1: .*'#'"),
        ("1,2,3\n####,5,6\n", "line 2, column 1: .*'####'"),
        ("1,2,3\na,b,c\n", "line 2, column 1: .*'a'"),
        ("1,,3\n", "line 1, column 2: .*empty cell"),
        ("1 2 ****\n", "column 3: .*asterisks"),
        ("1,2,1.5-2\n", "column 3: .*'1.5-2'"),
        ("1\t2\t1,234\n", "column 3: .*thousands"),
        ("1,5;2;1.234\n", "column 1: .*one decimal mark"),
        ("1,2,3\n1,2,1e39\n", "line 2: .*too large for float32"),
        ("a,b,c\n", "has no row of numbers"),
        ("", "has no row of numbers"),
        (npy(X.T), r"expected the shape \(rows, 3\), got \(3, 9\); transpose"),
        (npy(X)[:-1], "truncated"),
        (npy(X)[:20], "truncated"),
        (npy(X * 1j), "real numbers, got complex128"),
        (npy(X.astype(object)), "Python objects"),
        (npy([[1, 2, 3], [1, 2, 1e300]]), "row 2: .*too large"),
        (b"PK\x03\x04", "zip archive.*give .npy"),
        ("a;b;c\n1;2;3\n#NV;5;6\n7;8;9\n", "line 3, column 1: .*'#NV'"),
        ("#¡DIV/0! 2 3\n7 8 9\n", "line 1, column 1: .*'#¡DIV/0!'"),
        ("1,2,3\n#Н/Д,#Н/Д,#Н/Д\n", "line 2, column 1: .*'#Н/Д'"),
        ("a,b,c\n?,?,?\n4,5,6\n", r"line 2, column 1: .*'\?'"),
        ("1,2,3\n,,\n7,8,9\n", "line 2: .*only empty cells"),
        ("a\tb\tc\n\t\t\n7\t8\t9\n", "line 2: .*only empty cells"),
        (",a,b\n0,1,2\n1,3,4\n", "expected 3 columns beside the unnamed index, got 2"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_bad_rows(content, message, folder, capsys):
    error = mistake(capsys, cli.main, "predict", "model.txt", "--input", write(folder, content))
    assert re.match(f"error: rows.*{message}", error)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model.txt"], "--input FILE"),
        (["model.txt", "text"], "--input FILE"),
        (["model.txt", "text", "--input=rows.npy"], "not both"),
        ([FIXTURES / "run_v1", "--input=rows.npy"], "rows.npy is a binary data file"),
        ([FIXTURES / "run_v1", "text", "--output=out.npy"], "takes a .csv"),
        (["absent.txt", "--input=rows.npy"], "absent.txt does not exist"),
        (["model.txt", "--input=absent.npy"], "absent.npy: No such file"),
        (["rows.npy", "--input=model.txt"], "give a model file"),
        (["model.txt", "--input=rows.npy", "--output=out.csv"], "takes a .npy file"),
        (["model.txt", "--input=rows.npy", "--output=./rows.npy"], "would replace the input"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    assert message in mistake(capsys, cli.main, "predict", *arguments)


@pytest.mark.usefixtures("small_blocks")
def test_a_late_mistake_keeps_the_old_output(folder, capsys):
    (folder / "out.npy").write_text("old")
    arguments = "model.txt", "--input", write(folder, table() + "1,2"), "--output=out.npy"
    before = set(folder.iterdir())
    assert "line 10" in mistake(capsys, cli.main, "predict", *arguments)
    assert ((folder / "out.npy").read_text(), set(folder.iterdir())) == ("old", before)


@pytest.mark.slow
def test_a_large_array_is_never_in_memory(capsys, monkeypatch):
    monkeypatch.setattr(rows, "_VALUES", 2**15)
    predict(capsys)
    np.save("rows.npy", np.tile(X, (100_000, 1)))
    tracemalloc.start()
    predict(capsys, "--output", "out.npy")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes * 100_000 / 5
    assert_allclose(np.load("out.npy"), np.tile(Y, (100_000, 1)), atol=1e-6)


@pytest.mark.slow
def test_in_a_pipeline(folder):
    command = f'cat rows.npy | "{sys.executable}" -m jaxnets predict model.txt --input -'
    done = run_process(["sh", "-c", command], folder)
    assert (done.returncode, done.stderr) == (0, "")
    assert_allclose(numbers(done.stdout), Y, atol=1e-6)
