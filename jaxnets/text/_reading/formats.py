"""Recognises a file's format, mostly by its content, and opens it as a table."""

import contextlib
import re
from collections.abc import Iterator
from typing import TextIO

from jaxnets._errors import InputError
from jaxnets._io import PathLike
from jaxnets._io.source import Source, open_source
from jaxnets.text._reading import delimited, jsons, names, parquet
from jaxnets.text._reading.columns import Columns
from jaxnets.text._reading.decoding import open_text
from jaxnets.text._reading.header import take_header
from jaxnets.text._reading.options import Reading
from jaxnets.text._reading.splitting import best_split
from jaxnets.text._reading.table import Row, Table, numbered, peek, to_cell

_MARKED = re.compile(r"__label__(?<!\S__label__)(\S+)\s*")
_TABLE_NAME = re.compile(r"\.(csv|tsv|tab)(\.gz)?$", re.IGNORECASE)
_JSON_NAME = re.compile(r"\.(json|jsonl|ndjson)(\.gz)?$", re.IGNORECASE)


def _of_rows(source: Source, header: list[str] | None, rows: Iterator[Row]) -> Table:
    return Table(source.name, header, len(header or [0]), *peek(source, rows))


def _plain(source: Source, text: TextIO) -> Table:
    return _of_rows(source, None, ((number, [line]) for number, line in numbered(source, text)))


def _fasttext(source: Source, text: TextIO) -> Table:
    def cells(line: str) -> list[str]:
        parts = _MARKED.split(line)
        return ["".join(parts[::2]), to_cell(list(dict.fromkeys(parts[1::2])) or None)]

    rows = ((number, cells(line)) for number, line in numbered(source, text))
    return _of_rows(source, [names.TEXT, names.LABEL], rows)


def _is_fasttext(name: str, start: str) -> bool:
    marks = [_MARKED.search(line) for line in start.split("\n", 100)[:100] if line.strip()]
    if _TABLE_NAME.search(name):
        return bool(marks[0] and "," not in marks[0][1])
    return 2 * sum(map(bool, marks)) >= len(marks)


def _read(source: Source, how: Reading, earlier: Columns, labelled: bool) -> Table:
    if source.head.startswith(parquet.MAGIC):
        return parquet.read_parquet(source)
    text, start = open_text(source, how.encoding)
    wanted = [*how.columns.names, *earlier.names]
    if labelled and source.ended and not start.strip():
        raise InputError(f"{source.name} is empty; it needs a row for each text and its label")
    if how.lines or not start.strip():
        return _plain(source, text)
    if _JSON_NAME.search(source.name) or jsons.START.match(start):
        table = jsons.read_json(source, text, start)
        if table.names is None and table.width > 1:
            take_header(table, wanted, how.header)
        return table
    if "__label__" in start and _is_fasttext(source.name, start.lstrip()):
        return _fasttext(source, text)
    split = best_split(start, wanted, several=labelled)
    told = labelled or how.columns.text or how.header or _TABLE_NAME.search(source.name)
    if told or split.is_table(wanted):
        return delimited.read_delimited(source, text, start, split.delimiter, wanted, how)
    return _plain(source, text)


@contextlib.contextmanager
def open_table(
    path: PathLike, how: Reading, earlier: Columns, labelled: bool
) -> Iterator[tuple[Table, Source]]:
    """The table, whose rows can be read within the block, and where its bytes come from.

    Args:
        path: A file, or `"-"` for standard input.
        how: What the user said of it.
        earlier: The columns of another file, whose names this one may have too.
        labelled: Whether it has to have labels, and so cannot be plain lines.
    """
    with open_source(path) as source, delimited.long_fields():
        try:
            yield _read(source, how, earlier, labelled), source
        except UnicodeDecodeError as error:
            raise InputError(
                f"{source.name} is not all in the encoding {error.encoding}; save it as UTF-8"
            ) from None
