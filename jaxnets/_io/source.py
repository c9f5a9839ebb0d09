"""Reads the bytes of a file or a pipe, decompressing gzip and enforcing size limits."""

import contextlib
import gzip
import io
import os
import select
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxnets._errors import InputError, notice
from jaxnets._io import PathLike

HEAD_BYTES = 1 << 20  # the format is recognised from this many bytes at the start
MOST_RECORD_BYTES = 32 << 20
MOST_EXPANSION = 250  # real text shrinks to a third or so, and a very repetitive log to a fiftieth
HARMLESS_BYTES = 16 << 20  # up to this size, any compression ratio is accepted
# Reads are small, so that `Source.consumed` does not run far ahead of the parser.
_MOST_READ_BYTES = 8192
# After this wait, a pipe's format is detected from the lines that have arrived.
PAUSE_SECONDS = 1.0


def check_expansion(name: str, packed: int, unpacked: int) -> None:
    """Raises if `packed` bytes expand to so many that they look like a decompression bomb."""
    if unpacked > max(HARMLESS_BYTES, MOST_EXPANSION * packed):
        raise InputError(
            f"{name} expands to over {MOST_EXPANSION} times its size, which is the limit; "
            "if it really is data, unpack it to CSV or JSON Lines"
        )


def too_long(place: str) -> InputError:
    return InputError(
        f"{place}: a record is over the limit of {MOST_RECORD_BYTES >> 20} MB; "
        "close its quote if that is open, or else shorten it"
    )


def _has_data(file: Any, seconds: float) -> bool:
    """Returns whether `file` becomes readable within `seconds`."""
    try:
        return bool(select.select([file], [], [], seconds)[0])
    except (OSError, TypeError, ValueError):  # a stream with no descriptor never blocks
        return True


def _lacks_rows(head: bytearray) -> bool:
    """Returns whether `head` has too few line ends outside quotes to show its delimiter."""
    if head.startswith((b"[", b"\x93NUMPY", b"\x89HDF", b"PAR1")):
        return False
    unquoted = b"".join(head.split(b'"')[::2])
    return unquoted.count(b"\n") + unquoted.count(b"\r") < 4


class Source(io.RawIOBase):
    """A binary stream whose start can be examined before it is read, even if it is a pipe.

    - `path` is set only for a regular, uncompressed file, which a library may open for itself.
    - `part` is the sheet or key that the user asked for, as in `FILE::PART`.
    - `head` has the first bytes, and `ended` says whether they are the whole stream.
    - `paused` says whether `head` stops early because the pipe's writer had no more to send yet.
    - `consumed` counts the bytes that have been read.
    - `before_waiting` is called before a read that will block.
    - `records`, if it is set to a dict, gets each row as the file has it, by the row's number.
    """

    def __init__(self, name: str, file: Any, path: Path | None = None, part: str = "") -> None:
        self.name, self._file, self.path, self.part = name, file, path, part
        self.ended = self.paused = False
        # `_record` has the number, the unit and the starting offset of the current record.
        self.consumed, self._record = 0, (0, "", -1)
        self.before_waiting: Callable[[], None] = lambda: None
        self.records: dict[int, Any] | None = None
        head, size, deadline = bytearray(), HEAD_BYTES, 0.0
        while len(head) < size and not (self.ended or self.paused):
            head += (data := file.read1(size - len(head)))
            if len(head) == size < MOST_RECORD_BYTES and _lacks_rows(head):
                size *= 2
            self.ended = not data
            deadline = deadline or time.monotonic() + PAUSE_SECONDS
            left = max(deadline - time.monotonic(), 0)
            self.paused = data.endswith(b"\n") and not _has_data(file, left)
        self.head = bytes(head)
        self._replay = io.BytesIO(self.head)
        self._line_end, self._line_ends = b"\n" if b"\n" in head else b"\r", 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        number, unit, start = self._record
        if number and self.consumed - start > MOST_RECORD_BYTES:
            raise too_long(f"{self.name}, {unit} {number}")
        data = self._replay.read(size := min(len(buffer), _MOST_READ_BYTES))
        if not (data or self.ended):
            if not _has_data(self._file, 0):
                self.before_waiting()
            data = self._file.read1(size)
        buffer[: len(data)] = data
        self.consumed += len(data)
        self._line_ends += data.count(self._line_end)
        return len(data)

    def line_before(self, last: bytes) -> int:
        """Returns the number of the line on which `last`, the bytes read last, begin."""
        return max(self._line_ends - last.count(self._line_end), 0) + 1

    def begin_record(self, number: int, unit: str = "line") -> None:
        """Starts a record: reading raises if it passes `MOST_RECORD_BYTES` before the next call."""
        self._record = number, unit, self.consumed

    def numbered(self, lines: Iterable[str]) -> Iterator[tuple[int, str]]:
        """Yields each line with its number from 1, and treats each line as a record."""
        self.begin_record(1)
        for number, line in enumerate(lines, 1):
            self.begin_record(number + 1)
            yield number, line


def choose_part(name: str, parts: Sequence[str], asked: str, default_part: str) -> str:
    """Chooses among a file's sheets, keys or subfolders.

    Returns the part that was `asked` for, or else `default_part`, or else the only one.
    """
    found = [part for part in parts if part.casefold() == (asked or default_part).casefold()]
    if not found and not asked:
        similar = [part for part in parts if default_part.casefold() in part.casefold()]
        found = similar if len(similar) == 1 else []  # `training` matches `train`
    listing = ", ".join(map(repr, parts))[:300]
    if not found and (asked or len(parts) != 1):
        fault = f"no part {asked!r}" if asked else "several parts"
        raise InputError(f"{name} has {fault}; choose one of {listing}, as in {name}::PART")
    if not asked:
        others = f" Name one of {listing} as in {name}::PART." * (len(parts) > 1)
        notice(f"{name}: reading {(found or parts)[0]!r}.{others}")
    return (found or parts)[0]


class _Unzipped:
    """Decompresses gzip well ahead of the reader, so that a bomb is refused before parsing."""

    def __init__(self, packed: Source) -> None:
        self._packed, self._file = packed, gzip.GzipFile(fileobj=packed)
        self._ahead, self._total = io.BytesIO(), 0

    def read1(self, size: int) -> bytes:
        if data := self._ahead.read(size):
            return data
        name = self._packed.name
        try:
            data = self._file.read(HARMLESS_BYTES + 1)
        except (EOFError, gzip.BadGzipFile, zlib.error):
            raise InputError(f"{name} is a damaged or cut-off gzip file; copy it again") from None
        self._total += len(data)
        check_expansion(name, self._packed.consumed, self._total)
        self._ahead = io.BytesIO(data)
        return self._ahead.read(size)


def split_part(path: PathLike) -> tuple[str, str]:
    """Splits `FILE::PART` into its two halves, unless a file has that very name."""
    name, _, part = (whole := os.fspath(path)).rpartition("::")
    return (name, part) if name and not Path(whole).exists() else (whole, "")


@contextlib.contextmanager
def open_source(path: PathLike) -> Iterator[Source]:
    """Opens a file as a `Source`, decompressing it if it is gzipped. `"-"` is standard input."""
    name, part = split_part(path)
    with contextlib.ExitStack() as stack:
        if name == "-":
            source = Source("standard input", sys.stdin.buffer, None, part)
        else:
            file = stack.enter_context((found := Path(name).expanduser()).open("rb"))
            source = Source(name, file, found if found.is_file() else None, part)
        zipped = source.head.startswith(b"\x1f\x8b")
        yield Source(source.name, _Unzipped(source), None, part) if zipped else source
