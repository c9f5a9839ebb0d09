"""Finds which row of a delimited file, if any, names the columns."""

import collections
import re
import statistics
from collections.abc import Collection, Sequence

from jaxnets.text.reading import names

MOST_TITLE_ROWS = 50
Cells = Sequence[str]


def count_names(cells: Cells, wanted: Collection[str]) -> int:
    """Of the user's names and the usual ones; the user's count for more."""
    own = {names.squash(name) for name in wanted}
    return sum(2 * names.is_among(cell, own) or names.is_among(cell, names.KNOWN) for cell in cells)


def _shape(cell: str) -> str:
    """The same for `class_7` and `class_12`, and for any two numbers or dates."""
    return re.sub(r"[-+]?\d+(?:[.,]\d+)?", "0", cell.strip()[:100])


def _filled(cells: Cells) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def _column(rows: Sequence[Cells], column: int) -> list[str]:
    return _filled([row[column] for row in rows if column < len(row)])


def _recurs(cells: Cells, below: Sequence[Cells]) -> bool:
    """Whether a cell is like one further down its column, as a label or a number is."""
    shapes = list(map(_shape, cells))
    return any(
        own and own == _shape(other)
        for row in below
        if row[1:] != cells[1:] or not row[0].endswith(cells[0])  # joined files repeat the header
        for own, other in zip(shapes, row, strict=False)
    )


def _is_numbered(cells: Cells, below: Sequence[Cells]) -> bool:
    """Whether it starts with a number, and has no other row to be compared with."""
    return cells[0].strip().isdecimal() and all(row == cells or not _filled(row) for row in below)


def _stands_out(cells: Cells, below: Sequence[Cells]) -> bool:
    """Whether the cells are brief, and unlike the numbers, labels or texts below them."""
    filled = _filled(cells)
    widths = collections.Counter(len(_filled(row)) for row in below if _filled(row))
    if not widths or len(filled) < max(2, widths.most_common(1)[0][0] - 1):  # less an index's
        return False
    if any(len(cell) > 60 or cell[-1] in ":.!" or cell[0].isdigit() for cell in filled):
        return False
    columns = {i: _column(below, i) for i, cell in enumerate(cells) if cell.strip()}
    columns = {i: values for i, values in columns.items() if values}
    kinds = {i: {*map(_shape, values)} for i, values in columns.items()}
    if any(kind == {"0"} and len(columns[i]) > 1 for i, kind in kinds.items()):
        return True
    lengths = {i: statistics.median(map(len, values)) for i, values in columns.items()}
    longest = max(lengths, key=lengths.__getitem__, default=0)
    repeats = any(2 * len(kinds[i]) <= len(values) for i, values in columns.items())
    short = {i for i in columns if 2 * len(cells[i].strip()) <= lengths[i]}
    if repeats:
        return longest in short or len(cells[longest].split()) == 1
    return len(short) == len(columns) > 0 and all(len(cell.split()) <= 2 for cell in filled)


def find_header(rows: Sequence[Cells], wanted: Collection[str]) -> int | None:
    """Its index. Rows above it are titles.

    Known names decide if there are any. Otherwise it is the first row that stands out from those
    below, after the last gap that has such a row below it.
    """
    scores, gaps = {}, 0
    for i, cells in enumerate(rows[:MOST_TITLE_ROWS]):
        if not (filled := _filled(cells)):
            gaps += 1
        elif len(filled) > 1 and filled == list(map(str, range(len(filled)))):  # pandas' default
            return i
        elif len(filled) > 1 and (
            _is_numbered(cells, rows[i + 1 :]) or _recurs(cells, rows[i + 1 :])
        ):
            if not _is_above_names(rows, i, wanted):
                break
        elif (known := count_names(filled, wanted)) or _stands_out(cells, rows[i + 1 :]):
            # A title may be a known word too, but it stands alone above a wider table.
            alone = len(filled) == 1 and any(len(_filled(row)) > 1 for row in rows[i + 1 : i + 9])
            if not alone:
                scores[i] = known, gaps, -i
    return max(scores, key=scores.__getitem__, default=None)


def _is_above_names(rows: Sequence[Cells], i: int, wanted: Collection[str]) -> bool:
    """A title row such as `Exported,2024-01-31` looks like data, but a sure header follows."""
    later = range(i + 1, min(len(rows), MOST_TITLE_ROWS))
    named = (j for j in later if count_names(rows[j], wanted) > 1 and rows[j] not in rows[: i + 1])
    return any(not _recurs(rows[j], rows) for j in named)
