"""Chooses the columns that hold the text and the label."""

import dataclasses
import itertools
import re
from collections.abc import Sequence

from jaxnets._errors import InputError
from jaxnets._io import PathLike
from jaxnets.text._reading import doubts, names
from jaxnets.text._reading.profiles import Profile, as_flag, describe_columns, is_in_a_list, profile
from jaxnets.text._reading.table import Table

Key = str | int  # a column's name, or its number from 1

_ANNOTATION = re.compile("(?i)annotat|choice|label|classif")
_MOST_COMPARED = 30  # columns, in the search for a pair
_FLAGS_PER_RIVAL = 4  # columns of 0 and 1 are the labels if they outnumber other candidates so much


@dataclasses.dataclass(frozen=True)
class Columns:
    """The columns that a user asked for, or those that were chosen in a table `width` wide."""

    text: Sequence[Key] = ()
    label: Key | None = None
    width: int | None = None
    flags: Sequence[Key] = ()  # instead of `label`: a column of 0 and 1 for each label
    separator: str | None = None  # between the labels in a cell
    weight: Key | None = None
    group: Key | None = None
    pair: bool = False  # the two columns of `text` are a pair, and not parts of one text

    @property
    def names(self) -> list[str]:
        keys = *self.text, self.label, *self.flags, self.weight, self.group
        return [key for key in keys if isinstance(key, str)]

    def __str__(self) -> str:
        text = f"text from column{'s' * (len(self.text) > 1)} {' + '.join(map(repr, self.text))}"
        if self.pair:
            text = f"pairs of texts from columns {' and '.join(map(repr, self.text))}"
        if self.flags:
            text += f", labels from columns {', '.join(map(repr, self.flags)):.200}"
        elif self.label is not None:
            text += f", label from column {self.label!r}"
        for what, key in ("weight", self.weight), ("group", self.group):
            text += "" if key is None else f", {what} from column {key!r}"
        return text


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
    rejected: str | None = None  # "drop" or "keep" the rows that a column marks as rejected
    pairs: bool | None = False  # whether a text is a pair; None to detect
    scores: bool | None = False  # whether the label is a number to predict; None to detect
    for_training: bool = False  # it adds rows to the earlier file, and is not a test for it
    keeps_records: bool = False  # see `Source.records`


def _unclear(table: Table, what: str, labelled: bool, more: str = "") -> InputError:
    options = "--text and --label" if labelled else "--text"
    return InputError(
        f"{table.name}: cannot tell which column holds the {what}; {describe_columns(table)}; "
        f"choose with {options}{more}"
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
            f"{table.name} has no column {key!r}; {describe_columns(table)}; "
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
    wordy = {i for i in range(table.width) if profile(table, i).wordy}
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
    profiles = {i: profile(table, i) for i in free}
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


def _find_pair(table: Table, free: list[int], insist: bool) -> list[int]:
    """Returns two columns whose names make them a pair, or with `insist`, the only two of text."""
    wordy = [i for i in free if profile(table, i).wordy][:_MOST_COMPARED]
    squashed = {i: names.squash(table.heading(i)) for i in wordy}

    def are_a_pair(first: int, second: int) -> bool:
        stems = {names.stem(table.heading(i)) for i in (first, second)}
        is_numbered = len(stems) == 1 and first < second and squashed[first] != squashed[second]
        is_prose = profile(table, first).prose or not stems.isdisjoint(names.BODIES)
        is_of_things = names.ends_among(min(stems), names.NAMED_THINGS | names.LABELS)
        is_couple = (squashed[first], squashed[second]) in names.COUPLES
        return is_couple or (is_numbered and min(stems) != "" and is_prose and not is_of_things)

    found = [list(two) for two in itertools.permutations(wordy, 2) if are_a_pair(*two)]
    if len(found) == 1 and not _with_known_name(table, names.BODIES, [*{*wordy} - {*found[0]}]):
        return found[0]
    if not insist:
        return []
    lettered = [i for i in free if not profile(table, i).numeric]
    for among in lettered, wordy, [i for i in wordy if profile(table, i).prose]:
        if len(among) == 2:
            return among
    raise InputError(
        f"{table.name}: cannot tell which two columns hold the pair of texts; "
        f"{describe_columns(table)}; choose with --pair A B"
    )


def _find_scores(table: Table, free: list[int]) -> list[int]:
    """Returns the columns that are likeliest to be the score.

    A score's name counts even if the cells are not numbers, so that the error is about those.
    """
    numeric = [i for i in free if profile(table, i).numeric]
    tries = (names.SCORES, numeric), (names.LABELS, numeric), (names.SCORES, free)
    named = (_with_known_name(table, known, among) for known, among in tries)
    return next(filter(None, named), numeric)


def _find_flags(table: Table, free: list[int]) -> list[int]:
    """Returns the named columns that hold only 0 and 1, and both, if there are at least two."""
    table.rows = rows = list(table.rows)
    filled = [cells for _, cells in rows if any(cells)]

    def varies(column: int) -> bool:
        return {True, False} <= {*map(as_flag, {cells[column] for cells in filled})}

    flags = [i for i in free if table.names and profile(table, i).flags and varies(i)]
    return flags if len(flags) > 1 else []


def _profile_labels(table: Table, free: list[int]) -> dict[int, Profile]:
    """Profiles the columns, over all rows if the sample may hide the labels.

    It does so if it has too few rows for labels to repeat, or is the start of a sorted file.
    """
    profiles = {i: profile(table, i) for i in free}
    has_labels = any(p.label_like for p in profiles.values())
    if again := [i for i, p in profiles.items() if p.distinct < 2 or not has_labels]:
        table.rows = rows = list(table.rows)
        if len(rows) > len(table.sample):
            profiles |= {i: Profile(rows, i) for i in again}
    return profiles


def _find_labels(table: Table, free: list[int], how: Reading) -> list[int]:
    """Guesses the one column of labels, or two or more columns of 0 and 1, one for each label."""
    outer = [i for i in free if not is_in_a_list(table, i)]
    if how.scores and (scores := _find_scores(table, outer)):
        if scores[1:] or names.ends_among(table.heading(scores[0]), names.ROW_NUMBERS):
            raise _unclear(table, "score", True)
        return scores
    exact, multi_label = _named_exactly(table, names.LABEL, outer), how.multi_label
    if len(exact) == 1 and profile(table, exact[0]).distinct > 1:
        return exact
    profiles = _profile_labels(table, free)
    likely = [i for i in free if profiles[i].label_like]
    # An annotation tool nests its labels in lists, beside columns of its own that look like labels.
    nested = [i for i in likely if i not in outer]
    if multi_label and not (exact or nested) and (flags := _find_flags(table, outer)):
        return flags

    named = [i for i in exact or _with_known_name(table, names.LABELS, outer) if profiles[i].filled]
    varied = [i for i in named if profiles[i].distinct > 1]
    if exact and varied:
        found = varied
    elif any(i in likely and profiles[i].filled > 0.5 and not profiles[i].listed for i in named):
        found = varied + [i for i in nested if _ANNOTATION.search(table.heading(i))]
    else:
        likely = [i for i in likely if profiles[i].filled > 0.5 or i in nested] or likely
        # If only one column is left, it is taken however unsuitable it is, and the checks on
        # labels then tell the user what is wrong with it.
        rest = [i for i in outer if profiles[i].filled and not profiles[i].constant]
        rest = [i for i in rest if profiles[i].listed] or rest
        scores = _with_known_name(table, names.SCORES, _find_scores(table, rest))
        found = sorted({*named, *likely}) or exact or (how.scores is None and scores) or rest
    if not found:
        raise InputError(
            f"{table.name} has no column of labels; {describe_columns(table)}; "
            "every row needs a text and a label; see --label, --label-file, or --label 'first word'"
        )
    flags = _find_flags(table, outer) if found[1:] and multi_label is None and not nested else []
    if len(flags) > _FLAGS_PER_RIVAL * len({*named, *likely} - {*flags}):
        return flags
    is_bookkeeping = names.ends_among(table.heading(found[0]), names.BOOKKEEPING)
    if len(found) > 1 or found == nested or is_bookkeeping:
        raise _unclear(table, "label", True, ", or --label-columns" * bool(flags))
    return found


def choose(table: Table, how: Reading, earlier: Columns, labelled: bool) -> Columns:
    """Chooses the columns of the text, the label, the weight and the group.

    The user's choice comes first, then the `earlier` file's where it fits this table,
    and then guesses from names and content. A guess that is in doubt raises a question.
    """
    given, (text, labels) = how.columns, _reuse_choice(table, earlier)
    text = [index(table, key) for key in given.text] or text
    if named := given.flags or ([] if given.label is None else [given.label]):
        labels = [index(table, key) for key in named]
    if labelled and given.text and named and (both := {*labels} & {*text}):
        raise InputError(f"column {table.key(min(both))!r} cannot be both the text and the label")
    if {*text} & {*labels}:  # the earlier choice gives way
        text, labels = (text, []) if given.text else ([], labels)
    weight, group = ([] if k is None else [index(table, k)] for k in (given.weight, given.group))

    def free() -> list[int]:
        return [i for i in range(table.spill_start()) if i not in (*text, *labels, *weight, *group)]

    def outer() -> list[int]:
        return [i for i in free() if not is_in_a_list(table, i)]

    guessed_text, pair = not text, given.pair or bool(how.pairs)
    if guessed_text and how.pairs is not False:
        text = _find_pair(table, sorted([*outer(), *group]), pair)
        pair = bool(text)
    if pair and len({*text}) != 2:
        raise InputError("a pair is in two different columns; name them with --pair A B")
    if not text:
        text = _find_text(table, outer(), labelled and not labels)
        is_hidden = any(profile(table, i).prose for i in free() if is_in_a_list(table, i))
        if is_hidden and not any(profile(table, i).wordy for i in text):
            raise _unclear(table, "text", labelled)
    if labelled and not labels:
        labels = _find_labels(table, free(), how)
        if len(labels) == 1:
            doubts.check_labels(table, text, labels[0])
        if earlier.label is not None or earlier.flags:
            doubts.check_other_label(table, outer(), earlier.flags or [earlier.label])
    if guessed_text and earlier.text:
        doubts.check_other_text(table, text, outer(), earlier.text)
    elif guessed_text and not pair:
        doubts.check_unread_texts(table, text, labels, outer())

    texts, keys = ([table.key(i) for i in found] for found in (text, labels if labelled else []))
    label, flags = (keys[0], ()) if len(keys) == 1 else (None, keys or ())
    weight_key, group_key = (table.key(found[0]) if found else None for found in (weight, group))
    separator = given.separator or earlier.separator
    return Columns(texts, label, table.width, flags, separator, weight_key, group_key, pair)
