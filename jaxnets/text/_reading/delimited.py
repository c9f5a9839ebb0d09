"""CSV and its relatives."""

import collections
import contextlib
import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, TextIO

from jaxnets._errors import InputError, notice
from jaxnets._io.source import MOST_RECORD_BYTES, RecordTooLong, Source, too_long
from jaxnets.text._reading.header import take_header
from jaxnets.text._reading.options import Reading
from jaxnets.text._reading.splitting import ONE_COLUMN
from jaxnets.text._reading.table import Row, Table, peek

_CUT_OFF = "unexpected end of data"  # how `csv` says that the text ends within quotes


@contextlib.contextmanager
def long_fields() -> Iterator[None]:
    """Lifts the `csv` module's limit, which is the whole process's; `Source` has its own."""
    limit = csv.field_size_limit(max(csv.field_size_limit(), 2 * MOST_RECORD_BYTES))
    try:
        yield
    finally:
        csv.field_size_limit(limit)


def _encloses_rows(cells: list[str], delimiter: str) -> bool:
    """Two stray quotes can make one text of several rows, whose delimiters then show in it."""
    rows = [line.split(delimiter) for line in delimiter.join(cells).split("\n")]
    alike = all(len(row) == len(cells) and all(c[:1].strip() for c in row) for row in rows)
    return len(rows) > 1 and len(cells) > 1 and alike


def _records(source: Source, text: TextIO, dialect: dict[str, Any]) -> Iterator[Row]:
    reader, line = csv.reader(text, **dialect), 1
    try:
        for cells in reader:
            source.pending, last = 0, reader.line_num
            if last > line and _encloses_rows(cells, dialect["delimiter"]):
                notice(
                    f"warning: {source.name}, lines {line} to {last}: quotes make these one row."
                )
            yield line, cells
            line = last + 1
    except csv.Error as error:
        fault = "never closed" if _CUT_OFF in str(error) else "unclosed or out of place"
        raise InputError(
            f'{source.name}, line {line}: a quote is {fault}; close it, and write " in a text as ""'
        ) from None
    except RecordTooLong:
        raise too_long(f"{source.name}, line {line}") from None


def _dialect(source: Source, start: str, delimiter: str) -> dict[str, Any]:
    """The standard one, unless the head breaks its rules and keeps another's."""

    def parses(dialect: dict[str, Any]) -> bool:
        try:
            records = csv.reader(io.StringIO(start), **dialect)
            return not any(delimiter == "\t" and _encloses_rows(cells, "\t") for cells in records)
        except csv.Error as error:
            return _CUT_OFF in str(error) and not source.ended

    standard = {"delimiter": delimiter, "strict": True, "skipinitialspace": True}
    others = []
    if '\\"' in start:  # as Spark and MySQL write
        others.append(standard | {"escapechar": "\\"})
    if delimiter in ("\t", ONE_COLUMN):  # many tools write these with no quoting at all
        if '"' in start and not re.search(f'(?m)(^|{delimiter}) *"', start):
            return standard | {"quoting": csv.QUOTE_NONE}  # any other would have quoted that text
        lines = [line for line in start.split("\n")[:-1] if line.strip()]
        even = len({line.count(delimiter) for line in lines[len(lines) // 10 :]}) == 1
        if even and 2 * sum(line.startswith('"') for line in lines) < len(lines):
            others.append(standard | {"quoting": csv.QUOTE_NONE})
    return next(filter(parses, [standard, *others]), standard) if others else standard


def _fitted(table: Table, rows: Iterable[Row], exact: bool) -> Iterator[Row]:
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
    take_header(table := Table(source.name, None, 0, *peek(source, records)), wanted, how.header)
    divided = [cells for _, cells in table.sample if len(cells) > 1]
    widths = collections.Counter(map(len, divided))
    table.width = max(widths, key=widths.__getitem__, default=1)
    if table.names:
        # R gives its rows' numbers no heading.
        numbered = table.width == len(table.names) + 1 and all(
            cells[0].isdecimal() and cells[-1] for cells in divided
        )
        table.names = [""] * numbered + table.names
        table.width = len(table.names)
    table.sample = list(_fitted(table, table.sample, how.whole_rows))
    table.rows = _fitted(table, table.rows, how.whole_rows)
    return table
