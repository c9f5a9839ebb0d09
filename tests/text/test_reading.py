import csv

import pytest

from jaxnets.text.reading import read_numbered_csv

ROWS = '"1","Café","a, b"\n"2","Say ""hi""","back\\slash"\n'


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "train.csv").write_bytes(data.encode() if isinstance(data, str) else data)
        return read_numbered_csv(tmp_path / "train.csv", ["x", "y"])

    return read


@pytest.mark.parametrize(
    "data",
    [
        ROWS,
        ROWS.strip(),
        ROWS.replace("\n", "\r\n"),
        ROWS.replace("\n", "\r"),
        ROWS.replace("\n", ",\n\n,,\n"),
        ROWS.replace('","', '", "').replace('"1"', "1.0"),
        ROWS.encode("utf-8-sig"),
        ROWS.encode("utf-16"),
    ],
)
def test_ways_of_saving_the_same_rows(data, read):
    assert read(data) == (["Café a, b", 'Say "hi" back\\slash'], ["x", "y"])


def test_a_field_may_be_very_long(read):
    limit = csv.field_size_limit()
    assert len(read(f"1,,{'a' * 200_000}")[0][0]) == 200_000
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0,a,b", "class from 1 to 2, got '0'"),
        ("3,a,b", "class from 1 to 2, got '3'"),
        ("Class Index,Title,Description", "header"),
        ("1,a", "3 comma-separated columns.*got 2"),
        ("1,a,b, c", "3 comma-separated columns.*got 4"),
        ('"1","a","cut', "close each quote"),
        ('"1";"a";"b"', "semicolons"),
        ("1,caf\xe9,b", "not UTF-8"),
    ],
)
def test_a_bad_row_is_reported_with_file_and_line(row, message, end, read):
    lines = ['1,a,"two', 'lines"', "", row, '"2","a","b"']
    with pytest.raises(ValueError, match=rf"train\.csv, line 4: .*{message}"):
        read(end.join(lines).encode("latin-1"))


def test_an_empty_file(read):
    with pytest.raises(ValueError, match=r"train\.csv has no rows"):
        read("\n")
