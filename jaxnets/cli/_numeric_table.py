"""Reads a table of numbers a block at a time, as spreadsheets and Fortran programs write it.

Here the data begin at the first line of numbers, and the header is chosen from the lines above it.
A table of texts has no such line, so `text/_reading/header.py` must weigh each row's evidence.
"""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from jaxnets._errors import InputError, RowCounts, notice
from jaxnets._io.delimiters import ONE_COLUMN, find_delimiter, split_rows
from jaxnets._rows import column_order
from jaxnets.interop._fortran.fields import not_a_number, split_line, to_real, to_reals

_CELLS = 2**17  # the most in one block
_SPACES = " \n\x1a\ufeff\xa0"
# A number, perhaps with a unit or a slip in it, or a mark for a missing one.
_LIKE_DATA = re.compile(r"[-+(<>'$€£\u2212]*[.,]?\d|#|[*?]+$|(n/?a|null|none|true|false)$", re.I)
# A spreadsheet's mark for an error, in any language: #N/A, #NV, #¡DIV/0! or ####.
_ERROR_MARK = re.compile(r" *#[^\s\d.+a-z-][^\s,;|a-z]*(?![^\s,;|])")
_MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_SHORT_EXPONENT = re.compile(r".*[\d.][+-]\d\d?")  # Fortran drops the E only before three digits

Line = tuple[int, str]


def _delimiter(line: str) -> str:
    """Finds the delimiter. Where the line has another candidate, its commas are decimal marks.

    `ONE_COLUMN` means that the line has none, and is split at white space.
    """
    return find_delimiter(line.strip(), lambda mark: mark != ",")


def _cells(line: str, delimiter: str | None = None) -> list[str]:
    """Splits a line into cells, without the trailing empty ones that spreadsheets leave."""
    line, delimiter = line.strip(_SPACES), delimiter or _delimiter(line)
    if delimiter == ONE_COLUMN:
        return [cell.strip('"') for cell in line.split()]
    line = line.replace(f'{delimiter}""', delimiter).rstrip(f"{delimiter} ")
    rows = split_rows(line, delimiter) if '"' in line else [line.split(delimiter)]
    return [cell.strip() for row in rows for cell in row]


def _is_comment(line: str, widths: Collection[int | None]) -> bool:
    """Whether the line is a comment, and not a row whose first cell is such as `#17` or `#N/A`.

    `widths` has the numbers of cells that a row may have.
    """
    if not (text := line.lstrip()).startswith(("#", "!")):
        return False
    if text[1:2] == " " or not (cells := _cells(line)):
        return True
    if _ERROR_MARK.match(line):
        return len(cells) == 1 and not (1 in widths or re.search(r"[/!?,;|\t]", line))
    rest = cells[1:] or [cells[0].lstrip("#!")]
    numbers = sum(to_reals(cell) is not None for cell in rest)
    return not (len(cells) in widths or {*widths} == {None}) or 2 * numbers < len(rest)


def _is_data(line: str, width: int | None) -> bool:
    """Whether the line is a row of numbers, rather than a title or a header.

    A damaged row counts as data, so that it is reported instead of skipped.
    """
    every = _cells(line)
    if every[1:] and every == ["", *map(str, range(len(every) - 1))]:  # pandas' default header
        return False
    cells = [cell for cell in every if cell]
    numbers = sum(to_reals(cell) is not None for cell in cells)
    like_data = sum(bool(to_reals(cell) or _LIKE_DATA.match(cell)) for cell in cells)
    return 2 * like_data > len(cells) or (numbers > 0 and len(cells) == width)


@dataclasses.dataclass
class _Table:
    name: str
    delimiter: str
    width: int | None  # the number of columns in the file
    columns: list[int] | None  # the columns that the model takes, in its order; None for all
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
        elif self.delimiter == ONE_COLUMN or re.fullmatch(r"\d+\*\S+", text):
            with contextlib.suppress(OverflowError):  # touching fields, or a repeat count
                values = split_line(text, _CELLS)
                if values and all(isinstance(value, float) for value in values):
                    return list(map(float, values))
        if cell.startswith(("#", "!")):
            remedy = f"; if the line is a comment, put a space after its {cell[0]}"
        got = not_a_number(cell) if cell else "got an empty cell; write NaN for a missing value"
        raise InputError(f"{place}: expected a number, {got}{remedy}")

    def _row(self, number: int, line: str) -> list[float]:
        place, row = f"{self.name}, line {number}", list[float]()
        for cell in _cells(line, self.delimiter):
            is_used = self.columns is None or len(row) in self.columns
            row += self._values(cell, f"{place}, column {len(row) + 1}") if is_used else [0]
        self.width = self.width or len(row)
        if len(row) != self.width:
            raise InputError(f"{place}: expected {self.width} numbers in a row, got {len(row)}")
        return row if self.columns is None else [row[i] for i in self.columns]

    def parse(self, block: list[Line]) -> np.ndarray:
        self.decimal_mark = self.decimal_mark or self._find_decimal_mark(block)
        if self.decimal_mark != ",":
            with contextlib.suppress(ValueError):  # NumPy is quick, but takes only plain numbers
                lines = [line for _, line in block]
                mark = None if self.delimiter == ONE_COLUMN else self.delimiter
                rows = np.loadtxt(lines, delimiter=mark, comments=None, ndmin=2)
                if rows.shape == (len(block), self.width):
                    return rows if self.columns is None else rows[:, self.columns]
        return np.array([self._row(*line) for line in block], np.float64)


def _rows(
    name: str, lines: Iterable[Line], width: int | None, skipped: RowCounts, above: list[str]
) -> Iterator[Line]:
    """Yields the lines that hold numbers.

    The other lines are counted in `skipped`, and those before the first row are added to `above`.
    """
    begun, empty = False, None
    widths = {width}  # a file may have more columns than the model takes
    for number, line in lines:
        if not (is_comment := _is_comment(line, widths)) and not begun:
            widths = {width, len(_cells(line))}
        if not line.strip(_SPACES + '\t",;|'):
            # Cells without values make a row, as does a blank line in a table of one column.
            if line.strip(_SPACES) or (begun and width == 1):
                empty = empty or number
            skipped.add("without values", number)
        elif not is_comment and (begun or _is_data(line, width)):
            if empty:
                raise InputError(
                    f"{name}, line {empty}: expected numbers, got only empty cells; "
                    "write NaN for each missing value, or remove the line"
                )
            begun = True
            yield number, line
        elif not is_comment and sum(line[0] not in "#!" for line in above) > 100:
            break
        else:
            skipped.add("of comments" if is_comment else "of headings", number)
            above += [line.lstrip(" ")] * (not begun)
            empty = empty if is_comment else None
    if not begun:
        raise InputError(f"{name} has no row of numbers; give a .npy file or a numeric table")


def _find_header(headings: list[str], columns: int, names: Sequence[str]) -> list[str] | None:
    """Picks the header from the lines above the data, among which may be titles and units.

    The best line has all of the model's input `names`. Failing that, it has a cell for each column.
    """
    known = {*map(str.casefold, names)}
    matches = {line: len(known & {*_cells(line.lstrip("#!").casefold())}) for line in headings}
    complete = [line for line in headings if known and matches[line] == len(known)]
    even = [line for line in headings if line[0] not in "#!" and len(_cells(line)) == columns]
    if not (candidates := complete or even):
        return None
    return _cells(max(candidates, key=matches.__getitem__).lstrip("#!"))


def read_table(
    name: str, lines: Iterable[Line], width: int | None, input_names: Sequence[str] = ()
) -> Iterator[tuple[np.ndarray, list[int]]]:
    """Yields float64 blocks `(rows, width)`, each with the line numbers of its rows.

    A `width` of None is taken from the first row.
    """
    skipped, headings = RowCounts(name, "line"), list[str]()
    first = next(rows := _rows(name, lines, width, skipped, headings))
    table = _Table(name, _delimiter(first[1]), width, None)
    cells = _cells(first[1], table.delimiter)
    if (header := _find_header(headings, len(cells), input_names)) is not None:
        if columns := column_order(name, tuple(header), tuple(input_names), width):
            table.width, table.columns = len(header), columns
    elif not headings and len(cells) > 2 and cells == list(map(str, range(len(cells)))):
        notice(f"{name}: line {first[0]} is taken as a row; remove it if it numbers the columns")
    rows = itertools.chain([first], rows)
    while block := list(itertools.islice(rows, max(_CELLS // (width or len(cells)), 1))):
        yield table.parse(block), [number for number, _ in block]
    skipped.report("skipped")
