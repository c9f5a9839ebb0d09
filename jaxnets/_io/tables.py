"""Writes a file's own rows with new columns beside them, as CSV, JSON Lines, Excel or Parquet.

A late row may bring a new key or a wider type, so the rows wait in a temporary file until all are
known. Memory does not grow with their number.
"""

import contextlib
import csv
import functools
import io
import pickle
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from jaxnets._errors import InputError, notice
from jaxnets._io import cells
from jaxnets._io.binary import import_openpyxl, import_parquet
from jaxnets._io.writing import replacing

_EXCEL_ROWS, _EXCEL_COLUMNS, _EXCEL_CHARACTERS = 1 << 20, 1 << 14, 32_767


class Rows:
    """Records, each with the values of the `added` columns, which map names to Python types.

    A record is a dict, or a list whose keys are its indices, or a single value. A blank line's is
    empty or None. Set `headings` to name the indices, and `parquet` to a file whose schema applies.
    """

    def __init__(self, path: Path, spool: IO[bytes], added: Mapping[str, Any]) -> None:
        self.path, self.added, self._spool = path, added, spool
        self.headings: Sequence[Any] | None = None
        self.parquet: Path | None = None
        self._keys: dict[Any, None] = {}
        self.count = self._batches = 0

    def extend(self, records: Sequence[Any], values: Sequence[Sequence[Any]]) -> None:
        records = [own if isinstance(own, dict | list | None) else [own] for own in records]
        widest = max((len(own) for own in records if type(own) is list), default=0)
        self._keys |= dict.fromkeys(range(widest))
        self._keys |= {key: None for own in records if type(own) is dict for key in own}
        self.count, self._batches = self.count + len(records), self._batches + 1
        is_too_large = (
            self.count >= _EXCEL_ROWS or len(self._keys) + len(self.added) > _EXCEL_COLUMNS
        )
        if is_too_large and self.path.suffix.lower() == ".xlsx":
            raise InputError(
                f"{self.path}: a sheet has room for {_EXCEL_ROWS - 1:,} rows and "
                f"{_EXCEL_COLUMNS:,} columns; write CSV or Parquet"
            )
        pickle.dump((records, values), self._spool)

    def batches(self) -> Iterator[list[tuple[Any, Sequence[Any]]]]:
        self._spool.seek(0)
        for _ in range(self._batches):
            yield list(zip(*pickle.load(self._spool), strict=True))

    @functools.cached_property
    def keys(self) -> list[Any]:
        """Those of the records' columns. With no records, the headings or the schema give them."""
        if self.parquet:
            return import_parquet(self.path).read_schema(self.parquet).names
        has_indices = 0 in self._keys or not self._keys
        return [*dict.fromkeys(range(len(self.headings or ()) * has_indices)) | self._keys]

    @property
    def has_header(self) -> bool:
        return self.headings is not None or any(type(key) is str for key in self.keys)

    def names(self, unique: bool) -> list[Any]:
        """Returns every column's name.

        An added one never has that of another. With `unique`, nor does one of the records' own.
        """
        headings = dict(enumerate(self.headings or ()))
        own: list[Any] = [key if type(key) is str else headings.get(key) for key in self.keys]
        names, to_name = ([], [*own, *self.added]) if unique else (own, [*self.added])
        taken = set(map(cells.as_text, names))
        for i, given in enumerate(to_name, 1):
            name = base = given if type(given) is str and given else cells.as_text(given) or str(i)
            suffix = 1
            while name in taken:
                name = f"{base}_{(suffix := suffix + 1)}"
            names.append(name)
            taken.add(name)
        return names

    def filled(self, record: Any, values: Sequence[Any]) -> list[Any]:
        """Returns a value for every column, or none at all for a blank line."""
        if record is None or record == []:
            return []
        if type(record) is list and len(record) == len(self.keys):
            return [*record, *values]
        return [*map(_as_dict(record).get, self.keys), *values]

    def lists(self) -> Iterator[list[Any]]:
        """Yields the header, if there is one, and then each row."""
        if self.has_header:
            yield self.names(unique=False)
        for batch in self.batches():
            yield from (self.filled(*row) for row in batch)


def _as_dict(record: Any) -> dict[Any, Any]:
    return record if type(record) is dict else dict(enumerate(record))


def _write_delimited(file: IO[bytes], rows: Rows, delimiter: str) -> None:
    text, marked = io.TextIOWrapper(file, "utf-8", newline=""), 0
    write = csv.writer(text, delimiter=delimiter).writerow
    for row in rows.lists():
        write(own := list(map(cells.as_csv_cell, row)))
        for cell, value in zip(own, row, strict=True):
            if cell[:1] == "'":
                marked += cell != cells.as_text(value)
    text.detach()
    if marked:
        notice(
            f"{rows.path}: an apostrophe now begins {marked:,} of the cells, which a spreadsheet "
            "would take for formulas; the other formats need none."
        )


def _write_json_lines(file: IO[bytes], rows: Rows) -> None:
    names = rows.names(unique=True)
    own, added = dict(zip(rows.keys, names, strict=False)), names[len(rows.keys) :]
    for batch in rows.batches():
        for record, values in batch:
            if record is not None and record != []:
                row = {own[key]: value for key, value in _as_dict(record).items()}
                file.write(
                    f"{cells.as_json(row | dict(zip(added, values, strict=True)))}\n".encode()
                )


def _write_workbook(file: IO[bytes], rows: Rows) -> None:
    openpyxl = import_openpyxl(rows.path)
    sheet = (book := openpyxl.Workbook(write_only=True)).create_sheet()

    def cell(value: Any, number: int) -> Any:
        if not isinstance(value := cells.as_excel_value(value), str):
            return value
        if len(value.encode("utf-16-le")) > 2 * _EXCEL_CHARACTERS:
            raise InputError(
                f"{rows.path}, row {number}: a cell has room for {_EXCEL_CHARACTERS:,} "
                "characters, and this text has more; write CSV or Parquet"
            )
        own = openpyxl.cell.WriteOnlyCell(sheet, value)
        own.data_type = "s"  # and not a formula or an error, whatever it begins with
        return own

    with contextlib.closing(sheet):
        for number, row in enumerate(rows.lists(), 1):
            sheet.append([cell(value, number) for value in row])
    book.save(file)


def _write_parquet(file: IO[bytes], rows: Rows) -> None:
    import pyarrow as pa

    def columns() -> Iterator[list[Any]]:
        for batch in rows.batches():
            if filled := list(filter(None, (rows.filled(*row) for row in batch))):
                yield list(zip(*filled, strict=True))

    def widened(known: Any, column: Sequence[Any]) -> Any:
        """Returns a type that holds these values too, or None if only text does."""
        with contextlib.suppress(pa.ArrowException, OverflowError, TypeError):
            found = pa.array(list(map(cells.as_arrow_value, column))).type
            both = [pa.schema([("", kind)]) for kind in (known, found)]
            if known is not None and "struct<>" not in str(found):
                return pa.unify_schemas(both, promote_options="permissive").types[0]
        return None

    names, width = rows.names(unique=True), len(rows.keys)
    if rows.parquet:
        schema = import_parquet(rows.path).read_schema(rows.parquet)
        converters: list[Callable[[Any], Any]] = [lambda value: value] * width
    else:
        types = [pa.null()] * width
        for batch in columns():
            types = list(map(widened, types, batch))
        converters = [cells.as_arrow_value if own else _text_or_none for own in types]
        schema = pa.schema(zip(names, (own or pa.string() for own in types), strict=False))
    simple = {str: pa.string(), float: pa.float64()}
    for name, kind in zip(names[width:], rows.added.values(), strict=True):
        schema = schema.append(pa.field(name, simple.get(kind) or pa.list_(simple[kind[0]])))
    converters += [cells.as_arrow_value] * len(rows.added)
    with import_parquet(rows.path).ParquetWriter(file, schema) as writer:
        for batch in columns():
            each = zip(converters, batch, schema.types, strict=True)
            arrays = [pa.array(list(map(convert, own)), kind) for convert, own, kind in each]
            writer.write_batch(pa.record_batch(arrays, schema=schema))


def _text_or_none(value: Any) -> str | None:
    return None if value is None else cells.as_text(value)


_WRITERS: dict[str, Callable[[IO[bytes], Rows], None]] = {
    ".csv": functools.partial(_write_delimited, delimiter=","),
    ".tsv": functools.partial(_write_delimited, delimiter="\t"),
    ".jsonl": _write_json_lines,
    ".xlsx": _write_workbook,
    ".parquet": _write_parquet,
}
SUFFIXES = tuple(_WRITERS)


@contextlib.contextmanager
def writing_table(path: Path, added: Mapping[str, Any]) -> Iterator[Rows]:
    """Yields the rows to extend. The file is replaced whole or not at all, as the block ends.

    The type of an `added` column is `str` or `float`, or a tuple of one of them for lists.
    """
    suffix = path.suffix.lower()
    if check_library := {".xlsx": import_openpyxl, ".parquet": import_parquet}.get(suffix):
        check_library(path)
    # The usual folder for temporary files may be in memory.
    with replacing(path) as file, tempfile.TemporaryFile(dir=path.resolve().parent) as spool:
        yield (rows := Rows(path, spool, added))
        _WRITERS[suffix](file, rows)
