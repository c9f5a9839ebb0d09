"""Parquet files, with pyarrow."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxnets._errors import InputError, MissingExtra
from jaxnets._io.source import MOST_RECORD_BYTES, Source, check_expansion, too_long
from jaxnets.text._reading.table import Table, from_records

MAGIC = b"PAR1\x15"
_ROWS_AT_ONCE = 256


def _records(source: Source, path: Path) -> Iterator[tuple[int, Any]]:
    import pyarrow
    from pyarrow import parquet

    name, packed, number = source.name, path.stat().st_size, 0
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            declared = sum(group.total_byte_size for group in groups)
            check_expansion(name, packed, max(declared, 8 * file.metadata.num_rows))
            for batch in file.iter_batches(_ROWS_AT_ONCE, use_threads=False):
                source.consumed += batch.nbytes  # a dictionary's repeats are not declared
                check_expansion(name, packed, source.consumed)
                for i in range(len(batch) if batch.nbytes > MOST_RECORD_BYTES else 0):
                    if batch.slice(i, 1).nbytes > MOST_RECORD_BYTES:
                        raise too_long(f"{name}, row {number + i + 1}")
                yield from enumerate(batch.to_pylist(), number + 1)
                number += len(batch)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{name} is a damaged Parquet file ({error}); copy it again") from None


def read_parquet(source: Source) -> Table:
    path = Path(source.name).expanduser()
    if not path.is_file() or path.suffix.lower() == ".gz":
        raise InputError(
            f"{source.name} is Parquet, which cannot be piped or gzipped; give the file"
        )
    try:
        import pyarrow.parquet  # noqa: F401
    except ImportError:
        raise MissingExtra(
            f"{source.name} is Parquet, which needs pyarrow; pip install pyarrow, or save it as CSV"
        ) from None
    return from_records(source, _records(source, path), "row")
