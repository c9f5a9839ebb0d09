"""Converts a value from any table to what a cell of CSV, JSON, Excel or Parquet can hold."""

import datetime
import json
import math
import re
from decimal import Decimal
from typing import Any

# Some spreadsheets skip spaces and control characters first, or accept the full-width signs.
_FORMULA = re.compile(r"[\t\r]|[\s\0-\x1f\ufeff]*[-=+@\uff0d\uff1d\uff0b\uff20]")
_NEGATIVE = re.compile(r" *-[0-9]*[.,]?[0-9]+([eE][-+]?[0-9]+)?")
# What a workbook's XML cannot hold, and what would be taken for the escape of such a character.
_ESCAPED_IN_EXCEL = re.compile(r"[\0-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9a-fA-F]{4}_)")
_EXCEL_DIGITS = 15
_TIMES = datetime.date, datetime.time, datetime.timedelta


def as_json(value: Any) -> str:
    """A `Decimal` keeps its digits. A value that JSON has no type for becomes text."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{as_json(str(k))}: {as_json(v)}' for k, v in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_json, value))}]"
    if value is None or value != value:
        return "null"
    is_number = isinstance(value, int | float | Decimal) and abs(value) != math.inf
    return as_text(value) if is_number else json.dumps(as_text(value), ensure_ascii=False)


def as_text(value: Any) -> str:
    if isinstance(value, str):  # JSON may hold a lone surrogate, which UTF-8 cannot
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict | list | tuple):
        return as_json(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if value is None or value != value:
        return ""
    return json.dumps(value) if isinstance(value, bool) else str(value)


def never_a_formula(value: Any) -> Any:
    """Puts an apostrophe before a string that a spreadsheet would take for a formula."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def as_csv_cell(value: Any) -> str:
    """A CSV file has its numbers as text, and a negative one needs no apostrophe."""
    text = as_text(value)
    return text if _NEGATIVE.fullmatch(text) else never_a_formula(text)


def as_excel_value(value: Any) -> Any:
    """Returns a number or a time that Excel holds exactly as it is, and anything else as text."""
    if isinstance(value, int | Decimal):
        exact = Decimal(value)
        is_exact = len(exact.as_tuple().digits) <= _EXCEL_DIGITS and abs(exact.adjusted()) < 300
    else:
        is_time = isinstance(value, _TIMES) and not getattr(value, "tzinfo", None)
        is_exact = is_time or (isinstance(value, float) and math.isfinite(value))
    if is_exact:
        return value
    return _ESCAPED_IN_EXCEL.sub(lambda match: f"_x{ord(match[0]):04X}_", as_text(value)) or None


def as_arrow_value(value: Any) -> Any:
    """Converts the numbers of JSON, which are read as `Decimal`, to integers and floats."""
    if isinstance(value, dict):
        return {key: as_arrow_value(own) for key, own in value.items()}
    if isinstance(value, list):
        return list(map(as_arrow_value, value))
    if isinstance(value, Decimal):
        return int(value) if value.as_tuple().exponent == 0 else float(value)
    return as_text(value) if isinstance(value, str) else value
