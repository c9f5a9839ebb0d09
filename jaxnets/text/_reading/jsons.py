"""Reads JSON Lines, a JSON array (streamed by item), or one object that holds all the rows."""

import decimal
import json
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, TextIO

from jaxnets._errors import InputError
from jaxnets._io.source import Source, choose_part
from jaxnets.text._reading import names
from jaxnets.text._reading.table import Table, from_records

START = re.compile(r'\s*(\{\s*"|\[\s*(\{\s*"|\[\s*["\d]|"[^\n]*"\s*(,|\]\s*$)))', re.MULTILINE)
# Numbers stay as they were written, and pandas' NaN is a missing value.
_AS_TEXT, _AS_NUMBERS = (
    json.JSONDecoder(parse_int=kind, parse_float=kind, parse_constant=lambda _: None, strict=False)
    for kind in (str, decimal.Decimal)
)
_FAULTS = json.JSONDecodeError, RecursionError, decimal.InvalidOperation
_SPACE, _PIECE = re.compile(r"\s*"), 1 << 16
_A_VALUE_A_LINE = re.compile(r"\s*(\[[^\n]*\][ \t]*\n\s*\[|\{[^\n]*\}[ \t]*\n\s*[^\s,}\]])")
_FORMS = 'write one object a line or an array of objects, as in [{"text": "...", "label": "..."}]'


def _decoder(source: Source) -> json.JSONDecoder:
    return _AS_TEXT if source.records is None else _AS_NUMBERS


def _invalid(source: Source, line: int, error: Exception) -> InputError:
    reason = getattr(error, "msg", str(error)).removesuffix(" at")
    line += getattr(error, "lineno", 1) - 1
    return InputError(f"{source.name}, line {line}: not valid JSON ({reason}); {_FORMS}")


def _decode(source: Source, text: str, line: int) -> Any:
    text = text.rstrip().removeprefix("\ufeff")
    try:
        return _decoder(source).decode(text) if text else None
    except _FAULTS as error:
        raise _invalid(source, line, error) from None


def _array_items(source: Source, text: TextIO) -> Iterator[tuple[int, Any]]:
    """Yields the numbered items of a JSON array without reading all of it first.

    The standard parser takes only whole values, so an item that is cut off is retried with more
    text.
    """
    buffer, at = text.read(_PIECE).replace("[", " ", 1), 0
    line, number, mark = 1, 1, ","  # the buffer's first line, the next item, and what precedes it
    source.begin_record(number, "item")
    while mark == ",":
        try:
            at = _SPACE.match(buffer, at).end()  # type: ignore[union-attr]
            if buffer.startswith("]", at):
                at += 1
                break
            value, end = _decoder(source).raw_decode(buffer, at)
            end = _SPACE.match(buffer, end).end()  # type: ignore[union-attr]
            after = buffer[end : end + 1]
            if after not in (",", "]"):
                raise json.JSONDecodeError("Expecting a comma or ]", buffer, end)
        except _FAULTS as error:
            cut = "Unterminated" in str(error) or len(buffer) - getattr(error, "pos", 0) < 16
            if not (cut and (more := text.read(max((len(buffer) - at) // 2, _PIECE)))):
                raise _invalid(source, line, error) from None
            buffer, at, line = buffer[at:] + more, 0, line + buffer.count("\n", 0, at)
        else:
            yield number, value
            source.begin_record(number := number + 1, "item")
            at, mark = end + 1, after
    if extra := re.compile(r"\S").search(buffer := buffer + text.read(_PIECE), at):
        raise _invalid(source, line, json.JSONDecodeError("Extra data", buffer, extra.start()))


def _rows_in(
    source: Source, document: Any, wanted: Collection[str], default_part: str
) -> Iterable[Any]:
    """Returns the rows of a whole JSON document, in whichever common layout it has."""
    if type(document) is list:
        return document
    # A single row: {"text": "...", "label": "..."}. A "description" may be that of a data set.
    text_keys = *names.BODIES - {"description"}, *wanted
    if not isinstance(document, dict) or any(type(document.get(k)) is str for k in text_keys):
        return [document]

    # A nested object counts as the list of its values, since pandas writes columns that way.
    lists = {k: [*v.values()] if type(v) is dict else v for k, v in document.items()}
    lists = {key: value for key, value in lists.items() if type(value) is list and value}
    has_column_name = any(names.ends_among(key, names.KNOWN) or key in wanted for key in lists)
    are_all_lists = len(lists) == len(document)
    is_rectangular = are_all_lists and len(lists) > 1 and len({*map(len, lists.values())}) == 1

    # Rows under a key: {"train": [{...}], "test": [{...}]}, or {"columns": [...], "data": [[...]]}.
    parts = [k for k, v in lists.items() if type(v[0]) in (dict, list) and k != "schema"]
    if parts and not (has_column_name and is_rectangular):
        rows = document[choose_part(source.name, parts, source.part, default_part)]
        if "columns" in lists and type(rows) is list and type(rows[0]) is list:
            return [lists["columns"], *rows]
        return _rows_in(source, rows, wanted, default_part)

    # Rows under their ids: {"a1": {"text": ...}, "a2": {"text": ...}}.
    are_records = (type(v) is dict and not "".join(v).isdecimal() for v in document.values())
    if not has_column_name and all(are_records):
        return document.values()

    # Columns: {"text": [...], "label": [...]}.
    are_texts = all(any(" " in str(item) for item in items[:100]) for items in lists.values())
    if is_rectangular and (has_column_name or not are_texts):
        return (dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True))

    # Texts under their classes: {"sport": ["...", "..."], "business": ["..."]}.
    if are_all_lists and not has_column_name:
        return ({names.TEXT: text, names.LABEL: key} for key in lists for text in lists[key])
    return [document]


def read_json(
    source: Source, text: TextIO, start: str, wanted: Collection[str], default_part: str
) -> Table:
    """Opens JSON as a table. `default_part` is the key to read among several lists of rows."""
    if start.lstrip().startswith("[") and not _A_VALUE_A_LINE.match(start):
        return from_records(source, _array_items(source, text), "item", wanted)
    if _A_VALUE_A_LINE.match(start) or (source.paused and start.rstrip().endswith("}")):
        records = ((n, _decode(source, line, n)) for n, line in source.numbered(text))
        return from_records(source, records, "line", wanted)
    whole, source.consumed = _decode(source, text.read(), 1), 0
    rows = _rows_in(source, whole, wanted, default_part)
    return from_records(source, enumerate(rows, 1), "item", wanted)
