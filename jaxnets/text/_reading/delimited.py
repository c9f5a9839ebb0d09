"""Reads CSV and similar formats, detecting the delimiter and the style of quoting."""

import contextlib
import csv
import functools
import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, TextIO

from jaxnets._errors import InputError, notice
from jaxnets._io.delimiters import ONE_COLUMN, evenness, find_delimiter, split_rows
from jaxnets._io.source import MOST_RECORD_BYTES, Source
from jaxnets.text._reading import names
from jaxnets.text._reading.columns import Reading
from jaxnets.text._reading.header import LIKELY, SURE, Column, find_header, take_header
from jaxnets.text._reading.table import Row, Table, peek

_CUT_OFF = "unexpected end of data"  # how `csv` says that the text ends within quotes
_AMOUNT = re.compile(r"\s\d+\0\d")


class Split:
    """The result of splitting the first rows at one delimiter, and how well that worked.

    - `share` is the share of rows that have the commonest width.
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
        if delimiter != ONE_COLUMN:
            divided = [len(row) > 1 for row in table]
            # A header counts only if the delimiter splits both it and most of the rows.
            if header is None or not divided[0] or 2 * sum(divided) <= len(table):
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


def _encloses_rows(cells: list[str], delimiter: str) -> bool:
    """Returns whether a record looks like several rows that two stray quotes have merged."""
    rows = [line.split(delimiter) for line in delimiter.join(cells).split("\n")]
    alike = all(len(row) == len(cells) and all(c[:1].strip() for c in row) for row in rows)
    return len(rows) > 1 and len(cells) > 1 and alike


def _records(source: Source, text: TextIO, dialect: dict[str, Any]) -> Iterator[Row]:
    reader, line = csv.reader(text, **dialect), 1
    source.begin_record(line)
    try:
        for cells in reader:
            last = reader.line_num
            if last > line and _encloses_rows(cells, dialect["delimiter"]):
                notice(
                    f"warning: {source.name}, lines {line} to {last}: quotes make these one row."
                )
            yield line, cells
            source.begin_record(line := last + 1)
    except csv.Error as error:
        fault = "never closed" if _CUT_OFF in str(error) else "unclosed or out of place"
        raise InputError(
            f'{source.name}, line {line}: a quote is {fault}; close it, and write " in a text as ""'
        ) from None


def _dialect(source: Source, start: str, delimiter: str) -> dict[str, Any]:
    """Returns the `csv` options: standard quoting, unless `start` parses only with another kind."""

    def parses(dialect: dict[str, Any]) -> bool:
        try:
            records = csv.reader(io.StringIO(start), **dialect)
            return not any(delimiter == "\t" and _encloses_rows(cells, "\t") for cells in records)
        except csv.Error as error:
            return _CUT_OFF in str(error) and not source.ended

    standard = {"delimiter": delimiter, "strict": True, "skipinitialspace": True}
    others, edge = [], re.escape(delimiter)
    if quoted := re.findall(rf"(?m)(?:^|{edge}) *'((?:\\.|[^'\n]|'')*+)'(?={edge}|$)", start):
        # Apostrophes are quotes if they hide delimiters, double each other or enclose most rows.
        single = {"quotechar": "'", "escapechar": "\\" if "\\'" in start else None}
        hiding = evenness(split_rows(start, delimiter, **single))[0]
        hiding -= evenness(split_rows(start, delimiter, quoting=csv.QUOTE_NONE))[0]
        needed = hiding > 0 or "''" in " ".join(quoted) or len(quoted) > start.count("\n")
        outnumber = len(quoted) > len(re.findall(f'(?m)(^|{edge})"[^"\n]*{edge}', start))
        if needed and outnumber and parses(standard | single):
            return standard | single
    if '\\"' in start:  # as Spark and MySQL write
        others.append(standard | {"escapechar": "\\"})
    if delimiter in ("\t", ONE_COLUMN):  # many tools write these with no quoting at all
        if '"' in start and not re.search(f'(?m)(^|{delimiter}) *"', start):
            # A writer that quotes at all would have quoted the text that contains this quote.
            return standard | {"quoting": csv.QUOTE_NONE}
        lines = [line for line in start.split("\n")[:-1] if line.strip()]
        even = len({line.count(delimiter) for line in lines[len(lines) // 10 :]}) == 1
        if even and 2 * sum(line.startswith('"') for line in lines) < len(lines):
            others.append(standard | {"quoting": csv.QUOTE_NONE})
    return next(filter(parses, [standard, *others]), standard) if others else standard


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
    records = _records(source, text, _dialect(source, start, delimiter))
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
