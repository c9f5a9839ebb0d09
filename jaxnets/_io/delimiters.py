"""Finds the delimiter that separates a file's columns."""

import collections
import csv
import io
import itertools
from collections.abc import Callable, Sequence
from typing import Any

ONE_COLUMN = "\ufffe"  # a noncharacter, so splitting at it leaves every line whole
DELIMITERS = "\t;,|"
_SNIFFED_ROWS = 200


def split_rows(text: str, delimiter: str, **dialect: Any) -> list[list[str]]:
    """Parses `text` as CSV, and returns its first rows that are not blank."""
    dialect = {"skipinitialspace": True} | dialect
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, **dialect)
    return list(itertools.islice((r for r in reader if "".join(r).strip()), _SNIFFED_ROWS))


def evenness(rows: Sequence[Sequence[str]]) -> tuple[float, int]:
    """Returns the share of rows that have the commonest width above 1, and that width."""
    widths = collections.Counter(len(row) for row in rows if len(row) > 1)
    width = max(widths, key=widths.__getitem__, default=0)
    return widths[width] / max(len(rows), 1), width


def find_delimiter(text: str, rank: Callable[[str], Any]) -> str:
    """Returns the delimiter of highest `rank` among those that split some of the first rows.

    If none does, the result is `ONE_COLUMN`.
    """
    dividing = [mark for mark in DELIMITERS if mark in text and evenness(split_rows(text, mark))[0]]
    return max(dividing, key=rank, default=ONE_COLUMN)
