"""Recognises cells that list several labels, and splits them."""

import collections
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxnets._errors import notice
from jaxnets.text._labels import DECIMAL, tidy

_SEPARATORS = ",;|# "
_USUAL_FRACTIONS = {"0", "00", "25", "5", "50", "75"}
_MARK = re.compile(r"[\s,;|]*__label__")
_QUOTED = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\"""")
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|(.))")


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
