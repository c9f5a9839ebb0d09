"""Finds which row of a table, if any, names the columns.

Each cell of a row is evidence for that or against it, by its name and by the column below it.
"""

import collections
import functools
import itertools
import re
from collections.abc import Callable, Collection, Sequence

from jaxnets._errors import InputError, notice
from jaxnets.text._reading import names
from jaxnets.text._reading.table import Table

LIKELY, SURE = 2.0, 3.5  # thresholds on the evidence that a row is the header
_MOST_TITLE_ROWS = 50
_MOST_TITLES_LIKE_DATA = 4  # such as `Exported,2024-01-31`
_CELLS_COMPARED = 1000  # a candidate row is compared with about this many cells below it
_RARE = 0.05
_RULE = re.compile(r"[\s:]*---[-+:\s]*")  # Markdown and SQL shells draw one under the header

Cells = Sequence[str]


def shape(cell: str) -> str:
    """Replaces each number with 0, so that `class_7` equals `class_12`, and all dates are equal."""
    return _without_numbers(cell[:100])


@functools.lru_cache(2 * _CELLS_COMPARED)  # one row after another is compared with the same cells
def _without_numbers(text: str) -> str:
    return re.sub(r"[-+]?\d+(?:[.,]\d+)?", "0", text)


def _style(cell: str) -> tuple[bool, ...]:
    return " " in cell, cell[0].isupper(), cell[0].isdigit(), cell[0] >= "\u0800"


def _filled(cells: Cells) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


class Column:
    """The non-empty cells of column `i`, against which a possible heading is compared."""

    def __init__(self, rows: Sequence[Cells], i: int) -> None:
        self.values = _filled([row[i] for row in rows if i < len(row)])
        self.shapes = collections.Counter(map(shape, self.values))
        usual, count = max(self.shapes.items(), key=lambda item: item[1], default=("", 0))
        self.is_coded = "0" in usual and 4 * count >= 3 * len(self.values)  # numbers, dates or ids
        self.repeats = 0 < 4 * len(self.shapes) <= 3 * len(self.values)

    def strangeness(self, cell: str) -> float:
        """Returns a positive score if `cell` is unlike the values, and a negative one if alike."""
        values, like = self.values, shape(cell) in self.shapes
        if not values:
            return -3 * cell.isdecimal()
        if self.is_coded:
            return -3 if like else min(len(values), 2)
        if self.repeats and like:
            return -2

        def rare(test: Callable[[str], bool]) -> bool:
            return sum(map(test, values)) <= _RARE * len(values)

        size, style = len(cell.encode(errors="replace")), _style(cell)
        odd = rare(lambda value: _style(value) == style)
        if cell.endswith("?") and rare(lambda value: value.endswith("?")):
            return 1  # a survey's question
        if len(cell.split()) > 2 or size > 30 or cell.endswith("。"):
            return 0.5 if self.repeats and not odd else -1.5
        # An unseen value may be one more label, but only in a column that has many rare ones.
        if self.repeats:
            return 1.5 if odd or rare(lambda value: self.shapes[shape(value)] == 1) else 0.5
        return float(odd or rare(lambda value: len(value.encode(errors="replace")) <= 1.5 * size))


def _familiarity(cell: str, wanted: Collection[str]) -> float:
    """Scores how much `cell` looks like a column's name: a usual one, or one that is `wanted`."""
    if cell.endswith(":"):  # as in `Category:,All` above the table
        return 0
    if names.is_among(cell, {names.TEXT, *map(names.squash, wanted)}):
        return 2 * LIKELY  # enough even beside a cell like those below it, as in `text,spam`
    if names.is_among(cell, names.LABELS):
        return SURE
    is_known = names.is_among if " " in cell else names.ends_among
    return LIKELY if is_known(cell, names.KNOWN) else 0


def _evidence(cells: Cells, below: Sequence[Cells], wanted: Collection[str]) -> float:
    """Scores how much the row `cells` looks like the header of the rows `below` it."""
    filled = _filled(cells)
    counted = filled == list(map(str, range(len(filled))))  # as pandas names columns
    if counted and (len(filled) > 1 or not Column(below, len(cells) - 1).is_coded):
        return SURE
    # Files that were joined repeat the header, perhaps with a byte-order mark.
    others = [r for r in below if r[1:] != cells[1:] or not "".join(r[:1]).endswith(cells[0])]
    total = 0.0
    for i, cell in enumerate(map(str.strip, cells)):
        if cell:
            column = Column(others, i)
            familiar, strange = _familiarity(cell, wanted), column.strangeness(cell)
            is_a_label = column.shapes[shape(cell)] > 1  # labels can be `question` or `topic`
            total += strange if is_a_label or not familiar else familiar
    return total


def find_header(rows: Sequence[Cells], wanted: Collection[str]) -> tuple[int | None, float]:
    """Returns the index of the header row, or None, and the evidence for it.

    Rows above the header are titles. Of two rows with equal evidence, the one after a blank row
    wins, since a gap usually ends the titles.
    """
    widths = collections.Counter(len(_filled(row)) for row in rows[:200] if _filled(row))
    usual = max(widths, key=lambda width: (widths[width], width), default=0)
    wide = 2 * sum(len(row) > 1 for row in rows[:200]) > widths.total()
    best, best_evidence, best_gaps = None, 0.0, 0
    gaps = like_data = 0  # the blank rows so far, and those that look like data
    for i, cells in enumerate(rows[:_MOST_TITLE_ROWS]):
        filled = len(_filled(cells))
        gaps += not filled
        # Skip blank rows, and titles, which stand alone in the first cell. A header whose first
        # cell is empty belongs to a table with an unnamed index column.
        if not filled or (filled == 1 < usual and cells[0].strip()):
            continue
        evidence = _evidence(cells, rows[i + 1 :][: 20 + _CELLS_COMPARED // len(cells)], wanted)
        # A header below what looks like data needs more evidence.
        enough = SURE + 0.5 if like_data else (LIKELY if wide else 1)
        narrow = filled < usual - 1 and evidence < SURE
        if evidence >= enough and not narrow and (evidence, gaps) > (best_evidence, best_gaps):
            best, best_evidence, best_gaps = i, evidence, gaps
        like_data += evidence < 0 and not narrow
        data_has_begun = like_data > (_MOST_TITLES_LIKE_DATA if best is None else 0)
        if data_has_begun or not wide:  # a single column has no titles above its header
            break
    return best, best_evidence


def take_header(table: Table, wanted: Collection[str], line: int | None) -> None:
    """Sets `table.names` from the header row, and drops that row and any above it.

    `line` is the header's line as the user gave it: 0 for no header, or None to find it.
    """
    if line is None:
        found, evidence = find_header([cells for _, cells in table.sample], wanted)
    else:
        found = next((i for i, row in enumerate(table.sample) if row[0] == line), None)
        evidence = SURE
        if line and found is None:
            raise InputError(f"{table.place(line)} does not start a row; correct --header")
    if found is None:
        return
    number, cells = table.sample[found]
    table.header = number
    if any(_filled(cells) for _, cells in table.sample[:found]):
        notice(f"{table.place(number)} is the header; what is above it is left out.")
    elif evidence < SURE and not any(_familiarity(cell.strip(), wanted) for cell in cells):
        notice(f"{table.place(number)} is taken as the header; if it is a row, pass --header 0.")
    table.names = [" ".join(cell.replace("\ufeff", "").split()) for cell in cells]
    below = table.sample[found + 1 : found + 2]
    first = found + 1 + any(_RULE.fullmatch("".join(cells)) for _, cells in below)
    table.sample, table.rows = table.sample[first:], itertools.islice(table.rows, first, None)
