"""`Table`, the common form in which every file format is read."""

import dataclasses
import itertools
import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from jaxnets._errors import InputError
from jaxnets._io.source import Source
from jaxnets.text._reading.nested import EACH, flatten, reach

# The header and the columns are detected in a sample of at most this size.
SAMPLE_ROWS, SAMPLE_BYTES = 5000, 8 << 20
_MOST_KEYS = 1000

Row = tuple[Any, list[str]]  # where it starts (a number from 1, or a file's name), and its cells


class ListCell(str):
    """A cell that held a list of zero or several `items`. As a string, spaces join them.

    A list of lists is one item: its JSON.
    """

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
    profiles: dict[int, Any] = dataclasses.field(default_factory=dict)  # see `profiles.profile`
    header: int = 0  # the number of the row that has the `names`, if one has

    def place(self, number: Any) -> str:
        return f"{self.name}, {self.unit} {number}"

    def key(self, column: int) -> str | int:
        """Returns what the user would call a column: its name if unique, or else its number."""
        name = self.heading(column)
        return name if name and (self.names or []).count(name) == 1 else column + 1

    def heading(self, column: int) -> str:
        return self.names[column] if self.names else ""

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
        is_flat = not any(isinstance(item, list) for item in value)
        if len(items := tuple(map(to_cell, value))) == 1 and is_flat:
            return items[0]
        cell = ListCell(" ".join(items))
        cell.items = items if is_flat else (json.dumps(value, default=str),)
        return cell
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return json.dumps(value) if isinstance(value, bool) else str(value)


def _columns_of(records: list[dict[Any, Any]]) -> dict[Any, Any]:
    """Returns the keys that make columns, each with the key that fills its gaps.

    A tool may write `"topic": "a"` for one label and `"topic": {"choices": ["a", "b"]}` for two.
    Then `topic.choices` fills the gaps in `topic`, and is no column of its own.
    """
    columns = {key: key for record in records for key in record}
    for key in list(columns) if len(columns) <= _MOST_KEYS else ():
        inner = [other for other in columns if str(other).startswith((f"{key}.", f"{key}{EACH}"))]
        if not inner or key not in columns:
            continue
        if all(record.get(key) in (None, []) for record in records):
            del columns[key]
        elif len(inner) == 1 and not any(
            key in record and inner[0] in record for record in records
        ):
            columns[key] = columns.pop(inner[0])
    return columns


def _paths(wanted: Collection[str]) -> list[str]:
    return [name for name in wanted if "." in name or "[" in name]


def from_records(
    source: Source, records: Iterable[tuple[int, Any]], unit: str, wanted: Collection[str] = ()
) -> Table:
    """Makes a table of numbered dicts, lists or strings. Nested keys are joined with dots.

    A name in `wanted` that is a path into the records, such as `tags[0].name`, is a column too.
    """
    paths = _paths(wanted)

    def values(number: int, record: Any) -> dict[Any, Any]:
        if source.records is not None:
            source.records[number] = record
        flat = flatten(record)
        for path in paths:
            if path not in flat and (value := reach(record, path)) is not None:
                flat[path] = value
        return flat

    sample, flat = peek(source, ((number, values(number, record)) for number, record in records))
    keys = _columns_of([record for _, record in sample])
    if len(keys) > _MOST_KEYS:
        raise InputError(
            f"{source.name} has {len(keys):,} keys; give a record for each text, "
            'as pandas writes with to_json(orient="records")'
        )
    pairs = list(keys.items()) or [(0, 0)]

    def rows(records: Iterable[tuple[int, dict[Any, Any]]]) -> Iterator[Row]:
        for number, record in records:
            yield number, [to_cell(record.get(key if key in record else or_)) for key, or_ in pairs]

    names = list(map(str, keys)) if any(isinstance(key, str) for key in keys) else None
    return Table(source.name, names, len(pairs), list(rows(sample)), rows(flat), unit)


def add_paths(table: Table, wanted: Collection[str]) -> None:
    """Adds a column for each name in `wanted` that is a path into cells of JSON: `topic.name`."""
    names = table.names or []

    def cell(cells: list[str], path: str) -> str:
        return to_cell(reach(dict(zip(names, cells, strict=False)), path))

    new = [path for path in _paths(wanted) if path not in names]
    if paths := [path for path in new if any(cell(cells, path) for _, cells in table.sample)]:

        def extended(rows: Iterable[Row]) -> Iterator[Row]:
            return (
                (n, cells[: len(names)] + [cell(cells, path) for path in paths])
                for n, cells in rows
            )

        table.sample, table.rows = list(extended(table.sample)), extended(table.rows)
        table.names, table.width = names + paths, table.width + len(paths)
