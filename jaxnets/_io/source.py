"""The bytes of a file or a pipe, unzipped, within limits."""

import contextlib
import gzip
import io
import os
import select
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxnets._errors import InputError
from jaxnets._io import PathLike

HEAD_BYTES = 1 << 20  # in which the format is recognised
MOST_RECORD_BYTES = 32 << 20
MOST_EXPANSION = 250  # real text shrinks to a third or so, and a very repetitive log to a fiftieth
HARMLESS_BYTES = 16 << 20  # however far they have expanded
_MOST_READ_BYTES = 8192  # at once, so that the counts do not run far ahead of the reader
PAUSE_SECONDS = 1.0  # after which a pipe's lines so far have to show its format


def check_expansion(name: str, packed: int, unpacked: int) -> None:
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
    try:
        return bool(select.select([file], [], [], seconds)[0])
    except (OSError, TypeError, ValueError):  # it is not the system's file, so it never waits
        return True


def _lacks_rows(head: bytearray) -> bool:
    """Whether the first rows are so long that it may show no separator. JSON needs none."""
    unquoted = b"".join(head.split(b'"')[::2])
    return head[:1] != b"[" and unquoted.count(b"\n") + unquoted.count(b"\r") < 4


class RecordTooLong(Exception):
    """The parser knows which one."""


class Source(io.RawIOBase):
    """A stream whose start can be examined first, even if it is a pipe.

    Attributes:
        head: The first bytes.
        ended: Whether those are all.
        paused: Whether the writer had no more for now.
        consumed: The bytes handed out.
        pending: Those since the parser last set this to 0, which it does after each record.
        before_waiting: Called when the next read will wait for the writer.
    """

    def __init__(self, name: str, file: Any) -> None:
        self.name, self._file = name, file
        self.ended = self.paused = False
        self.consumed = self.pending = 0
        self.before_waiting: Callable[[], None] = lambda: None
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

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self.pending > MOST_RECORD_BYTES:
            raise RecordTooLong
        data = self._replay.read(size := min(len(buffer), _MOST_READ_BYTES))
        if not (data or self.ended):
            if not _has_data(self._file, 0):
                self.before_waiting()
            data = self._file.read1(size)
        buffer[: len(data)] = data
        self.consumed += len(data)
        self.pending += len(data)
        return len(data)


class _Unzipped:
    """Unzips well ahead of its reader, so that a bomb is refused before any of it is parsed."""

    def __init__(self, packed: Source) -> None:
        self._packed, self._file = packed, gzip.GzipFile(fileobj=packed)
        self._ahead, self._total = io.BytesIO(), 0

    def read1(self, size: int) -> bytes:
        if data := self._ahead.read(size):
            return data
        name, self._packed.pending = self._packed.name, 0
        try:
            data = self._file.read(HARMLESS_BYTES + 1)
        except (EOFError, gzip.BadGzipFile, zlib.error, RecordTooLong):
            raise InputError(f"{name} is a damaged or cut-off gzip file; copy it again") from None
        self._total += len(data)
        check_expansion(name, self._packed.consumed, self._total)
        self._ahead = io.BytesIO(data)
        return self._ahead.read(size)


@contextlib.contextmanager
def open_source(path: PathLike) -> Iterator[Source]:
    """`"-"` is standard input."""
    name = os.fspath(path)
    with contextlib.ExitStack() as stack:
        if name == "-":
            source = Source("standard input", sys.stdin.buffer)
        elif (found := Path(name).expanduser()).is_dir():
            raise InputError(f"{name} is a folder; give a file with a row for each text")
        else:
            source = Source(name, stack.enter_context(found.open("rb")))
        zipped = source.head.startswith(b"\x1f\x8b")
        yield Source(source.name, _Unzipped(source)) if zipped else source
