"""The texts and labels in a table, with an account of every row that is left out."""

import collections
import contextlib
import dataclasses
import math
import operator
import statistics
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from jaxnets._errors import InputError, notice
from jaxnets._io import PathLike
from jaxnets.text._labels import find_separator, split, tidy, warn_of_lists, warn_of_lookalikes
from jaxnets.text._reading.columns import Columns, as_flag, choose, index
from jaxnets.text._reading.formats import open_table
from jaxnets.text._reading.options import Reading
from jaxnets.text._reading.table import Row, Several, Table, to_cell

Cell = str | tuple[str, ...]  # of labels
_PLACES_SHOWN = 5


@dataclasses.dataclass(frozen=True)
class Examples:
    name: str  # of the file
    texts: list[str]
    labels: list[Any]  # strings, or with `multi_label` lists of them
    columns: Columns
    first_places: dict[str, str]  # of each label
    weights: list[float] | None
    multi_label: bool


class Tally:
    """Counts rows of some kinds, and remembers where the first few are."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._counts = collections.Counter[str]()
        self._numbers = collections.defaultdict[str, list[str]](list)

    def add(self, kind: str, number: int) -> None:
        self._counts[kind] += 1
        if self._counts[kind] <= _PLACES_SHOWN + 1:
            self._numbers[kind].append(
                str(number) if self._counts[kind] <= _PLACES_SHOWN else "..."
            )

    def report(self, fate: str) -> None:
        for kind, count in self._counts.items():
            s = "s" * (count > 1)
            places = f"{self._table.unit}{s} {', '.join(self._numbers[kind])}"
            notice(f"{self._table.name}: {fate} {count:,} row{s} {kind} ({places}).")


def text_getter(table: Table, columns: Columns) -> Callable[[list[str]], str]:
    """Gives a row's text, the same however the file spells its accents and line ends."""
    places = [index(table, key) for key in columns.text]
    pick, several = operator.itemgetter(*places), len(places) > 1

    def text_of(cells: list[str]) -> str:
        text = (" ".join(map(str.strip, pick(cells))) if several else pick(cells)).strip()
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        return text if text.isascii() else unicodedata.normalize("NFC", text)

    return text_of


def _empty_end(table: Table) -> int:
    """Where the columns begin that have no heading and are mostly empty; 0 if none do."""
    first = max((i + 1 for i, name in enumerate(table.names or ()) if name), default=0)
    used = sum(any(cells[first:]) for _, cells in table.sample)
    return first if first < table.width and 2 * used < len(table.sample) else 0


def _flags_getter(table: Table, columns: Columns) -> Callable[[Row], Any]:
    """Gives a row's columns of 0 and 1 as one cell, which lists those that are set."""
    places = {index(table, key): str(key) for key in columns.flags}

    def from_flags(row: Row) -> str:
        values = [row[1][i].strip() for i in places]
        if values == list(places.values()) or not any(row[1]):  # the header again, or a blank row
            return ""
        flags = dict(zip(places.values(), map(as_flag, values), strict=True))
        for (name, flag), value in zip(flags.items(), values, strict=True):
            if flag is None:
                raise InputError(
                    f"{table.place(row[0])}: expected 0 or 1 in column {name!r}, got "
                    f"{value!r:.40}; correct it, or name the labels' columns with --label-columns"
                )
        return to_cell([name for name, flag in flags.items() if flag])

    return from_flags


def _weight(table: Table, number: int, cell: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (weight := float(cell.replace(",", "."))) < math.inf:
            return weight
    raise InputError(f"{table.place(number)}: expected a weight from 0 up, got {cell!r:.40}")


def _collect(table: Table, columns: Columns, multi_label: bool | None) -> Examples:
    texts, kept, weights, left_out = list[str](), list[Cell](), list[float](), Tally(table)
    text_of, flags_of = text_getter(table, columns), _flags_getter(table, columns)
    column, weight = (
        key if key is None else index(table, key) for key in (columns.label, columns.weight)
    )
    heading = table.names[column] if table.names and column is not None else None
    tidied, firsts = dict[Cell, Any](), dict[Cell, int]()
    unnamed, spilt = _empty_end(table), Tally(table)
    for number, cells in table.rows:
        text = text_of(cells)
        cell: Any = flags_of((number, cells)) if column is None else cells[column]
        if type(cell) is Several:
            if multi_label is False and cell.items:
                raise InputError(
                    f"{table.place(number)}: expected one label, got several ({cell!r:.60}); keep "
                    "one for each text, or ask for several with --multi-label or multi_label=True"
                )
            cell = "" if multi_label is False else cell.items
        if (label := tidied.get(cell)) is None:
            label = tidied[cell] = tidy(cell) if type(cell) is str else cell
        if not text or label == "":
            lacks = "a label" if text else "text" if label else "text or label"
            left_out.add(f"without {lacks}", number)
        elif label == heading and list(map(tidy, cells)) == table.names:
            left_out.add("repeating the header", number)
        else:
            if cell not in firsts:
                firsts[cell] = number
            if unnamed and any(cells[unnamed:]):
                spilt.add("with cells past the last heading, perhaps from an unquoted text", number)
            if weight is not None:
                weights.append(_weight(table, number, cells[weight]))
            texts.append(text)
            kept.append(cell)
    if not texts:
        raise InputError(f"{table.name} has no row with both a text and a label ({columns})")

    several, separator = _how_listed(kept, columns, multi_label)
    places: dict[str, str] = {}
    for cell, number in firsts.items():
        if several:
            own = split(cell, separator) if isinstance(cell, str) else map(tidy, cell)
            tidied[cell] = list(dict.fromkeys(filter(None, own)))
        for label in tidied[cell] if several else [tidied[cell]]:
            places.setdefault(label, table.place(number))
    left_out.report("left out")
    spilt.report("check")
    columns, labels = dataclasses.replace(columns, separator=separator), [tidied[c] for c in kept]
    return Examples(table.name, texts, labels, columns, places, weights or None, several)


def _how_listed(
    cells: list[Cell], columns: Columns, multi_label: bool | None
) -> tuple[bool, str | None]:
    """Whether the cells have several labels, and what separates them."""
    if multi_label is False:
        return False, None
    counts: Any = collections.Counter(cells)
    if columns.flags or any(type(cell) is tuple for cell in counts):
        return bool(multi_label) or any(type(cell) is tuple for cell in counts), None
    separator = columns.separator or find_separator(counts, insist=bool(multi_label))
    return bool(multi_label) or separator is not None, separator or None


def _doubt_first_rows(found: Examples) -> None:
    """A heading that was taken for a row shows as a label of its own, where no other is rare."""
    counts = collections.Counter(found.labels)
    alone = [label for label, count in counts.items() if count == 1]
    if len(found.labels) > 3 * len(counts) and alone and alone == found.labels[: len(alone)]:
        notice(
            f"warning: {found.first_places[alone[-1]]}: no other row has the label "
            f"{alone[-1]!r:.60}; if this row is the header, give its line with --header."
        )


def read_examples(
    path: PathLike, how: Reading, earlier: Columns | None = None, *, announce: bool = True
) -> Examples:
    """`earlier` is the choice made in another file, to be followed where it fits."""
    earlier = earlier or Columns()
    with open_table(path, how, earlier, labelled=True) as (table, _):
        if not any("".join(cells).strip() for _, cells in table.sample):
            table.rows = [row for row in table.rows if "".join(row[1]).strip()]
            if not table.rows:
                raise InputError(f"{table.name} has no rows; it needs one for each text and label")
            table.sample = table.rows
        columns = choose(table, how.columns, earlier, True, how.multi_label)
        found = _collect(table, columns, how.multi_label)
    if announce:
        counts = f"{len(found.texts):,} rows, {len(found.first_places):,} labels"
        if found.multi_label:
            mean = statistics.fmean(map(len, found.labels))
            counts += f", several to a text ({mean:.1f} on average"
            counts += f", split at {found.columns.separator!r})" if found.columns.separator else ")"
        notice(f"{found.name}: {counts}; {found.columns}.")
    if not found.multi_label:
        _doubt_first_rows(found)
    warn_of_lookalikes(found.first_places)
    return found


def read(
    path: PathLike,
    text: str | int | Sequence[str | int] | None = None,
    label: str | int | Sequence[str | int] | None = None,
    *,
    header: int | None = None,
    encoding: str | None = None,
    multi_label: bool = False,
    separator: str | None = None,
) -> tuple[list[str], list[Any]]:
    """The texts in a file and their labels: two lists of strings, of one length.

    It reads CSV, TSV, JSON Lines, a JSON array, fastText's format and Parquet; see docs/input.md.
    The choice of columns, and any rows without text or label, are reported on standard error.

    Args:
        path: The file, which may be gzipped.
        text: A column's name, or its number from 1; or several, to join. None to find it.
        label: Likewise; several are columns of 0 and 1, one for each label.
        header: The line that names the columns, or 0 if none does. None to find it.
        encoding: For a file that is not in UTF-8, UTF-16 or Windows-1252.
        multi_label: Give each text a list of labels.
        separator: With `multi_label`, what stands between the labels in a cell. None to find it.
    """
    texts, labels = (
        [] if key is None else [key] if isinstance(key, str | int) else list(key)
        for key in (text, label)
    )
    if separator and not multi_label:
        raise InputError("separator is for several labels to a text; pass multi_label=True")
    one, flags = (labels[0], ()) if len(labels) == 1 else (None, labels)
    columns = Columns(texts, one, None, flags, separator)
    found = read_examples(path, Reading(columns, encoding, header, multi_label=bool(multi_label)))
    if not multi_label:
        warn_of_lists(found.name, found.labels, "for several labels, pass multi_label=True")
    return found.texts, found.labels
