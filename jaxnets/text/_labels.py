"""Normalises and checks labels, numbers the classes, and splits cells of several labels."""

import collections
import numbers
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxnets._errors import InputError, notice

MOST_CLASSES = 5000
_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)(?:\.0+|,00?)")
_INVISIBLE = dict.fromkeys(map(ord, "\0\u200b\ufeff"))
_GROUPS_SHOWN = 5
DECIMAL = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?")
_MOST_GRADES = 5  # up to this many distinct numbers may well be meant as classes
_SEPARATORS = ",;|# "
_USUAL_FRACTIONS = {"0", "00", "25", "5", "50", "75"}
_MARK = re.compile(r"[\s,;|]*__label__")
_QUOTED = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\"""")
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|(.))")


def tidy(label: str) -> str:
    """Normalises a label, so that labels that look the same in a spreadsheet are equal.

    >>> tidy(" Cafe\\u0301  bar "), tidy("1.0"), tidy("1.10"), tidy("NA")
    ('Café bar', '1', '1.10', 'NA')
    """
    label = " ".join(unicodedata.normalize("NFC", label).translate(_INVISIBLE).split())
    return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(label)) else label


def lookalike_key(label: str) -> str:
    """Returns a key that is equal for labels that were probably meant to be the same."""
    return unicodedata.normalize("NFKC", tidy(label)).casefold().rstrip(".")


def warn_of_lookalikes(places: Mapping[str, str]) -> None:
    """Warns of labels that differ only trivially. `places` says where each label first occurs."""
    groups = collections.defaultdict[str, list[str]](list)
    for label in places:
        groups[lookalike_key(label)].append(label)
    alike = [group for group in groups.values() if len(group) > 1]
    for first, second, *_ in alike[:_GROUPS_SHOWN]:
        how = "case" if first.casefold() == second.casefold() else "case, width or a full stop"
        notice(
            f"warning: {places[second]}: the labels {first!r:.60} and {second!r:.60} differ only "
            f"in {how}, and count as two classes."
        )
    if more := alike[_GROUPS_SHOWN:]:
        notice(f"warning: {len(more):,} more labels have such a twin.")


def check_classes(
    subject: str, classes: Collection[str], rows: int | None, remedy: str = ""
) -> None:
    """Raises if there are too few classes or too many.

    With the number of `rows`, it also raises if nearly every row has a class of its own.
    """
    count = len(classes)
    if count < 2:
        got = f"only {next(iter(classes))!r:.60}" if classes else "none"
        raise InputError(f"{subject}: expected at least two classes, got {got}{remedy}")
    if rows is not None and rows >= 10 and count > 0.8 * rows:
        raise InputError(
            f"{subject}: nearly all labels are distinct ({count:,} in {rows:,} rows), "
            f"as ids or texts would be{remedy}"
        )
    if count > MOST_CLASSES:
        raise InputError(
            f"{subject}: {count:,} classes are over the limit of {MOST_CLASSES:,}; "
            f"merge the rare ones{remedy}"
        )


def in_order(labels: Collection[Any]) -> list[Any]:
    """Sorts labels by value if all are numbers or integers written as text, or else by name."""
    if all(isinstance(c, numbers.Real) or re.fullmatch(r"-?\d{1,18}", str(c)) for c in labels):
        return sorted(labels, key=lambda label: (float(label), str(label)))
    return sorted(labels, key=str)


def is_missing(label: Any) -> bool:
    same = label == label  # pandas' NA gives NA, which has no truth value
    return label is None or not (isinstance(same, bool | np.bool_) and same)


def name_of(label: Any) -> str:
    """Returns a label's class name. 1.0 is `"1"`, as pandas makes floats of integers with gaps."""
    whole = isinstance(label, float | np.floating) and float(label).is_integer()
    return str(int(label) if whole else label)


def key_of(label: Any) -> str:
    """Returns a key that is equal for the labels of one class, and empty for a blank label."""
    return tidy(name_of(label))


def _merged(labels: Iterable[Any]) -> dict[str, Any]:
    """Returns each class by its key: the label as given, or tidied if it has several spellings."""
    classes: dict[str, Any] = {}
    for label in labels:
        label = label.item() if isinstance(label, np.bool_ | np.number | np.str_) else label
        first = classes.setdefault(key := key_of(label), label)
        if first != label:
            classes[key] = key
    return classes


def number(
    labels: Sequence[Any], classes: Any, rows: np.ndarray | None = None
) -> tuple[np.ndarray, tuple[Any, ...]]:
    """Returns each label's index among the classes, and the classes.

    Where texts have several labels, `rows` gives the text of each label, for error messages.
    """
    try:
        distinct = dict.fromkeys(labels)
    except TypeError as error:
        raise TypeError(f"labels: expected strings or numbers ({error})") from None
    for missing in filter(is_missing, distinct):
        position = next(i for i, label in enumerate(labels) if label is missing)
        position = position if rows is None else int(rows[position])
        raise InputError(
            f"labels: expected one for every text, got {missing} at position {position}; "
            "leave such rows out"
        )
    known = _merged(in_order(_merged(distinct).values()) if classes is None else classes)
    check_classes("labels", known, len(labels) if classes is None else None)
    places = {key: i for i, key in enumerate(known)}
    if unknown := [label for label in distinct if key_of(label) not in places]:
        raise InputError(f"labels: expected one of {', '.join(known):.200}, got {unknown[0]!r}")
    place = {label: places[key_of(label)] for label in distinct}
    y = np.fromiter(map(place.__getitem__, labels), np.int32, len(labels))
    return y, tuple(known.values())


def look_like_scores(labels: Collection[str], whole: bool = False) -> bool:
    """Whether these distinct labels are many numbers, and unless `whole` will do, some fractions.

    A few may be something else, such as a mistyped number.
    """
    values = [label for label in labels if DECIMAL.fullmatch(label)]
    has_fractions = any(not value.lstrip("+-").isdecimal() for value in values)
    return len(values) > max(_MOST_GRADES, 0.9 * len(labels)) and (whole or has_fractions)


def warn_of_scores(subject: str, classes: Collection[str], remedy: str) -> None:
    if look_like_scores(classes):
        notice(
            f"warning: {subject}: the labels look like scores ({', '.join([*classes][:3]):.60}, "
            f"...), but count as {len(classes):,} classes with no order; {remedy}."
        )


def split(cell: str, separator: str | None) -> list[str]:
    """Splits a cell into labels: at `separator`, or as a Python, JSON or fastText list.

    >>> split("['bill', 'ship']", None), split("__label__a,__label__b", None), split("a; b", ";")
    (['bill', 'ship'], ['a', 'b'], ['a', 'b'])
    """
    if "__label__" in (cell := cell.strip()):
        parts = _MARK.split(cell)
    elif _is_list(cell):
        quoted = [single or double for single, double in _QUOTED.findall(cell)]
        quoted = [_ESCAPE.sub(lambda m: chr(int(m[1], 16)) if m[1] else m[2], q) for q in quoted]
        parts = quoted or cell[1:-1].split("," if "," in cell else None)
    else:
        parts = cell.split(separator) if separator else [cell]
    return list(dict.fromkeys(filter(None, map(tidy, parts))))


def _is_list(cell: str) -> bool:
    return cell[:1] + cell[-1:] == "[]"


def find_separator(counts: Mapping[str, int], insist: bool = False) -> str | None:
    """Returns the separator between labels in these cells, "" if they are lists, or else None.

    `counts` says how often each cell occurs. A single name such as "Arts, Culture" has a comma too,
    but its parts never fill a cell alone and always keep their positions. With `insist`, any
    separator that occurs is accepted, except for a space or `#`.
    """
    are_lists = all(map(_is_list, counts)) or any("__label__" in cell for cell in counts)
    if are_lists and any(len(split(cell, None)) != 1 for cell in counts):
        return ""
    evidence = {s: _evidence(counts, s) for s in _SEPARATORS if any(s in cell for cell in counts)}
    if any(cell.startswith("#") or cell.endswith("#") for cell in counts):  # a hashtag, or C#
        evidence.pop("#")
    evident = [s for s, share in evidence.items() if share > (0.9 if s == " " else 2 / 3)]
    others = [s for s in evidence if insist and s not in " #"]
    return max(evident or others, key=evidence.__getitem__, default=None)


def _evidence(counts: Mapping[str, int], separator: str) -> float:
    """Returns the share of the parts of split cells that behave as labels.

    A part does so if it also fills a cell alone, or if it comes first in one cell and later in
    another.
    """
    parts = {cell: [part.strip() for part in cell.split(separator)] for cell in counts}
    several = {cell: own for cell, own in parts.items() if len(own) > 1}
    if all(DECIMAL.fullmatch(cell) for cell in counts) and (
        {own[1] for own in several.values()} <= _USUAL_FRACTIONS
        or any(own[0] == own[1] for own in several.values())
    ):
        return 0  # numbers with a decimal comma
    free = {own[0] for own in parts.values() if len(own) == 1}
    distinct = {part for own in parts.values() for part in own}
    moving = {own[0] for own in several.values()} & {p for own in several.values() for p in own[1:]}
    if separator != " " or 2 * len(distinct) < len(counts):  # the words of phrases move about too
        free |= moving
    hits = sum(counts[cell] * sum(part in free for part in own) for cell, own in several.items())
    return hits / sum(counts[cell] * len(own) for cell, own in several.items())


def warn_of_lists(subject: str, labels: Sequence[Any], remedy: str) -> None:
    """Warns if labels that each count as one class look like lists of several."""
    counts = collections.Counter(labels)
    examples: list[Any] = [label for label in counts if isinstance(label, tuple | frozenset)]
    cells = {label: count for label, count in counts.items() if isinstance(label, str)}
    if not examples and (separator := find_separator(cells, insist=True)) is not None:
        is_likely = not separator or _evidence(cells, separator) > 1 / 3
        examples = [cell for cell in cells if is_likely and len(split(cell, separator)) > 1]
    if examples:
        notice(
            f"warning: {subject}: {examples[0]!r:.60} looks like a list, but counts as one class; "
            f"{remedy}."
        )
