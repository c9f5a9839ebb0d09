"""`Table`, the common form in which every file format is read."""

import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxnets._errors import InputError
from jaxnets._io.source import Source

# The header and the columns are detected in a sample of at most this size.
SAMPLE_ROWS, SAMPLE_BYTES = 5000, 8 << 20

Row = tuple[Any, list[str]]  # where it starts (a number from 1, or a file's name), and its cells


class ListCell(str):
    """A cell that held a list of zero or several `items`. As a string, spaces join them."""

    items: tuple[str, ...]


@dataclasses.dataclass
class Table:
    """Rows of `width` cells each. `rows` yields all of them, including those in `sample`."""

    name: str
    names: list[str] | None  # of the columns
    width: int
    sample: list[Row]
    rows: Iterable[Row]
    unit: str = "line"  # what a row's number counts, for messages

    def place(self, number: Any) -> str:
        return f"{self.name}, {self.unit} {number}"

    def key(self, column: int) -> str | int:
        """Returns what the user would call a column: its name if unique, or else its number."""
        name = self.names[column] if self.names else ""
        return name if name and (self.names or []).count(name) == 1 else column + 1

    def spill_start(self) -> int:
        """Returns the index of the first trailing column that is unnamed and mostly empty.

        Such columns usually come from a text with an unquoted delimiter. With none, the result is
        `width`.
        """
        first = max((i + 1 for i, name in enumerate(self.names or ()) if name), default=0)
        used = sum(any(cells[first:]) for _, cells in self.sample)
        return first if first > 1 and 2 * used < len(self.sample) else self.width


def peek(source: Source, rows: Iterator[Any]) -> tuple[list[Any], Iterator[Any]]:
    """Returns a sample of the first rows, and an iterator over all the rows.

    The sample stops early rather than wait for a pipe that has paused.
    """
    sample, last_line = [], source.head.count(b"\n") if source.paused else float("inf")
    for row in rows:
        sample.append(row)
        if len(sample) == SAMPLE_ROWS or source.consumed > SAMPLE_BYTES or row[0] >= last_line:
            break
    return sample, itertools.chain(sample, rows)


def to_cell(value: Any) -> str:
    """Converts a JSON, Parquet or spreadsheet value to the text that a CSV file would have."""
    if isinstance(value, str):
        return value
    if value is None or value != value:
        return ""
    if isinstance(value, list):
        if len(items := tuple(map(to_cell, value))) == 1:
            return items[0]
        cell = ListCell(" ".join(items))
        cell.items = items
        return cell
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return json.dumps(value) if isinstance(value, bool) else str(value)


def _flatten(record: Any, prefix: str = "") -> dict[Any, Any]:
    """Returns a record's values by dotted key, or by position if it is not a dict."""
    if not isinstance(record, Mapping):
        if record is None:
            return {}
        return dict(enumerate(record if type(record) is list else [record]))
    flat: dict[Any, Any] = {}
    for key, value in record.items():
        flat |= _flatten(value, f"{prefix}{key}.") if type(value) is dict else {prefix + key: value}
    return flat


def from_records(source: Source, records: Iterable[tuple[int, Any]], unit: str) -> Table:
    """Makes a table of numbered dicts, lists or strings. Nested keys are joined with dots."""
    sample, flat = peek(source, ((number, _flatten(record)) for number, record in records))
    keys = list(dict.fromkeys(key for _, record in sample for key in record))
    if len(keys) > 1000:
        raise InputError(
            f"{source.name} has {len(keys):,} keys; give a record for each text, "
            'as pandas writes with to_json(orient="records")'
        )

    def rows(records: Iterable[tuple[int, dict[Any, Any]]]) -> Iterator[Row]:
        for number, record in records:
            yield number, [to_cell(record.get(key)) for key in keys or [0]]

    names = list(map(str, keys)) if any(isinstance(key, str) for key in keys) else None
    return Table(source.name, names, len(keys) or 1, list(rows(sample)), rows(flat), unit)
