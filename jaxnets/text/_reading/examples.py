"""The texts and labels in a table, with an account of every row that is left out."""

import collections
import dataclasses
import operator
import unicodedata
from collections.abc import Callable, Sequence

from jaxnets._errors import InputError, notice
from jaxnets._files import PathLike
from jaxnets.text._labels import tidy, warn_of_lookalikes
from jaxnets.text._reading.columns import Columns, choose, index
from jaxnets.text._reading.formats import open_table
from jaxnets.text._reading.options import Reading
from jaxnets.text._reading.table import Several, Table

_PLACES_SHOWN = 5


@dataclasses.dataclass(frozen=True)
class Examples:
    name: str  # of the file
    texts: list[str]
    labels: list[str]
    columns: Columns
    first_places: dict[str, str]  # of each label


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


def _collect(table: Table, columns: Columns) -> Examples:
    assert columns.label is not None
    found, left_out = Examples(table.name, [], [], columns, {}), Tally(table)
    text_of, column = text_getter(table, columns), index(table, columns.label)
    heading = table.names[column] if table.names else None
    tidied: dict[str, str] = {}
    unnamed, spilt = _empty_end(table), Tally(table)
    for number, cells in table.rows:
        text, cell = text_of(cells), cells[column]
        if type(cell) is Several:
            raise InputError(
                f"{table.place(number)}: expected one label, got several ({cell!r:.60}); "
                "keep one for each text"
            )
        if (label := tidied.get(cell)) is None:
            label = tidied[cell] = tidy(cell)
        if not (text and label):
            lacks = "a label" if text else "text" if label else "text or label"
            left_out.add(f"without {lacks}", number)
        elif label == heading and list(map(tidy, cells)) == table.names:
            left_out.add("repeating the header", number)
        else:
            if label not in found.first_places:
                found.first_places[label] = table.place(number)
            if unnamed and any(cells[unnamed:]):
                spilt.add("with cells past the last heading, perhaps from an unquoted text", number)
            found.texts.append(text)
            found.labels.append(label)
    if not found.texts:
        raise InputError(f"{table.name} has no row with both a text and a label ({columns})")
    left_out.report("left out")
    spilt.report("check")
    return found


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
        found = _collect(table, choose(table, how.columns, earlier, labelled=True))
    if announce:
        counts = f"{len(found.texts):,} rows, {len(found.first_places):,} labels"
        notice(f"{found.name}: {counts}; {found.columns}.")
    _doubt_first_rows(found)
    warn_of_lookalikes(found.first_places)
    return found


def read(
    path: PathLike,
    text: str | int | Sequence[str | int] | None = None,
    label: str | int | None = None,
    *,
    header: int | None = None,
    encoding: str | None = None,
) -> tuple[list[str], list[str]]:
    """The texts in a file and their labels: two lists of strings, of one length.

    It reads CSV, TSV, JSON Lines, a JSON array, fastText's format and Parquet; see docs/input.md.
    The choice of columns, and any rows without text or label, are reported on standard error.

    Args:
        path: The file, which may be gzipped.
        text: A column's name, or its number from 1; or several, to join. None to find it.
        label: Likewise, but just one.
        header: The line that names the columns, or 0 if none does. None to find it.
        encoding: For a file that is not in UTF-8, UTF-16 or Windows-1252.
    """
    keys = [] if text is None else [text] if isinstance(text, str | int) else list(text)
    found = read_examples(path, Reading(Columns(keys, label), encoding, header))
    return found.texts, found.labels
