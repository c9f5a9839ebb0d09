"""Labels: their spelling, their classes, and splits that keep each class's share."""

import collections
import numbers
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jaxnets._errors import InputError, notice

MOST_CLASSES = 5000
_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)(?:\.0+|,00?)")
_INVISIBLE = dict.fromkeys(map(ord, "\0\u200b\ufeff"))
_GROUPS_SHOWN = 5


def tidy(label: str) -> str:
    """One spelling for what a spreadsheet shows as one label.

    >>> tidy(" Cafe\\u0301  bar "), tidy("1.0"), tidy("1.10"), tidy("NA")
    ('Café bar', '1', '1.10', 'NA')
    """
    label = " ".join(unicodedata.normalize("NFC", label).translate(_INVISIBLE).split())
    return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(label)) else label


def likeness(label: str) -> str:
    """The same for labels that were probably meant as one."""
    return unicodedata.normalize("NFKC", tidy(label)).casefold().rstrip(".")


def warn_of_lookalikes(places: Mapping[str, str]) -> None:
    """`places` says where each label first stands."""
    groups = collections.defaultdict[str, list[str]](list)
    for label in places:
        groups[likeness(label)].append(label)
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
    """Raises unless there is something to learn. Without `rows`, any class may be rare."""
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
    """Numbers by value, written as text or not, and anything else by name."""
    if all(isinstance(c, numbers.Real) or re.fullmatch(r"-?\d{1,18}", str(c)) for c in labels):
        return sorted(labels, key=lambda label: (float(label), str(label)))
    return sorted(labels, key=str)


def _is_missing(label: Any) -> bool:
    same = label == label  # pandas' NA gives NA, which has no truth value
    return label is None or not (isinstance(same, bool | np.bool_) and same)


def _name(label: Any) -> str:
    """A column of whole numbers turns to floats in pandas, if one was ever missing."""
    whole = isinstance(label, float | np.floating) and float(label).is_integer()
    return str(int(label) if whole else label)


def number(labels: Sequence[Any], classes: Any) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each label's place among the classes, and their names."""
    try:
        distinct = dict.fromkeys(labels)
    except TypeError:
        raise TypeError("labels: expected one string or number for each text, got lists") from None
    for missing in filter(_is_missing, distinct):
        position = next(i for i, label in enumerate(labels) if label is missing)
        raise InputError(
            f"labels: expected one for every text, got {missing} at position {position}; "
            "leave such rows out"
        )
    names = tuple(dict.fromkeys(map(_name, in_order(distinct) if classes is None else classes)))
    check_classes("labels", names, len(labels) if classes is None else None)
    places = {name: i for i, name in enumerate(names)}
    if unknown := [label for label in distinct if _name(label) not in places]:
        raise InputError(f"labels: expected one of {', '.join(names):.200}, got {unknown[0]!r}")
    place = {label: places[_name(label)] for label in distinct}
    return np.array([place[label] for label in labels], np.int32), names


def stratified(labels: np.ndarray, count: int, seed: int = 0) -> np.ndarray:
    """True for about `count` rows, at most half of all, with a like share of each class."""
    chosen = np.zeros(len(labels), bool)
    by_class = np.lexsort([np.random.default_rng(seed).random(len(labels)), labels])
    chosen[by_class[np.arange(count) * len(labels) // max(count, 1)]] = True
    return chosen & (np.bincount(labels)[labels] > 1)  # a class's only row has to train
