"""Finds the values inside nested objects and lists, and inside cells that hold them as text."""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

EACH = "[]."  # in a column's name, it stands for each item of a list: `labels[].name`
_INDEX = re.compile(r"\[?(\d+)\]?(?:\.|(?=\[)|$)")
_LONGEST_PARSED = 100_000  # characters


def flatten(record: Any, prefix: str = "") -> dict[Any, Any]:
    """Returns a record's values by dotted key, or by position if it is not a dict.

    >>> flatten({"data": {"text": "hi"}, "labels": [{"name": "a"}, {"name": "b"}]})
    {'data.text': 'hi', 'labels[].name': ['a', 'b']}
    """
    if not isinstance(record, Mapping):
        if record is None:
            return {}
        return dict(enumerate(record if type(record) is list else [record]))
    flat: dict[Any, Any] = {}
    for key, value in record.items():
        if type(value) is dict:
            flat |= flatten(value, f"{prefix}{key}.")
        elif type(value) is list and value and all(type(item) is dict for item in value):
            gathered: dict[str, list[Any]] = {}
            for item in value:
                for path, inner in flatten(item, f"{prefix}{key}{EACH}").items():
                    gathered.setdefault(path, []).extend(_as_list(inner))
            flat |= {path: values or None for path, values in gathered.items()}
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _as_list(value: Any) -> list[Any]:
    return value if type(value) is list else [] if value is None else [value]


def parse(cell: str) -> Any:
    """Returns the object or list that a cell spells in JSON or Python, or else the cell."""
    text = cell.strip()
    if text[:1] + text[-1:] in ("{}", "[]", "()") and len(text) < _LONGEST_PARSED:
        for parser in json.loads, ast.literal_eval:
            faults = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
            with contextlib.suppress(*faults), warnings.catch_warnings(action="ignore"):
                value = parser(text)
                return value if isinstance(value, dict | list | tuple | set) else cell
    return cell


def reach(value: Any, path: str) -> Any:
    """Returns what `path` leads to, or None. A list with no index gives all its items' values.

    >>> reach({"a": [{"b": "x"}, {"b": "y"}]}, "a[1].b"), reach({"a": '[{"b": "x"}]'}, "a.b")
    ('y', ['x'])
    """
    if not path:
        return value
    value = parse(value) if isinstance(value, str) else value
    if type(value) is list:
        if index := _INDEX.match(path):
            i = int(index[1])
            return reach(value[i], path[index.end() :]) if i < len(value) else None
        rest = path.removeprefix("[]").removeprefix(".")
        return [found for item in value for found in _as_list(reach(item, rest))] or None
    for key in value if isinstance(value, Mapping) else ():
        if f"{path}.".startswith((f"{key}.", f"{key}[")):  # a key may have dots in it
            found = reach(value[key], path.removeprefix(str(key)).removeprefix("."))
            if found is not None:
                return found
    return None
