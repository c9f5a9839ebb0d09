"""Bytes to text, or the reason why they are none."""

import codecs
import io
import re
from typing import Any

from jaxnets._encodings import evident_encoding
from jaxnets._errors import InputError, notice
from jaxnets._io.source import Source

_EXPORT = "save it as CSV (UTF-8)"
_FOREIGN = (
    (rb"(?s)PK\x03\x04.*(xl/|opendocument)", f"a spreadsheet; {_EXPORT}"),
    (rb"\xd0\xcf\x11\xe0", f"an Excel or Word file; {_EXPORT}"),
    (rb"PK\x03\x04", f"a zip archive or an Office file; unpack it, or {_EXPORT}"),
    (
        rb"(?s)BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc|Rar!\x1a|.{257}ustar[\0 ]",
        "an archive; unpack it",
    ),
    (rb"%PDF-|\{\\rtf", "a document; put the texts and labels in a CSV file"),
    (rb"(?i)(\xef\xbb\xbf)?\s*<(\?xml|!doctype html|html)", f"XML or a web page; {_EXPORT}"),
    (rb"SQLite format|ARROW1|\x93NUMPY|\x80[\x02-\x05]|\x89HDF", f"a binary data file; {_EXPORT}"),
)
_CONTROLS = re.compile(r"\0+|[\x01-\x08\x0e-\x19\x1c-\x1f]")  # NULs in a run may pad a field
_AS_WINDOWS = "jaxnets.windows-1252"


def _as_windows(error: Any) -> tuple[str, int]:
    """Files get joined, and a pipe's first accent may come long after its head."""
    byte = error.object[error.start : error.start + 1]
    return byte.decode("cp1252", "ignore") or byte.decode("latin-1"), error.start + 1


codecs.register_error(_AS_WINDOWS, _as_windows)


def _guess(head: bytes) -> str:
    if evident := evident_encoding(head):
        return evident
    # Other encodings spell a valid UTF-8 character now and then, but far more often none.
    valid = head.decode("utf-8", "ignore")
    stray = len(head) - len(valid.encode())
    return "cp1252" if stray > len(valid) - len(valid.encode("ascii", "ignore")) else "utf-8"


def _mention_stray_bytes(source: Source, chosen: str) -> None:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(source.head, source.ended)
    except UnicodeDecodeError as error:
        place = f"{source.name}, line {len(source.head[: error.start + 1].splitlines())}"
        # Accents stand among ASCII letters, whereas other scripts fill whole words.
        runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", source.head)]
        if chosen == "cp1252" and sum(run for run in runs if run > 3) > max(8, sum(runs) // 3):
            raise InputError(
                f"{place}: not UTF-8, UTF-16 or Windows-1252 text; save the file as UTF-8, "
                "or name its encoding with --encoding"
            ) from None
        notice(f"{place}: not UTF-8, so read as Windows-1252; --encoding names another.")


def open_text(source: Source, encoding: str | None) -> tuple[io.TextIOWrapper, str]:
    """The text, with every kind of line end as a line feed, and a copy of its start."""
    name, head = source.name, source.head
    for pattern, what in _FOREIGN:
        if re.match(pattern, head):
            raise InputError(f"{name} is {what}")
    chosen = encoding or _guess(head)
    errors = _AS_WINDOWS if chosen in ("utf-8", "utf-8-sig", "cp1252") else "replace"
    try:
        start = io.TextIOWrapper(io.BytesIO(head), chosen, errors).read()
    except (LookupError, UnicodeError):
        raise InputError(f"{name} cannot be read in the encoding {chosen!r}") from None
    controls = len(_CONTROLS.findall(start[:65536]))
    if controls > len(_CONTROLS.sub(" ", start[:65536])) / 20:
        raise InputError(f"{name} is a binary file, not text; give CSV, JSON Lines or Parquet")
    if encoding is None and chosen in ("utf-8", "cp1252"):
        _mention_stray_bytes(source, chosen)
    strictness = "strict" if errors == "replace" else errors  # only the head is cut at random
    text = io.TextIOWrapper(io.BufferedReader(source), chosen, strictness)
    if start.startswith("\ufeff"):  # an encoding that the user named has left the mark in
        text.read(1)
    return text, start.removeprefix("\ufeff")
