"""Reads and writes .npy files that may be larger than memory."""

import contextlib
import io
import os
import shutil
import sys
import tempfile
import tokenize
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from jaxnets._errors import InputError
from jaxnets._io.source import Source, split_part
from jaxnets._io.writing import replacing


@contextlib.contextmanager
def mapped_npy(source: Source) -> Iterator[np.ndarray]:
    """The array, memory-mapped. A stream goes to a temporary file first."""
    name, path = source.name, source.path
    with contextlib.ExitStack() as stack:
        if path is None:
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            with (path := Path(folder, "rows.npy")).open("wb") as copy:
                shutil.copyfileobj(source, copy)
        try:
            array = npy.open_memmap(path, "r")  # it never unpickles
        except (ValueError, OverflowError, SyntaxError, TypeError, tokenize.TokenError) as error:
            fault = "holds Python objects" if "objects" in str(error) else "is truncated or damaged"
            raise InputError(f"{name} {fault}; save an array of numbers with numpy.save") from None
        if array.dtype.kind not in "fiub":
            raise InputError(f"{name}: expected an array of real numbers, got {array.dtype}")
        yield np.asarray(array)


def output_path(output: str, source: str | None, suffixes: Sequence[str] = (".npy",)) -> Path:
    """Checks that `--output` names a file of such a kind, other than `--input`, and returns it."""
    path = Path(output).expanduser()
    if path.suffix.lower() not in suffixes or path.is_dir():
        kinds = " or ".join(filter(None, [", ".join(suffixes[:-1]), suffixes[-1]]))
        raise InputError(f"--output takes a {kinds} file, got {path}")
    with contextlib.suppress(OSError):  # one of the two does not exist
        name = split_part(source or "")[0]
        read = os.fstat(sys.stdin.fileno()) if name == "-" else Path(name).expanduser().stat()
        if os.path.samestat(read, path.stat()):
            raise InputError(f"--output would replace the input, {path}; choose another name")
    return path


@contextlib.contextmanager
def writing_npy(path: Path) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function that appends a block of rows. The file is replaced whole or not at all."""
    rows = 0

    def append(block: np.ndarray) -> None:
        nonlocal rows
        # NumPy pads a header so that the first axis can grow in place.
        rows += len(block)
        header = npy.header_data_from_array_1_0(block := np.ascontiguousarray(block))
        file.seek(0)
        npy.write_array_header_1_0(file, header | {"shape": (rows, *block.shape[1:])})
        file.seek(0, io.SEEK_END)
        file.write(block.data)

    with replacing(path) as file:
        yield append
