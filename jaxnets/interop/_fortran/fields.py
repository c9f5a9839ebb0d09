"""Parses numbers in the forms in which Fortran programs write them."""

import contextlib
import itertools
import re

_NUMBER = re.compile(
    r"(?P<mantissa>[+-]?(?:\d+(?:\.\d*)?|\.\d+))"
    r"(?:[edq](?P<exponent>[+-]?\d+)|(?P<letterless>[+-]\d+))?"
    r"|(?P<special>[+-]?(?:nan|inf|infinity))(?:\(\w*\))?",
    re.ASCII | re.IGNORECASE,
)
_BEFORE_A_SIGNED_REAL = re.compile(r"(?<=[\d.])(?=[+-](?:\d*\.|[iI]nf))")
_EXPONENT = re.compile(r".*(?:[edq][+-]\d+|[+-]\d{3})", re.IGNORECASE)
_PLAIN = re.compile(r"[-+.eE0-9 \t\r\n]*")
# Separators, quotes around names, the NULs that pad an uninitialised string, Ctrl-Z and the BOM.
_TO_SPACES = str.maketrans(dict.fromkeys(",;'\"\0\x1a\ufeff", " "))


def to_real(word: str) -> float | None:
    """Parses one Fortran real, or returns None if `word` is not one.

    >>> to_real("1.5D+02"), to_real("1.0-100"), to_real("-Infinity"), to_real("*****")
    (150.0, 1e-100, -inf, None)
    """
    match = _NUMBER.fullmatch(word.replace("\N{MINUS SIGN}", "-"))
    if not match or (match["letterless"] and "." not in match["mantissa"]):  # 2024-01 is a date
        return None
    exponent = match["exponent"] or match["letterless"] or 0
    return float(match["special"] or f"{match['mantissa']}e{exponent}")


def _equal_fields(word: str) -> list[str]:
    """Splits `word` into fields of one fixed-width format, or returns `[word]` if none fits."""
    points = [i for i, character in enumerate(word) if character == "."]
    ends = [point + len(word) - points[-1] for point in points]
    pieces = [word[start:end] for start, end in itertools.pairwise([0, *ends])]
    # Only the first field may be shorter, because its leading blanks were stripped.
    even = {len(piece) for piece in pieces[1:]} == {max(map(len, pieces), default=0)}
    plain = all(piece.rpartition(".")[2].isdecimal() or piece.endswith(".") for piece in pieces)
    return pieces if even and (plain or all(map(_EXPONENT.fullmatch, pieces))) else [word]


def to_reals(word: str) -> list[float] | None:
    """Parses one number, or several fixed-width fields with no space between. Else returns None.

    >>> to_reals("0.25E+010.50E-01"), to_reals("-1.5-12.25"), to_reals("1.2.3")
    ([2.5, 0.05], [-1.5, -12.25], None)
    """
    if (value := to_real(word)) is not None:
        return [value]
    for pieces in (_equal_fields(word), _BEFORE_A_SIGNED_REAL.split(word)):
        values = [value for value in map(to_real, pieces) if value is not None]
        if len(values) == len(pieces):
            return values
    return None


def split_line(line: str, most_repeats: int) -> list[float | str]:
    """Returns the values of a list-directed or fixed-width line. Non-numbers stay as strings.

    Raises OverflowError if repeat counts add up to more than `most_repeats`.

    >>> split_line(" 'dense', 2*1.5D0 -1.0-2.0", 100)
    ['dense', 1.5, 1.5, -1.0, -2.0]
    """
    if _PLAIN.fullmatch(line):
        with contextlib.suppress(ValueError):
            return list(map(float, line.split()))
    values: list[float | str] = []
    for word in line.translate(_TO_SPACES).split():
        if repeat := re.fullmatch(r"([1-9][0-9]*)\*([^*]+)", word):
            if (most_repeats := most_repeats - int(repeat[1][:20])) < 0:
                raise OverflowError(word)
            value = to_real(repeat[2])
            values += [repeat[2] if value is None else value] * int(repeat[1])
        else:
            values += to_reals(word) or [word]
    return values


def not_a_number(word: str) -> str:
    """Returns the end of an error message about a word found where a number was expected."""
    hint = "; Fortran writes asterisks for a number too wide for its field" if "**" in word else ""
    return f"got {word[:40]!r}{hint}"
