"""JSON Lines, and a JSON array an item at a time."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from jaxnets._errors import InputError
from jaxnets._io.source import RecordTooLong, Source, too_long
from jaxnets.text._reading.table import Table, from_records, numbered

START = re.compile(r'\s*(\{\s*"|\[\s*(\{\s*"|\[\s*["\d]|"[^\n]*"\s*(,|\]\s*$)))', re.MULTILINE)
# Numbers stay as they were written, and pandas' NaN is a missing value.
_DECODER = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False
)
_SPACE = re.compile(r"\s*")
_LIST_A_LINE = re.compile(r"\s*\[[^\n]*\][ \t]*\n\s*\[")
_FORMS = 'write one object a line or an array of objects, as in [{"text": "...", "label": "..."}]'


def _invalid(source: Source, line: int, error: Exception) -> InputError:
    reason = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else error
    return InputError(f"{source.name}, line {line}: not valid JSON ({reason}); {_FORMS}")


def _lines(source: Source, text: TextIO) -> Iterator[tuple[int, Any]]:
    for number, line in numbered(source, text):
        try:
            line = line.strip().removeprefix("\ufeff")
            yield number, _DECODER.decode(line) if line else None
        except (json.JSONDecodeError, RecursionError) as error:
            raise _invalid(source, number, error) from None


class _Array:
    """The standard parser takes whole values only, so an item is retried as more text comes."""

    def __init__(self, source: Source, text: TextIO) -> None:
        self._source, self._text = source, text
        self._buffer, self._at, self._lines_before = "", 0, 0

    def _line(self, at: int) -> int:
        return self._lines_before + self._buffer.count("\n", 0, at) + 1

    def _more(self) -> bool:
        rest = self._buffer[self._at :]
        if more := self._text.read(max(len(rest) // 2, 1 << 16)):
            self._lines_before, self._buffer, self._at = self._line(self._at) - 1, rest + more, 0
        return bool(more)

    def _next_mark(self) -> str:
        """The next character that is not a space, which stays unread; "" at the end."""
        while True:
            self._at = _SPACE.match(self._buffer, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._more():
                return self._buffer[self._at : self._at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or len(self._buffer) - error.pos < 16
                if not (cut and self._more()):
                    raise
            else:
                if len(self._buffer) - end > 2 or not self._more():  # a number might go on
                    self._at = end
                    return value

    def _expect(self, marks: tuple[str, ...], what: str) -> str:
        if (mark := self._next_mark()) not in marks:
            raise json.JSONDecodeError(f"Expecting {what}", self._buffer, self._at)
        self._at += 1
        return mark

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        number = 1
        try:
            self._expect(("[",), "[")
            while self._next_mark() != "]":
                yield number, self._value()
                number, self._source.pending = number + 1, 0
                if self._next_mark() != "]":
                    self._expect((",",), "a comma or ]")
            self._at += 1
            self._expect(("",), "the end of the file")
        except (json.JSONDecodeError, RecursionError) as error:
            raise _invalid(self._source, self._line(getattr(error, "pos", 0)), error) from None
        except RecordTooLong:
            raise too_long(f"{self._source.name}, item {number}") from None


def read_json(source: Source, text: TextIO, start: str) -> Table:
    if start.lstrip().startswith("[") and not _LIST_A_LINE.match(start):
        return from_records(source, iter(_Array(source, text)), "item")
    if re.match(r"\s*\{[ \t]*\n", start):
        raise InputError(f"{source.name} is a single JSON object over many lines; {_FORMS}")
    first = next(records := _lines(source, text))
    # Whole columns or a list of records, rather than one record.
    whole = isinstance(first[1], dict) and not any(type(v) is str for v in first[1].values())
    if whole and not source.paused and "\n" not in start.strip():
        raise InputError(f"{source.name} is a single JSON object; {_FORMS}")
    return from_records(source, itertools.chain([first], records), "line")
