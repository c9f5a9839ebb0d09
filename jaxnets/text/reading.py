"""Reads labelled texts from files."""

import codecs
import csv
import io
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxnets._errors import InputError


def _decode(path: Path) -> str:
    data = path.read_bytes()
    encoding = "utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, "replace")
        line = io.StringIO(before, newline=None).read().count("\n") + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None


def _records(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each record that is not blank, with the line that it starts on."""
    text = _decode(path)
    limit = csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    reader, line = csv.reader(io.StringIO(text, newline=""), strict=True, skipinitialspace=True), 1
    try:
        for record in reader:
            if any(map(str.strip, record)):
                yield line, record
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: malformed row ({error}); separate the columns with commas "
            'rather than semicolons or tabs, close each quote, and write " as ""'
        ) from None
    finally:
        csv.field_size_limit(limit)


def read_numbered_csv(path: Path, classes: Sequence[str]) -> tuple[list[str], list[str]]:
    """Texts and class names from rows of class number (from 1), title and body, with no header."""
    names = {f"{number}{end}": name for number, name in enumerate(classes, 1) for end in ("", ".0")}
    texts, labels = [], []
    for line, record in _records(path):
        if len(record) < 3 or any(record[3:]):
            raise InputError(
                f"{path}, line {line}: expected 3 comma-separated columns (class, title, body), "
                f"got {len(record)}; put quotes around text that holds a comma"
            )
        if (label := names.get(record[0].strip())) is None:
            raise InputError(
                f"{path}, line {line}: expected a class from 1 to {len(classes)}, "
                f"got {record[0]!r:.40}; correct the row, or remove it if it is a header"
            )
        texts.append(f"{record[1]} {record[2]}".strip())
        labels.append(label)
    if not texts:
        raise InputError(f"{path} has no rows; each needs a class, a title and a body")
    return texts, labels
