"""Reads CSV and similar formats, detecting the delimiter and the header."""

import contextlib
import csv
import functools
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from typing import TextIO

from jaxnets._errors import InputError
from jaxnets._io.delimiters import ONE_COLUMN, evenness, find_delimiter, split_rows
from jaxnets._io.source import MOST_RECORD_BYTES, Source
from jaxnets.text._reading import names
from jaxnets.text._reading.columns import Reading
from jaxnets.text._reading.header import LIKELY, SURE, Column, find_header, take_header
from jaxnets.text._reading.quoting import read_records
from jaxnets.text._reading.table import Row, Table, peek

_QUOTED_CELLS = re.compile(r'"[\t;,|]"')
_AMOUNT = re.compile(r"\s\d+\0\d")


class Split:
    """The result of splitting the first rows at one delimiter, and how well that worked.

    - `share` is the share of rows that have the commonest width.
    - `divided` is the share of rows that the delimiter splits at all.
    - `score` is `share`, lowered if the delimiter seems to be punctuation within prose.
    - `evidence` says how strongly one row looks like a header.
    - `coded` says whether some column holds numbers, dates, ids or repeated values.
    """

    def __init__(self, start: str, delimiter: str, wanted: Collection[str]) -> None:
        self.delimiter, self.rows = delimiter, split_rows(start, delimiter)
        # This header only ranks the delimiters. `take_header` finds the real one, once the quoting
        # and the blank lines are known.
        header, self.evidence = find_header(self.rows, wanted)
        share, width = evenness(table := self.rows[header or 0 :])
        columns = (Column(table, i) for i in range(min(width, 100)))
        self.coded = any(column.is_coded or column.repeats for column in columns)
        self.share = share
        self.score = 0.5 if delimiter == ONE_COLUMN else share
        if delimiter in ";,|" and self.evidence < SURE:
            # In prose, a space follows the mark, or the mark is inside an amount such as 1,500.
            spaced = split_rows(start, delimiter, skipinitialspace=False)
            pairs = [pair for row in spaced for pair in itertools.pairwise(row) if pair[1]]
            amounts = sum(bool(_AMOUNT.search(f"{a[-9:]}\0{b[0]}")) for a, b in pairs)
            if 2 * amounts > len(pairs):
                self.score *= 0.45
            elif 2 * sum(after[0] == " " for _, after in pairs) > len(pairs):
                self.score *= 0.6 if self.coded else 0.45
        self.divided = sum(len(row) > 1 for row in table) / max(len(table), 1)
        # A header counts only if the delimiter splits both it and most of the rows.
        if delimiter != ONE_COLUMN and (header is None or len(table[0]) < 2 or self.divided <= 0.5):
            self.evidence = 0
        if self.evidence and any(map(_QUOTED_CELLS.search, table[0])):  # at another delimiter
            self.evidence = 0
        self.rank = self.evidence >= SURE, self.score

    def is_table(self, wanted: Collection[str]) -> bool:
        """Returns whether the file is a table, and not plain lines that happen to have commas."""
        if self.delimiter == ONE_COLUMN:
            own = {names.squash(name) for name in (names.TEXT, *wanted)}
            first, *rest = (row[0].strip() for row in self.rows or [[""]])
            sentences = len(rest) > 1 and all(" " in line for line in rest)
            return names.squash(first) in own or (self.evidence >= LIKELY and sentences)
        regular = len(self.rows) > 2 and self.score > 0.9 and self.coded
        return self.evidence >= SURE or regular


def best_split(start: str, wanted: Collection[str], several: bool) -> Split:
    """Returns the best delimiter's split. With `several`, a single column is the last resort."""
    split = functools.cache(lambda delimiter: Split(start, delimiter, wanted))
    best = split(find_delimiter(start, lambda delimiter: split(delimiter).rank))
    if several and best.share:
        return best
    return max(best, split(ONE_COLUMN), key=lambda s: s.rank)


@contextlib.contextmanager
def long_fields() -> Iterator[None]:
    """Lifts the `csv` module's process-wide limit on a field's size. `Source` has its own limit."""
    limit = csv.field_size_limit(max(csv.field_size_limit(), 2 * MOST_RECORD_BYTES))
    try:
        yield
    finally:
        csv.field_size_limit(limit)


def _fit_to_width(table: Table, rows: Iterable[Row], exact: bool) -> Iterator[Row]:
    """Pads or trims each row to the table's width. With `exact`, a short row is an error."""
    width = table.width
    for row in rows:
        if len(cells := row[1]) != width:
            fault = f"{table.place(row[0])}: expected {width} columns, got {len(cells)}"
            if "".join(cells[width:]).strip():
                raise InputError(f"{fault}; put quotes around a text that holds the separator")
            if exact and len(cells) < width and "".join(cells).strip():
                raise InputError(f"{fault}; complete the row, or remove it")
            cells[:] = cells[:width] + [""] * (width - len(cells))
        yield row


def read_delimited(
    source: Source, text: TextIO, start: str, delimiter: str, wanted: Collection[str], how: Reading
) -> Table:
    records = read_records(source, text, start, delimiter, mend=not how.whole_rows)
    table = Table(source.name, None, 0, *peek(source, records))
    take_header(table, wanted, how.header)
    divided = [cells for _, cells in table.sample if len(cells) > 1]
    table.width = evenness(divided)[1] or 1
    if table.names:
        # R writes a first column of row numbers, which has no heading.
        numbered = table.width == len(table.names) + 1 and all(
            cells[0].isdecimal() and cells[-1] for cells in divided
        )
        table.names = [""] * numbered + table.names
        table.width = len(table.names)
    table.sample = list(_fit_to_width(table, table.sample, how.whole_rows))
    table.rows = _fit_to_width(table, table.rows, how.whole_rows)
    return table
