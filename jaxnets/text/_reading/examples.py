"""Collects the texts and labels in a table, and reports every row that is left out."""

import collections
import contextlib
import dataclasses
import itertools
import math
import operator
import re
import statistics
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

from jaxnets._errors import InputError, RowCounts, notice
from jaxnets._io import PathLike
from jaxnets._io.delimiters import split_rows
from jaxnets._lazy import without_collecting
from jaxnets.text._label_lists import find_separator, split, warn_of_lists
from jaxnets.text._labels import tidy, warn_of_lookalikes
from jaxnets.text._reading import scores
from jaxnets.text._reading.columns import Columns, Reading, choose, index
from jaxnets.text._reading.doubts import find_verdicts
from jaxnets.text._reading.formats import open_table
from jaxnets.text._reading.nested import flatten, parse
from jaxnets.text._reading.profiles import as_flag
from jaxnets.text._reading.table import ListCell, Row, Table, to_cell
from jaxnets.text._texts import Text

Cell = str | tuple[str, ...]  # a label cell: its text, or the items of its list
_SCORE = re.compile(r"[-.\d]+")  # in `{"bill": "0.9"}`, the label is the key
_QUOTED_LIST = re.compile(r"""\[['"].*['"], ?['"].*['"]\]""")


@dataclasses.dataclass(frozen=True)
class Examples:
    """The labelled texts that were read from one file."""

    name: str  # of the file
    texts: list[Any]  # strings, or with `columns.pair` tuples of two
    labels: list[Any]  # strings, or with `multi_label` lists of them, or with `are_scores` floats
    columns: Columns
    first_places: dict[str, str]  # where each label first occurs, for messages
    weights: list[float] | None
    multi_label: bool
    rows: list[Any]  # the number of each in the file
    groups: list[str] | None
    are_scores: bool = False

    ROW_FIELDS: ClassVar = "texts", "labels", "weights", "rows", "groups"  # an item for each row


def _clean(text: str) -> str:
    """Strips a text, and normalises its accents and line ends."""
    if "\r" in (text := text.strip()):
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def text_getter(table: Table, columns: Columns) -> Callable[[list[str]], Text]:
    """Returns a function that gives a row's text, or its pair."""
    first, *others = places = [index(table, key) for key in columns.text]
    if columns.pair:
        return lambda cells: (_clean(cells[first]), _clean(cells[others[0]]))
    if not others:
        return lambda cells: _clean(cells[first])
    pick = operator.itemgetter(*places)
    return lambda cells: _clean(" ".join(map(str.strip, pick(cells))))


def _flags_to_cell(table: Table, number: int, values: dict[str, str]) -> str:
    """Turns a row's 0 and 1 `values`, by column name, into a cell that lists the names set to 1."""
    for name, value in values.items():
        if as_flag(value) is not None:
            continue
        if [*values] == [*values.values()]:  # the row repeats the header
            return ""
        raise InputError(
            f"{table.place(number)}: expected 0 or 1 in column {name!r}, got {value!r:.40}; "
            "correct it, or name the labels' columns with --label-columns"
        )
    return to_cell([name for name, value in values.items() if as_flag(value)])


def _unpack(table: Table, number: int, key: object, cell: str) -> str:
    """Returns the labels in a cell like `{"choices": ["a", "b"]}`, or else the cell."""
    if isinstance(value := parse(cell), str):
        is_array = re.fullmatch(r"\{[^{}:\n]*\}", cell)  # as PostgreSQL writes
        return (
            to_cell([c for row in split_rows(cell[1:-1], ",") for c in row]) if is_array else cell
        )
    if type(value) is list and not any(isinstance(item, dict | list | tuple) for item in value):
        return cell  # see `_detect_multi_label`
    if isinstance(value, set | tuple):
        if not all(isinstance(item, str) for item in value):
            return cell
        return to_cell(sorted(value) if isinstance(value, set) else list(value))
    leaves = flatten({key: value}) or {"": []}
    labels = [item for leaf in leaves.values() for item in (leaf if type(leaf) is list else [leaf])]
    is_score = any(isinstance(leaf, str) and _SCORE.fullmatch(leaf) for leaf in leaves.values())
    if len(leaves) == 1 and not is_score and all(isinstance(label, str) for label in labels):
        return to_cell(labels)
    paths = ", ".join(leaves) if leaves.keys() != {f"{key}"} else f"{key}[0][0]"
    raise InputError(
        f"{table.place(number)}: expected a label, got the structure {cell!r:.60}; give each text "
        f"its own label, or name the part that is one with --label, as in {paths:.200}"
    )


def _is_rejected(
    table: Table, row: Row, verdicts: dict[int, Callable[[str], object]], fate: str | None
) -> bool:
    number, cells = row
    for i, rejects in verdicts.items():
        if rejects(cells[i]):
            if fate is None:
                raise InputError(
                    f"{table.place(number)}: column {table.key(i)!r:.62} says {cells[i]!r:.20}, so "
                    "the row's label may be false; leave such rows out with --rejected drop, or "
                    "take them as they are with --rejected keep"
                )
            return True
    return False


def _parse_weight(table: Table, number: int, cell: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (weight := float(cell.replace(",", "."))) < math.inf:
            return weight
    raise InputError(f"{table.place(number)}: expected a weight from 0 up, got {cell!r:.40}")


def _collect(table: Table, columns: Columns, how: Reading) -> Examples:
    """Reads every row's text, label and weight, and reports the rows left out or in doubt."""
    text_of = text_getter(table, columns)
    flags = {str(key): index(table, key) for key in columns.flags}
    column = None if columns.label is None else index(table, columns.label)
    weight = None if columns.weight is None else index(table, columns.weight)
    group = None if columns.group is None else index(table, columns.group)
    heading = table.names[column] if table.names and column is not None else None
    unnamed, last = table.spill_start(), index(table, columns.text[-1])
    used = {column, weight, group, *flags.values(), *(index(table, key) for key in columns.text)}
    unread = [i for i in range(table.width) if i not in used and how.rejected != "keep"]
    verdicts, multi_label = find_verdicts(table, unread), how.multi_label

    texts, kept, weights = list[Text](), list[Cell](), list[float]()
    rows, groups = list[Any](), list[str]()
    tidied: dict[Cell, Any] = {}  # the label, or later the labels, of each distinct cell
    firsts: dict[Cell, int] = {}  # the row in which each distinct cell first occurs
    left_out, doubtful = RowCounts(table.name, table.unit), RowCounts(table.name, table.unit)
    for number, cells in table.rows:
        text = text_of(cells)
        cell: Any = "" if column is None else cells[column]
        if flags and any(cells):
            cell = _flags_to_cell(
                table, number, {name: cells[i].strip() for name, i in flags.items()}
            )
        if type(cell) is ListCell and len({*cell.items}) == 1:  # as when two annotators agree
            cell = cell.items[0]
        if type(cell) is str and cell not in tidied:
            cell = _unpack(table, number, columns.label, cell)
        if type(cell) is ListCell:
            if multi_label is False and cell.items:
                raise InputError(
                    f"{table.place(number)}: expected one label, got several ({cell!r:.60}); keep "
                    "one for each text, or ask for several with --multi-label or multi_label=True"
                )
            cell = "" if multi_label is False else cell.items
        if (label := tidied.get(cell)) is None:
            label = tidied[cell] = tidy(cell) if type(cell) is str else cell
        if not (has_text := all(text) if columns.pair else text) or label == "":
            lacks = "a label" if has_text else "text" if label else "text or label"
            left_out.add(f"without {lacks}", number)
        elif label == heading and list(map(tidy, cells)) == table.names:
            left_out.add("repeating the header", number)
        elif verdicts and _is_rejected(table, (number, cells), verdicts, how.rejected):
            left_out.add("marked as rejected", number)
        else:
            firsts.setdefault(cell, number)
            if unnamed < table.width and any(cells[unnamed:]):
                doubtful.add(
                    "with cells past the last heading, perhaps from an unquoted text", number
                )
            if type(body := cells[last]) is ListCell and " " in "".join(body.items):
                doubtful.add("whose text is a list of texts, which are joined", number)
            if weight is not None:
                weights.append(_parse_weight(table, number, cells[weight]))
            if group is not None:
                groups.append(cells[group])
            texts.append(text)
            rows.append(number)
            kept.append(cell)
    if not texts:
        raise InputError(f"{table.name} has no row with both a text and a label ({columns})")

    several, separator = _detect_multi_label(kept, columns, multi_label)
    places: dict[str, str] = {}
    for cell, number in firsts.items():
        if several:
            own = split(cell, separator) if isinstance(cell, str) else map(tidy, cell)
            tidied[cell] = list(dict.fromkeys(filter(None, own)))
        for label in tidied[cell] if several else [tidied[cell]]:
            places.setdefault(label, table.place(number))
    found = Examples(
        name=table.name,
        texts=texts,
        labels=[tidied[cell] for cell in kept],
        columns=dataclasses.replace(columns, separator=separator),
        first_places=places,
        weights=weights or None,
        multi_label=several,
        rows=rows,
        groups=groups or None,
    )
    may_be_scores = how.scores is None and not several
    if how.scores or (may_be_scores and scores.are_evident(heading or "", places)):
        found = _with_scores(found, left_out)
    left_out.report("left out")
    doubtful.report("check")
    return found


def _with_scores(found: Examples, left_out: RowCounts) -> Examples:
    """Converts the labels to numbers, and leaves out the rows whose score is missing."""
    places = {
        c: place for c, place in found.first_places.items() if not scores.MISSING.fullmatch(c)
    }
    values = scores.as_numbers(places)
    if not values:
        raise InputError(f"{found.name} has no row with a score ({found.columns})")
    has_score = [label in values for label in found.labels]
    for number, has in zip(found.rows, has_score, strict=True):
        if not has:
            left_out.add("without a score", number)
    lists = {name: vars(found)[name] for name in Examples.ROW_FIELDS}
    kept: Any = {name: own and [*itertools.compress(own, has_score)] for name, own in lists.items()}
    kept["labels"] = [values[label] for label in kept["labels"]]
    return dataclasses.replace(found, **kept, first_places={}, are_scores=True)


def _detect_multi_label(
    cells: list[Cell], columns: Columns, multi_label: bool | None
) -> tuple[bool, str | None]:
    """Returns whether a text has several labels, and the separator between them, if any."""
    if multi_label is False:
        return False, None
    counts: Any = collections.Counter(cells)
    has_lists = any(type(cell) is tuple or _QUOTED_LIST.fullmatch(cell) for cell in counts)
    if columns.flags or has_lists:
        return bool(multi_label) or has_lists, None
    separator = columns.separator or find_separator(counts, insist=bool(multi_label))
    return bool(multi_label) or separator is not None, separator or None


def _warn_of_missed_header(found: Examples) -> None:
    """Warns if a header seems to have been read as data.

    The sign is that the first rows have labels that occur only once, and no other rows do.
    """
    counts = collections.Counter(found.labels)
    alone = [label for label, count in counts.items() if count == 1]
    if len(found.labels) > 3 * len(counts) and alone and alone == found.labels[: len(alone)]:
        notice(
            f"warning: {found.first_places[alone[-1]]}: no other row has the label "
            f"{alone[-1]!r:.60}; if this row is the header, give its line with --header."
        )


@without_collecting()
def read_examples(
    path: PathLike, how: Reading, earlier: Columns | None = None, *, announce: bool = True
) -> Examples:
    """Reads a file's labelled texts. The columns of an `earlier` file are reused where they fit."""
    earlier = earlier or Columns()
    with open_table(path, how, earlier, labelled=True) as (table, _):
        if not any("".join(cells).strip() for _, cells in table.sample):
            table.rows = [row for row in table.rows if "".join(row[1]).strip()]
            if not table.rows:
                raise InputError(f"{table.name} has no rows; it needs one for each text and label")
            table.sample = table.rows
        columns = choose(table, how, earlier, labelled=True)
        found = _collect(table, columns, how)
    if announce:
        counts = f"{len(found.texts):,} rows, {len(found.first_places):,} labels"
        if found.are_scores:
            counts = f"{len(found.texts):,} rows, scores from {min(found.labels):g} to "
            counts += f"{max(found.labels):g}"
        if found.multi_label:
            mean = statistics.fmean(map(len, found.labels))
            counts += f", several to a text ({mean:.1f} on average"
            counts += f", split at {found.columns.separator!r})" if found.columns.separator else ")"
        notice(f"{found.name}: {counts}; {found.columns}.")
    if not (found.multi_label or found.are_scores):
        _warn_of_missed_header(found)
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
    label_file: PathLike | None = None,
    rejected: Literal["drop", "keep"] | None = None,
    pair: tuple[str | int, str | int] | None = None,
    regression: bool = False,
) -> tuple[list[Any], list[Any]]:
    """Reads a labelled file, and returns its texts and their labels as two equally long lists.

    The file may be CSV, TSV, JSON, .xlsx, Parquet, fastText's format and more; see docs/input.md.
    The choice of columns, and any rows without a text or a label, are reported on standard error.
    `text`, `label`, `header`, `encoding` and `separator` are detected if they are None.

    - `path` is the file, which may be gzipped, or a folder that has a subfolder for each class.
    - `text` is a column's name or its number from 1. The texts of several columns are joined.
    - `label` is a column's name or number too. Several mean columns of 0 and 1, one for each label.
    - `header` is the number of the line that names the columns, or 0 if none does.
    - `encoding` is the name of a codec, such as `"cp1250"`.
    - `multi_label` gives each text a list of labels instead of one string.
    - `separator` is what stands between the labels in a cell, with `multi_label`.
    - `label_file` is a file that has each label on the line on which `path` has its text.
    - `rejected` says what to do with rows that a column marks as rejected or skipped, as annotation
      tools do: `"drop"` or `"keep"`. If it is None, such a row is an error.
    - `pair` names two columns in place of `text`, and makes each text a tuple of theirs.
    - `regression` reads the labels as scores, and gives floats.
    """
    texts, labels = (
        [] if key is None else [key] if isinstance(key, str | int) else list(key)
        for key in (text, label)
    )
    if separator and not multi_label:
        raise InputError("separator is for several labels to a text; pass multi_label=True")
    if pair is not None and (text is not None or isinstance(pair, str)):
        raise InputError(f"pair: expected two columns, in place of text, got {pair!r:.60}")
    if regression and multi_label:
        raise InputError("regression is for one score to a text; leave out multi_label")
    if rejected not in (None, "drop", "keep"):
        raise InputError(f"rejected: expected 'drop', 'keep' or None, got {rejected!r}")
    one, flags = (labels[0], ()) if len(labels) == 1 else (None, labels)
    columns = Columns(list(pair or texts), one, None, flags, separator, pair=pair is not None)
    how = Reading(
        columns,
        encoding,
        header,
        multi_label=bool(multi_label),
        label_file=label_file,
        rejected=rejected,
        scores=bool(regression),
    )
    found = read_examples(path, how)
    if not (multi_label or regression):
        warn_of_lists(found.name, found.labels, "for several labels, pass multi_label=True")
    return found.texts, found.labels
