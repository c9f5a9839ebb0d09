"""Splits delimited text into rows, telling the quotes that enclose a text from those within one."""

import contextlib
import csv
import functools
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any, TextIO

from jaxnets._errors import InputError, RowCounts, notice
from jaxnets._io.delimiters import ONE_COLUMN, evenness, split_rows
from jaxnets._io.source import Source
from jaxnets.text._reading.header import shape
from jaxnets.text._reading.table import Row

_CUT_OFF = "unexpected end of data"  # how `csv` says that the text ends within quotes
_BETWEEN_ROWS = re.compile(r"\s*$|# |-DOCSTART-")  # as between the sentences of a CoNLL file


def _dialect(source: Source, start: str, delimiter: str) -> dict[str, Any]:
    """Returns the `csv` options: standard quoting, unless `start` parses only with another kind."""

    def parses(dialect: dict[str, Any]) -> bool:
        try:
            records = csv.reader(io.StringIO(start), **dialect)
            return not any(tabs_only_divide and "\t" in "".join(cells) for cells in records)
        except csv.Error as error:
            return _CUT_OFF in str(error) and not source.ended

    standard = {"delimiter": delimiter, "strict": True, "skipinitialspace": True}
    unquoted, others, edge = standard | {"quoting": csv.QUOTE_NONE}, [], re.escape(delimiter)
    tabs_only_divide = False  # if so, quotes that enclose a tab are parts of two texts
    if quoted := re.findall(rf"(?m)[\n{edge}] *'((?:\\.|[^'\n]|'')*+)'(?={edge}|$)", f"\n{start}"):
        # Apostrophes are quotes if they hide delimiters, double each other or enclose most rows.
        single = {"quotechar": "'", "escapechar": "\\" if "\\'" in start else None}
        hiding = evenness(split_rows(start, delimiter, **single))[0]
        hiding -= evenness(split_rows(start, delimiter, quoting=csv.QUOTE_NONE))[0]
        needed = hiding > 0 or "''" in " ".join(quoted) or len(quoted) > start.count("\n")
        outnumber = len(quoted) > len(re.findall(f'[\n{edge}]"[^"\n]*{edge}', f"\n{start}"))
        if needed and outnumber and parses(standard | single):
            return standard | single
    if '\\"' in start:  # as Spark and MySQL write
        others.append(standard | {"escapechar": "\\"})
    if delimiter in ("\t", ONE_COLUMN):  # many tools write these with no quoting at all
        if '"' in start and not re.search(f'(?m)(^|{delimiter}) *"', start):
            # A writer that quotes at all would have quoted the text that contains this quote.
            return unquoted
        lines = [line for line in start.split("\n")[:-1] if not _BETWEEN_ROWS.match(line)]
        counts = {line.count(delimiter) for line in lines[len(lines) // 10 :]}  # below any titles
        if len(counts) == 1 and 2 * sum(line.startswith('"') for line in lines) < len(lines):
            others.append(unquoted)
            counts |= {line.count(delimiter) for line in lines if '"' in line}
            tabs_only_divide = delimiter == "\t" and len(counts) == 1
    return next(filter(parses, [standard, *others]), standard) if others else standard


class _StrayQuotes:
    """Recognises lines that are rows of their own, though a quote seems to join or break them."""

    def __init__(self, start: str, dialect: dict[str, Any]) -> None:
        self._start, self._dialect, self._delimiter = start, dialect, dialect["delimiter"]

    @functools.cached_property
    def _columns(self) -> list[set[str]]:
        """The values of each column, in those of the file's first lines that have no quote."""
        quote, lines = self._dialect.get("quotechar", '"'), self._start.split("\n")
        rows = [line.split(self._delimiter) for line in lines if quote not in line]
        width = evenness(rows)[1]
        columns = zip(*(row for row in rows if len(row) == width), strict=True)
        return [{*map(str.strip, column)} - {""} for column in columns]

    def cells(self, line: str) -> list[str]:
        """Splits one line. Its quotes are part of the text unless they pair up within it."""
        try:
            return next(csv.reader([line], **self._dialect))
        except csv.Error:
            return line.rstrip("\r\n").split(self._delimiter)

    def _as_rows(self, lines: list[str]) -> list[list[str]]:
        """Returns the cells of each line if all have as many as the table, or else nothing."""
        filled = [line for line in lines if not _BETWEEN_ROWS.match(line)]
        if not all(self._delimiter in line for line in filled):
            return []
        rows = list(map(self.cells, filled))
        return rows if {*map(len, rows)} == {len(self._columns)} else []

    def may_be_rows(self, lines: list[str]) -> bool:
        """Whether each line has a row's cells, which do not start with a space as clauses do."""
        rows = self._as_rows(lines)
        return len(rows) > 1 and all(cell[:1].strip() for row in rows for cell in row)

    def are_rows(self, lines: list[str]) -> bool:
        """Whether each line has a row's cells, and a column shows labels or ids where they belong.

        A text of several lines shows such a value on its first line or its last, but not on both.
        """
        for i, column in enumerate(zip(*self._as_rows(lines), strict=True)):
            values = list(map(str.strip, column))
            are_alike = len(values) > 2 and values[0] and len({*map(shape, values)}) == 1
            if are_alike or {values[0], values[-1]} <= self._columns[i]:
                return True
        return False


def _with_spaces(cells: list[str], lines: list[str], dialect: dict[str, Any]) -> list[str]:
    """Returns the cells with the spaces that were skipped at their starts."""
    whole, gap = "".join(lines), f"{dialect['delimiter']} "
    if whole[0] == " " or whole.count(gap) != "\n".join(cells).count(gap):
        with contextlib.suppress(csv.Error):
            exact: Any = dialect | {"skipinitialspace": False}
            spaced = next(csv.reader(lines, **exact))
            if [cell.lstrip(" ") for cell in spaced] == [cell.lstrip(" ") for cell in cells]:
                return spaced
    return list(cells)


def read_records(
    source: Source, text: TextIO, start: str, delimiter: str, mend: bool
) -> Iterator[Row]:
    """Yields each row with the number of its first line.

    With `mend`, a quote is read as part of the text where it would otherwise join or break rows.
    """
    dialect, number = _dialect(source, start, delimiter), 1
    stray, mended = _StrayQuotes(start, dialect), RowCounts(source.name, "line")
    lines, again = list[str](), list[str]()  # those of the current row, and those to read again
    source.begin_record(number)
    while True:
        # `append` returns None, so every line passes, and is noted on its way to the parser.
        noted = itertools.filterfalse(lines.append, itertools.chain(again, text))
        try:
            for cells in csv.reader(noted, **dialect):
                if (count := len(lines)) > 1:
                    if mend and stray.are_rows(lines):
                        break
                    if stray.may_be_rows(lines):
                        place = f"{source.name}, lines {number} to {number + count - 1}"
                        notice(f"warning: {place}: quotes make these one row.")
                if source.records is not None:
                    source.records[number] = _with_spaces(cells, lines, dialect)
                yield number, cells
                source.begin_record(number := number + count)
                lines.clear()
            else:
                mended.report("read")
                return
        except csv.Error as error:
            is_cut_off = _CUT_OFF in str(error) and not lines[0].endswith(("\n", "\r"))
            if is_cut_off or not (mend and stray.are_rows(lines)):
                fault = "never closed" if _CUT_OFF in str(error) else "unclosed or out of place"
                raise InputError(
                    f"{source.name}, line {number}: a quote is {fault}; "
                    'close it, and write " in a text as ""'
                ) from None
        # The quote that seemed to close the row may open another, so its line is read again.
        mended.add("with a lone quote as part of the text", number)
        done = max(len(lines) - 1, 1)
        yield from enumerate(map(stray.cells, lines[:done]), number)
        source.begin_record(number := number + done)
        lines, again = [], lines[done:]
