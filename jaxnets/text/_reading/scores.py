"""Recognises a column of scores, and reads its numbers."""

import re
from collections.abc import Collection, Mapping

from jaxnets._errors import InputError
from jaxnets.text._labels import DECIMAL, look_like_scores
from jaxnets.text._reading import names
from jaxnets.text._tasks.score import LARGEST

MISSING = re.compile(r"(?i)#?n/?a|nan|null|none|-")  # as R, pandas, SQL and spreadsheets write it
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")


def are_evident(heading: str, labels: Collection[str]) -> bool:
    """Whether a column with these distinct labels evidently holds scores, and not classes."""
    given = [label for label in labels if not MISSING.fullmatch(label)]
    is_named = names.ends_among(heading, names.SCORES)
    return not names.ends_among(heading, names.CLASSES) and look_like_scores(given, is_named)


def as_numbers(places: Mapping[str, str]) -> dict[str, float]:
    """Returns the value of each distinct cell. `places` says where each first occurs.

    The cells may have a decimal comma, unless each of their commas could separate thousands.
    """
    commas = [cell for cell in places if "," in cell]
    if commas and all(map(_THOUSANDS.fullmatch, commas)):
        raise InputError(
            f"{places[commas[0]]}: the comma in {commas[0]!r:.40} may mark decimals or thousands; "
            "write the scores with a decimal point, and nothing between thousands"
        )
    for cell, place in places.items():
        if not (DECIMAL.fullmatch(cell) and abs(float(cell.replace(",", "."))) <= LARGEST):
            raise InputError(
                f"{place}: expected a score, got {cell!r:.40}; correct it, or name the scores' "
                "column with --label, or for classes pass --single-label"
            )
    return {cell: float(cell.replace(",", ".")) for cell in places}
