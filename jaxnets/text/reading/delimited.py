"""CSV and its relatives."""

import collections
import contextlib
import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, TextIO

from jaxnets._errors import InputError, notice
from jaxnets.text.reading.header import MOST_TITLE_ROWS, count_names, find_header
from jaxnets.text.reading.source import MOST_RECORD_BYTES, RecordTooLong, Source, too_long
from jaxnets.text.reading.table import Row, Table, peek

ONE_COLUMN = "\ufffe"  # a delimiter that no text has
_DELIMITERS = "\t", ";", ",", "|"
_SNIFFED_ROWS = 200
_CUT_OFF = "unexpected end of data"  # how `csv` says that the text ends within quotes


@contextlib.contextmanager
def long_fields() -> Iterator[None]:
    """Lifts the `csv` module's limit, which is the whole process's; `Source` has its own."""
    limit = csv.field_size_limit(max(csv.field_size_limit(), 2 * MOST_RECORD_BYTES))
    try:
        yield
    finally:
        csv.field_size_limit(limit)


@dataclasses.dataclass(frozen=True)
class Split:
    """How well a delimiter divides the first rows."""

    delimiter: str
    rows: list[list[str]]  # that are not blank
    names: int  # the most known ones in a row
    evenness: float  # from 0 to 1

    @classmethod
    def of(cls, start: str, delimiter: str, wanted: Collection[str]) -> "Split":
        def parse(**options: Any) -> list[list[str]]:
            reader = csv.reader(io.StringIO(start), delimiter=delimiter, **options)
            return list(itertools.islice((r for r in reader if "".join(r).strip()), _SNIFFED_ROWS))

        rows = parse(skipinitialspace=True)
        if delimiter == ONE_COLUMN:
            return cls(delimiter, rows, count_names(rows[0], wanted) if rows else 0, 0.5)
        divided = [row for row in rows if len(row) > 1]
        widths = collections.Counter(map(len, divided))
        evenness = max(widths.values(), default=0) / max(len(rows), 1)
        # In prose, a space follows the mark.
        later = [cell for row in parse() for cell in row[1:] if cell]
        if 2 * sum(cell[0] == " " for cell in later) > len(later) and delimiter != "\t":
            evenness *= 0.6
        # A label may be a known word too, but it recurs.
        seen = collections.Counter(cell for row in {*map(tuple, divided)} for cell in row)
        once = ([cell for cell in row if seen[cell] == 1] for row in divided[:MOST_TITLE_ROWS])
        bare = (row for row in once if not re.search('[\t;"]', "".join(row)))
        names = max((count_names(row, wanted) for row in bare), default=0)
        return cls(delimiter, rows, names if names > 1 or evenness > 0.5 else 0, evenness)


def best_split(start: str, wanted: Collection[str], several: bool) -> Split:
    """With `several`, one column is the last resort."""
    splits = [Split.of(start, delimiter, wanted) for delimiter in (*_DELIMITERS, ONE_COLUMN)]
    if several and any(split.evenness for split in splits[:-1]):
        splits.pop()
    return max(splits, key=lambda split: (split.names, split.evenness))


def _encloses_rows(cells: list[str]) -> bool:
    """Two stray quotes can make one text of several rows, which shows in the tabs between them."""
    lines = "\t".join(cells).split("\n")
    alike = all(line.count("\t") == len(cells) - 1 and line[:1].strip() for line in lines)
    return len(lines) > 1 and len(cells) > 1 and alike


def _records(source: Source, text: TextIO, dialect: dict[str, Any]) -> Iterator[Row]:
    reader, line = csv.reader(text, **dialect), 1
    try:
        for cells in reader:
            source.pending, last = 0, reader.line_num
            if last > line and dialect["delimiter"] == "\t" and _encloses_rows(cells):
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
            return not any(delimiter == "\t" and _encloses_rows(cells) for cells in records)
        except csv.Error as error:
            return _CUT_OFF in str(error) and not source.ended

    standard = {"delimiter": delimiter, "strict": True, "skipinitialspace": True}
    others = []
    if '\\"' in start:  # as Spark and MySQL write
        others.append(standard | {"escapechar": "\\"})
    if delimiter in ("\t", ONE_COLUMN):  # many tools write these with no quoting at all
        lines = [line for line in start.split("\n")[:-1] if line.strip()]
        even = len({line.count(delimiter) for line in lines[len(lines) // 10 :]}) == 1
        if even and 2 * sum(line.startswith('"') for line in lines) < len(lines):
            others.append(standard | {"quoting": csv.QUOTE_NONE})
    return next(filter(parses, [standard, *others]), standard) if others else standard


def _fitted(table: Table, rows: Iterable[Row]) -> Iterator[Row]:
    width = table.width
    for row in rows:
        if len(cells := row[1]) != width:
            if "".join(cells[width:]).strip():
                raise InputError(
                    f"{table.place(row[0])}: expected {width} columns, got {len(cells)}; "
                    "put quotes around a text that holds the separator"
                )
            cells[:] = cells[:width] + [""] * (width - len(cells))
        yield row


def read_delimited(
    source: Source, text: TextIO, start: str, delimiter: str, wanted: Collection[str]
) -> Table:
    sample, rows = peek(source, _records(source, text, _dialect(source, start, delimiter)))
    header = find_header([cells for _, cells in sample], wanted)
    if header is None:
        widths = collections.Counter(len(cells) for _, cells in sample if len(cells) > 1)
        table = Table(source.name, None, max(widths, key=widths.__getitem__, default=1), [], ())
    else:
        line, cells = sample[header]
        names = [" ".join(cell.replace("\ufeff", "").split()) for cell in cells]
        table = Table(source.name, names, len(names), [], ())
        if any("".join(cells).strip() for _, cells in sample[:header]):
            notice(f"{table.place(line)} is the header; what is above it is left out.")
        sample, rows = sample[header + 1 :], itertools.islice(rows, header + 1, None)
    table.sample, table.rows = list(_fitted(table, sample)), _fitted(table, rows)
    return table
