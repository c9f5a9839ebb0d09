"""Chooses the columns that hold the text and the label."""

import dataclasses
import functools
import re
import statistics
from collections.abc import Callable, Sequence

from jaxnets._errors import InputError
from jaxnets._io import PathLike
from jaxnets.text._reading import names
from jaxnets.text._reading.table import ListCell, Row, Table

Key = str | int  # a column's name, or its number from 1

_TRUTHS = {"": 0, "false": 0, "true": 1}
_PROFILED_VALUES = 500
_LONGEST_LABEL = 80  # characters, on average over a column
# Matches two words with a space between, or two characters of a script that has no spaces.
_WORDS = re.compile(r"[^\W\d_]\S*\s+\S*[^\W\d_]|[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]{2}")
_NUMBER = re.compile(r"[-+.,\d]+")
_DATE = re.compile(r"\d{1,4}([-/.])\d\d?\1\d\d|\d\d?:\d\d")


@functools.lru_cache(64)
def as_flag(cell: str) -> bool | None:
    """Parses 0 or 1, in any spelling such as `1.0` or `TRUE`. Empty is 0; anything else is None."""
    try:
        value = float(_TRUTHS.get(cell.strip().lower(), cell.replace(",", ".")))
    except ValueError:
        return None
    return bool(value) if value in (0, 1) else None


@dataclasses.dataclass(frozen=True)
class Columns:
    """The columns that a user asked for, or those that were chosen in a table `width` wide."""

    text: Sequence[Key] = ()
    label: Key | None = None
    width: int | None = None
    flags: Sequence[Key] = ()  # instead of `label`: a column of 0 and 1 for each label
    separator: str | None = None  # between the labels in a cell
    weight: Key | None = None

    @property
    def names(self) -> list[str]:
        keys = *self.text, self.label, *self.flags, self.weight
        return [key for key in keys if isinstance(key, str)]

    def __str__(self) -> str:
        text = f"text from column{'s' * (len(self.text) > 1)} {' + '.join(map(repr, self.text))}"
        if self.flags:
            text += f", labels from columns {', '.join(map(repr, self.flags)):.200}"
        elif self.label is not None:
            text += f", label from column {self.label!r}"
        return text if self.weight is None else f"{text}, weight from column {self.weight!r}"


@dataclasses.dataclass(frozen=True)
class Reading:
    """The options for reading a file. Whatever is left at its default is detected."""

    columns: Columns = dataclasses.field(default_factory=Columns)
    encoding: str | None = None
    header: int | None = None  # the header's line number, or 0 for no header
    lines: bool = False  # read plain lines, whatever the file looks like
    multi_label: bool | None = False  # whether a text may have several labels; None to detect
    whole_rows: bool = False  # refuse short rows, which in a program's output mean damage
    label_file: PathLike | None = None  # has each text's label, on the same line number


class _Profile:
    """Statistics of a column's non-empty cells, from which its role is guessed."""

    def __init__(self, rows: Sequence[Row], column: int) -> None:
        values = [cell for _, cells in rows if (cell := cells[column].strip())]
        some = values[:: len(values) // _PROFILED_VALUES + 1] or [""]

        def share(test: Callable[[str], object]) -> float:
            return statistics.fmean(bool(test(value[:200])) for value in some)

        self.length = statistics.fmean(map(len, some))
        self.filled, self.distinct = len(values) / max(len(rows), 1), len({*values})
        self.repeats = 4 * self.distinct <= 3 * len(values)  # labels repeat, and texts seldom do
        words = share(lambda v: _WORDS.search(v) and 3 * sum(map(str.isdigit, v)) < len(v))
        self.wordy, self.numeric = words > 0.5, share(_NUMBER.fullmatch) > 0.5
        self.listed = any(type(cells[column]) is ListCell and cells[column] for _, cells in rows)
        # The column may have some other values, which are reported as errors later.
        self.flags = share(lambda v: as_flag(v) is not None) > 0.8
        is_short = self.length <= _LONGEST_LABEL and not self.listed
        self.label_like = self.repeats and is_short and share(_DATE.match) <= 0.5


def _describe_columns(table: Table) -> str:
    """Describes the table's columns, each with an example value, for an error message."""

    def describe(column: int) -> str:
        example = next((cell for _, cells in table.sample if (cell := cells[column].strip())), "")
        return f"{table.key(column)!r:.42} ({example[:20] + '...' * (len(example) > 20)!r})"

    shown = ", ".join(map(describe, range(min(table.width, 30))))
    return f"its columns are {shown}{', ...' * (table.width > 30)}"


def _unclear(table: Table, what: str, labelled: bool) -> InputError:
    options = "--text and --label" if labelled else "--text"
    return InputError(
        f"{table.name}: cannot tell which column holds the {what}; {_describe_columns(table)}; "
        f"choose with {options}"
    )


def _matches(table: Table, key: Key) -> list[int]:
    """Returns the columns that match `key`: by exact name, else by loose name, else by number."""
    if isinstance(key, str):
        for form in (str, names.squash):
            if found := [i for i, name in enumerate(table.names or ()) if form(name) == form(key)]:
                return found
    return [i for i in range(table.width) if str(i + 1) == str(key).strip()]


def index(table: Table, key: Key) -> int:
    """Returns the index, from 0, of the one column that `key` names."""
    found = _matches(table, key)
    if len(found) > 1:
        raise InputError(f"{table.name} has {len(found)} columns {key!r}; give a number, from 1")
    if not found:
        raise InputError(
            f"{table.name} has no column {key!r}; {_describe_columns(table)}; "
            "give a name or a number from 1"
        )
    return found[0]


def _reuse_choice(table: Table, earlier: Columns) -> tuple[list[int], list[int]]:
    """Returns the text and label columns of an earlier file, if this table has them too."""

    def same(keys: Sequence[Key | None]) -> list[int]:
        found = [[] if key is None else _matches(table, key) for key in keys]
        return [columns[0] for columns in found] if all(len(f) == 1 for f in found) else []

    labels = same(earlier.flags or [earlier.label])
    if earlier.names:
        return same(earlier.text), labels
    # Column numbers are weak evidence, so they are reused only if the layout looks the same.
    if table.names or table.width != earlier.width or not (text := same(earlier.text)):
        return [], []
    wordy = {i for i in range(table.width) if _Profile(table.sample, i).wordy}
    return ([], []) if wordy and wordy.isdisjoint(text) else (text, labels)


def _named_exactly(table: Table, name: str, among: Sequence[int]) -> list[int]:
    return [i for i in among if table.names and names.is_among(table.names[i], {name})]


def _with_known_name(table: Table, known: set[str], among: Sequence[int]) -> list[int]:
    """Returns the columns whose name is in `known`, or failing that, ends in such a name."""
    header = table.names or [""] * table.width
    for test in names.is_among, names.ends_among:
        if found := [i for i in among if test(header[i], known)]:
            return found
    return []


def _find_text(table: Table, free: list[int], labelled: bool) -> list[int]:
    """Guesses which of the `free` columns hold the text, by their names and then their content."""
    if len(exact := _named_exactly(table, names.TEXT, free)) == 1:
        return exact
    profiles = {i: _Profile(table.sample, i) for i in free}
    used = [i for i in free if profiles[i].filled] or free
    varied = [i for i in used if not profiles[i].repeats and profiles[i].wordy]
    longest = max((profiles[i].length for i in varied), default=0)
    # A name alone can mislead: `subject` or `label_text` may hold a class, and `post` a number.
    plausible = [i for i in used if 2 * profiles[i].length > longest and not profiles[i].numeric]
    bodies = _with_known_name(table, names.BODIES, varied) or _with_known_name(
        table, names.BODIES, plausible
    )
    if len(bodies) == 1:
        headings = [i for i in _with_known_name(table, names.HEADINGS, varied) if i not in bodies]
        found = headings + bodies if len(headings) == 1 else bodies
        filled = max(profiles[i].filled for i in found)
        if any(profiles[i].filled > 2 * filled for i in varied):
            raise _unclear(table, "text", labelled)
        return found

    # The names do not settle it, so the candidates are ranked by the length of their cells.
    labels = _with_known_name(table, names.LABELS, range(table.width))
    unlabelled = [i for i in used if i not in labels] or used
    texts = [i for i in unlabelled if i in varied] or [i for i in unlabelled if profiles[i].wordy]
    texts = sorted(texts or unlabelled, key=lambda i: -profiles[i].length)
    if not texts:
        raise _unclear(table, "text", labelled)
    if table.names is None and texts[0] in varied:
        # With no header, all the candidates are joined, but one column must remain for the label.
        if labelled and len(texts) == len(used) > 1:
            texts.pop()
        return sorted(texts)
    if len(texts) > 1 and not varied and len(unlabelled) == 2:  # the other is a label or an id
        return [max(texts, key=lambda i: (not profiles[i].repeats, profiles[i].length))]
    best = profiles[texts[0]]
    stands_out = len(texts) == 1 or best.length > 3 * profiles[texts[1]].length
    has_several_bodies = sum(i in varied for i in bodies) > 1
    if has_several_bodies or not stands_out or best.numeric:
        raise _unclear(table, "text", labelled)
    return texts[:1]


def _find_flags(table: Table, free: list[int]) -> list[int]:
    """Returns the named columns that hold only 0 and 1, if there are at least two."""
    table.rows = rows = list(table.rows)
    profiles = {i: _Profile(rows, i) for i in free if table.names}
    flags = [i for i, profile in profiles.items() if profile.flags and profile.filled]
    return flags if len(flags) > 1 else []


def _find_labels(table: Table, free: list[int], multi_label: bool | None) -> list[int]:
    """Guesses the one column of labels, or two or more columns of 0 and 1, one for each label."""
    if not (found := _named_exactly(table, names.LABEL, free)):
        if multi_label and (flags := _find_flags(table, free)):
            return flags
        found = _with_known_name(table, names.LABELS, free)
        named = [_Profile(table.sample, i) for i in found]
        if not any(profile.label_like and profile.filled > 0.5 for profile in named):
            # Look at every row, since the first rows of a sorted file all have the same label.
            table.rows = rows = list(table.rows)
            profiles = {i: _Profile(rows, i) for i in free}
            likely = [i for i, p in profiles.items() if p.label_like and p.distinct > 1]
            likely = [i for i in likely if profiles[i].filled > 0.5] or likely
            filled = [i for i in free if profiles[i].filled]
            # If only one column is left, it is taken however unsuitable it is, and the checks on
            # labels then tell the user what is wrong with it.
            found = [i for i in filled if i in found or i in likely]
            found = found or [i for i in filled if profiles[i].listed] or filled
    if not found:
        raise InputError(
            f"{table.name} has no column of labels; {_describe_columns(table)}; "
            "every row needs a text and a label; see --label-file, or --label 'first word'"
        )
    if len(found) > 1:
        flags = _find_flags(table, free) if multi_label is None else []
        if len(flags) <= len({*found} - {*flags}):
            raise _unclear(table, "label", True)
        return flags
    return found


def choose(
    table: Table, given: Columns, earlier: Columns, labelled: bool, multi_label: bool | None = False
) -> Columns:
    """Chooses the text, label and weight columns.

    Columns that are `given` come first, then the `earlier` file's choice where it fits this table,
    and then guesses from names and content.
    """
    text, labels = _reuse_choice(table, earlier)
    text = [index(table, key) for key in given.text] or text
    if named := given.flags or ([] if given.label is None else [given.label]):
        labels = [index(table, key) for key in named]
    if labelled and given.text and named and (both := {*labels} & {*text}):
        raise InputError(f"column {table.key(min(both))!r} cannot be both the text and the label")
    if {*text} & {*labels}:  # the earlier choice gives way
        text, labels = (text, []) if given.text else ([], labels)
    weight = [] if given.weight is None else [index(table, given.weight)]

    def free() -> list[int]:
        return [i for i in range(table.spill_start()) if i not in (*text, *labels, *weight)]

    text = text or _find_text(table, free(), labelled and not labels)
    labels = (labels or _find_labels(table, free(), multi_label)) if labelled else []
    texts, keys, weights = ([table.key(i) for i in found] for found in (text, labels, weight))
    label, flags = (keys[0], ()) if len(keys) == 1 else (None, keys or ())
    return Columns(texts, label, table.width, flags, given.separator or earlier.separator, *weights)
