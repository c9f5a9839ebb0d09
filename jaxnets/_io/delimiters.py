"""Finds the mark that separates a file's columns."""

import collections
import csv
import io
import itertools
from collections.abc import Callable, Sequence
from typing import Any

ONE_COLUMN = "\ufffe"  # a delimiter that no text has
DELIMITERS = "\t;,|"
_SNIFFED_ROWS = 200


def split_rows(text: str, delimiter: str, **dialect: Any) -> list[list[str]]:
    """The first rows that are not blank."""
    dialect = {"skipinitialspace": True} | dialect
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, **dialect)
    return list(itertools.islice((r for r in reader if "".join(r).strip()), _SNIFFED_ROWS))


def evenness(rows: Sequence[Sequence[str]]) -> tuple[float, int]:
    """The share of the rows that have the commonest width above 1, and that width."""
    widths = collections.Counter(len(row) for row in rows if len(row) > 1)
    width = max(widths, key=widths.__getitem__, default=0)
    return widths[width] / max(len(rows), 1), width


def find_delimiter(text: str, rank: Callable[[str], Any]) -> str:
    """Of the delimiters that divide some of the first rows, the one that `rank` puts highest."""
    dividing = [mark for mark in DELIMITERS if mark in text and evenness(split_rows(text, mark))[0]]
    return max(dividing, key=rank, default=ONE_COLUMN)
