"""Reads a table of numbers a block at a time, as spreadsheets and Fortran programs write it."""

import contextlib
import csv
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from jaxnets._errors import InputError, notice
from jaxnets.interop._fortran.fields import not_a_number, split_line, to_real, to_reals

_CELLS = 2**17  # in a block
_DELIMITERS = "\t;|,"  # a comma is last, because among the others it is a decimal mark
_BLANK = ' \t\n\x1a\ufeff\xa0",;|'
# A number, perhaps with a unit or a slip in it, or a mark for a missing one.
_LIKE_DATA = re.compile(r"[-+(<>'$€£\u2212]*[.,]?\d|#|\*+$|(n/?a|null|none|true|false)$", re.I)
# But not a spreadsheet's #N/A, #DIV/0! or ####, whose row would vanish.
_COMMENT = re.compile(r" *(!|#(?!N/A|[A-Z/0]+[!?]|#+[,;\t]|##+ +[-\d]))")
_MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_SHORT_EXPONENT = re.compile(r".*[\d.][+-]\d\d?")  # Fortran drops the E only before three digits

Line = tuple[int, str]


def _cells(line: str, delimiter: str | None) -> list[str]:
    """Without the empty ones at the end, which spreadsheets leave."""
    line = line.replace("\x1a", "").strip("\n")
    if delimiter is None:
        return [cell.strip('"') for cell in line.split()]
    cells = line.split(delimiter)
    if '"' in line:
        with contextlib.suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _delimiter(line: str) -> str | None:
    """None for white space."""
    bare = re.sub(r'"[^"]*"', '""', line).strip()
    return next((mark for mark in _DELIMITERS if mark in bare), None)


def _is_data(line: str, width: int | None) -> bool:
    """Rather than a title or a header. A damaged row counts, so that it is reported."""
    cells = [cell for cell in _cells(line, _delimiter(line)) if cell]
    numbers = sum(to_reals(cell) is not None for cell in cells)
    like_data = sum(bool(to_reals(cell) or _LIKE_DATA.match(cell)) for cell in cells)
    return 2 * like_data > len(cells) or (numbers > 0 and len(cells) == width)


@dataclasses.dataclass
class _Table:
    name: str
    delimiter: str | None
    width: int | None
    decimal_mark: str | None = None

    def _find_decimal_mark(self, block: list[Line]) -> str | None:
        if any("." in line for _, line in block):
            return "."
        cells = (cell for _, line in block if "," in line for cell in _cells(line, self.delimiter))
        commas = [cell for cell in cells if "," in cell]
        sure = self.delimiter == ";" or not all(map(_MAY_BE_THOUSANDS.fullmatch, commas))
        return "," if commas and sure else None

    def _values(self, cell: str, place: str) -> Sequence[float]:
        text, remedy = cell, ""
        if self.decimal_mark == ",":
            text = cell.translate({ord(","): ".", ord("."): ","})
        if "," in text:
            remedy = "; use one decimal mark throughout, and no thousands separator"
        elif (value := to_real(text)) is not None:
            if not _SHORT_EXPONENT.fullmatch(text):
                return [value]
        elif self.delimiter is None or re.fullmatch(r"\d+\*\S+", text):
            with contextlib.suppress(OverflowError):  # touching fields, or a repeat count
                values = split_line(text, _CELLS)
                if values and all(isinstance(value, float) for value in values):
                    return list(map(float, values))
        got = not_a_number(cell) if cell else "got an empty cell; write NaN for a missing value"
        raise InputError(f"{place}: expected a number, {got}{remedy}")

    def _row(self, number: int, line: str) -> list[float]:
        place, row = f"{self.name}, line {number}", list[float]()
        for cell in _cells(line, self.delimiter):
            row += self._values(cell, f"{place}, column {len(row) + 1}")
        self.width = self.width or len(row)
        if len(row) != self.width:
            raise InputError(f"{place}: expected {self.width} numbers in a row, got {len(row)}")
        return row

    def parse(self, block: list[Line]) -> np.ndarray:
        self.decimal_mark = self.decimal_mark or self._find_decimal_mark(block)
        if self.decimal_mark != ",":
            with contextlib.suppress(ValueError):  # NumPy is quick, but takes only plain numbers
                lines = [line for _, line in block]
                rows = np.loadtxt(lines, delimiter=self.delimiter, comments=None, ndmin=2)
                if rows.shape == (len(block), self.width):
                    return rows
        return np.array([self._row(*line) for line in block], np.float64)


def _column_order(headings: list[Line], names: Sequence[str]) -> list[int] | None:
    """Where each of the model's inputs stands, if a heading names exactly those."""
    wanted = [name.lower() for name in names]
    for _, line in headings:
        given = _cells(line.lower(), _delimiter(line))
        if given != wanted and sorted(given) == sorted(set(wanted)):
            return [given.index(name) for name in wanted]
    return None


def read_table(
    name: str, text: Iterable[str], width: int | None, input_names: Sequence[str] = ()
) -> Iterator[tuple[np.ndarray, list[int]]]:
    """Blocks `(rows, width)` in float64, with each row's line number.

    Args:
        name: The file's, for messages.
        text: Its lines.
        width: None for that of the first row.
        input_names: The model's, in its order.
    """
    numbered = ((number, line) for number, line in enumerate(text, 1) if line.strip(_BLANK))
    lines = (line for line in numbered if not _COMMENT.match(line[1]))
    headings: list[Line] = []
    while (first := next(lines, None)) and not _is_data(first[1], width) and len(headings) < 100:
        headings.append(first)
    if not (first and _is_data(first[1], width)):
        raise InputError(f"{name} has no row of numbers; give a .npy file or a numeric table")
    table = _Table(name, _delimiter(first[1]), width)
    cells = _cells(first[1], table.delimiter)
    if len(headings) > 1:
        notice(f"{name}: the rows begin at line {first[0]}; what is above is taken as headings")
    elif not headings and len(cells) > 2 and cells == list(map(str, range(len(cells)))):
        notice(f"{name}: line {first[0]} is taken as a row; remove it if it numbers the columns")
    order, body = _column_order(headings, input_names), itertools.chain([first], lines)
    while block := list(itertools.islice(body, max(_CELLS // (width or len(cells)), 1))):
        rows = table.parse(block)
        yield rows if order is None else rows[:, order], [number for number, _ in block]
