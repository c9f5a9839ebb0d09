"""Recognises a file's format, mostly by its content, and opens it as a table."""

import contextlib
import re
from collections.abc import Collection, Iterator
from typing import TextIO

from jaxnets._errors import InputError
from jaxnets._files import PathLike
from jaxnets.text.reading import delimited, jsons, names, parquet
from jaxnets.text.reading.decoding import open_text
from jaxnets.text.reading.source import Source, open_source
from jaxnets.text.reading.table import Row, Table, numbered, peek, to_cell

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
        return ["".join(parts[::2]), to_cell(list(dict.fromkeys(parts[1::2])))]

    rows = ((number, cells(line)) for number, line in numbered(source, text))
    return _of_rows(source, [names.TEXT, names.LABEL], rows)


def _is_fasttext(name: str, start: str) -> bool:
    lines = [line for line in start.split("\n", 100)[:100] if line.strip()]
    marked = [(found := _MARKED.search(line)) and "," not in found[1] for line in lines]
    return bool(marked[0] if _TABLE_NAME.search(name) else 2 * sum(map(bool, marked)) >= len(lines))


def _is_table(split: delimited.Split, wanted: Collection[str]) -> bool:
    """Rather than plain lines, which have commas too."""
    if split.delimiter == delimited.ONE_COLUMN:
        own = {names.squash(name) for name in (names.TEXT, *wanted)}
        return bool(split.rows) and names.squash(split.rows[0][0]) in own
    columns = zip(*split.rows, strict=False)
    coded = any(len({*cells}) < len(cells) or all(map(str.isdigit, cells)) for cells in columns)
    return bool(split.names) or (len(split.rows) > 2 and split.evenness > 0.9 and coded)


def _read(
    source: Source, encoding: str | None, wanted: Collection[str], labelled: bool, lines: bool
) -> Table:
    if source.head.startswith(parquet.MAGIC):
        return parquet.read_parquet(source)
    text, start = open_text(source, encoding)
    if labelled and source.ended and not start.strip():
        raise InputError(f"{source.name} is empty; it needs a row for each text and its label")
    if lines or not start.strip():
        return _plain(source, text)
    if _JSON_NAME.search(source.name) or jsons.START.match(start):
        return jsons.read_json(source, text, start)
    if "__label__" in start and _is_fasttext(source.name, start.lstrip()):
        return _fasttext(source, text)
    split = delimited.best_split(start, wanted, several=labelled)
    if labelled or _TABLE_NAME.search(source.name) or _is_table(split, wanted):
        return delimited.read_delimited(source, text, start, split.delimiter, wanted)
    return _plain(source, text)


@contextlib.contextmanager
def open_table(
    path: PathLike,
    *,
    labelled: bool,
    wanted: Collection[str] = (),
    encoding: str | None = None,
    lines: bool = False,
) -> Iterator[tuple[Table, Source]]:
    """The table, whose rows can be read within the block, and where its bytes come from.

    Args:
        path: A file, or `"-"` for standard input.
        labelled: Whether it has to have labels, and so cannot be plain lines.
        wanted: Names that its header may have, beside the usual ones.
        encoding: None to find out.
        lines: Take it as plain lines, whatever it looks like.
    """
    with open_source(path) as source, delimited.long_fields():
        try:
            yield _read(source, encoding, wanted, labelled, lines), source
        except UnicodeDecodeError as error:
            raise InputError(
                f"{source.name} is not all in the encoding {error.encoding}; save it as UTF-8"
            ) from None
