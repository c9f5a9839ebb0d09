"""Hands a file's texts on for prediction, a batch at a time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from jaxnets._errors import InputError, RowCounts, notice
from jaxnets._io import PathLike, binary
from jaxnets._io.source import Source
from jaxnets.text._reading import names
from jaxnets.text._reading.columns import Columns, Reading, choose
from jaxnets.text._reading.examples import text_getter
from jaxnets.text._reading.formats import open_table
from jaxnets.text._reading.table import Table

_CHARACTERS_AT_ONCE = 4 << 20


class TextBatch(NamedTuple):
    """Some rows of a file: their texts, their numbers, and if they are kept, their records.

    A record is a row as the file has it: a list of cells, a dict, or nothing for a blank line.
    """

    texts: list[Any]
    rows: list[int]
    records: list[Any]


class Layout(NamedTuple):
    """What a file says of its records: the headings of lists, or the Parquet file with a schema."""

    headings: list[Any] | None = None
    parquet: Path | None = None


def _layout(table: Table, source: Source) -> Layout:
    if header := (source.records or {}).get(table.header):
        header = list(header)
        # R's first column has no heading.
        return Layout([""] * bool(table.names and not table.names[0] and header[0]) + header)
    if binary.PARQUET.match(source.head):
        return Layout(parquet=source.path)
    return Layout(table.names or ([names.TEXT] if table.width == 1 else None))


def _is_empty(table: Table) -> bool:
    """Whether the table is one blank column. It uses up a row of any other single column."""
    is_bare = table.width == 1 and not table.names
    return is_bare and not any(cells[0].strip() for _, cells in table.rows)


def feed_texts(
    path: PathLike,
    consume: Callable[[TextBatch], None],
    most: int,
    how: Reading,
    earlier: Columns,
    verb: str = "predicted",
) -> Layout:
    """Calls `consume` with up to `most` rows at a time, for every row in order.

    A partial batch is passed on whenever a pipe has no more data yet, and before an error about a
    bad row is raised.
    """
    batch, size = TextBatch([], [], []), 0

    def flush() -> None:
        nonlocal batch, size
        full, batch, size = batch, TextBatch([], [], []), 0
        if full.texts:
            consume(full)

    try:
        with open_table(path, how, earlier, labelled=False) as (table, source):
            assert source
            if (how.pairs or how.columns.pair) and _is_empty(table):
                raise InputError(f"{table.name} is empty; it needs a row for each pair of texts")
            columns = choose(table, how, earlier, labelled=False)
            if table.names or table.width > 1:
                notice(f"{table.name}: {columns}.")
            text_of, empty = text_getter(table, columns), RowCounts(table.name, table.unit)
            source.before_waiting, records = flush, source.records
            for number, cells in table.rows:
                batch.texts.append(text := text_of(cells))
                batch.rows.append(number)
                if records is not None:
                    record = records.pop(number, cells)
                    batch.records.append(cells if record == [] and table.width == 1 else record)
                size += len(text) if records is None and type(text) is str else sum(map(len, cells))
                if not text or text == ("", ""):
                    empty.add("without text", number)
                if len(batch.texts) == most or size > _CHARACTERS_AT_ONCE:
                    flush()
    except InputError:
        flush()
        raise
    flush()
    empty.report(f"{verb} the empty text for")
    return _layout(table, source)
