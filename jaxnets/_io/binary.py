"""Reads the rows of Excel (.xlsx) and Parquet files, with openpyxl and pyarrow."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from jaxnets._errors import InputError, import_extra
from jaxnets._io.source import MOST_RECORD_BYTES, Source, check_expansion, choose_part, too_long

# Patterns that match the first bytes of each format.
PARQUET, WORKBOOK = re.compile(rb"PAR1\x15"), re.compile(rb"(?s)PK\x03\x04.*xl/")


def import_openpyxl(file: object) -> Any:
    return import_extra("openpyxl", "xlsx", f"{file} is a workbook, which")


def import_parquet(file: object) -> Any:
    return import_extra("pyarrow.parquet", "parquet", f"{file} is Parquet, which")


def sheet_rows(source: Source, default_part: str = "") -> Iterator[tuple[int, list[Any]]]:
    """Yields the number and the cells of each row of one sheet.

    The sheet is the one that the user named, or else the one called `default_part`, or else the
    first visible one that has data.
    """
    openpyxl = import_openpyxl(source.name)
    file, unescape = io.BytesIO(source.read()), openpyxl.utils.escape.unescape
    try:
        unpacked = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
        check_expansion(source.name, source.consumed, unpacked)
        # openpyxl warns about styles that it could not save again, which do not matter here.
        with warnings.catch_warnings(action="ignore"):
            sheets, source.consumed = {}, 0
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # some programs record them wrongly
                if any(cell not in (None, "") for row in sheet.values for cell in row):
                    sheets[sheet.title] = sheet
            if not sheets:
                raise InputError(f"{source.name} is empty: none of its sheets has data")
            first = min(
                sheets,
                key=lambda t: (t.lower() != default_part, sheets[t].sheet_state != "visible"),
            )
            rows = list(sheets[choose_part(source.name, list(sheets), source.part, first)].values)
    except InputError:
        raise
    except Exception as error:  # openpyxl lets through whatever its parsers raise
        raise InputError(f"{source.name} is a damaged workbook ({error}); save it again") from None
    for number, row in enumerate(rows, 1):
        yield number, [unescape(cell) if type(cell) is str else cell for cell in row]


def parquet_rows(source: Source) -> Iterator[tuple[int, Any]]:
    """Yields the number of each row, and the row as a dict by column name."""
    if not (path := source.path):
        raise InputError(f"{source.name} is Parquet, so it cannot be piped or gzipped")
    parquet = import_parquet(source.name)
    from pyarrow import ArrowException

    name, packed, number = source.name, path.stat().st_size, 0
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            declared = sum(group.total_byte_size for group in groups)
            check_expansion(name, packed, max(declared, 8 * file.metadata.num_rows))
            for batch in file.iter_batches(256, use_threads=False):
                # The declared size leaves out the repeats of dictionary-encoded values.
                source.consumed += batch.nbytes
                check_expansion(name, packed, source.consumed)
                if batch.nbytes > MOST_RECORD_BYTES:
                    for i in range(len(batch)):
                        if batch.slice(i, 1).nbytes > MOST_RECORD_BYTES:
                            raise too_long(f"{name}, row {number + i + 1}")
                yield from enumerate(batch.to_pylist(), number + 1)
                number += len(batch)
    except (ArrowException, OSError) as error:
        raise InputError(f"{name} is a damaged Parquet file ({error}); copy it again") from None
