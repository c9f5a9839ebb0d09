"""Normalises and checks labels, and numbers the classes."""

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


def encode_labels(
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
