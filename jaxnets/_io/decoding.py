"""Detects a file's encoding and decodes it, or explains why the file is not text."""

import codecs
import contextlib
import functools
import io
import re
from collections.abc import Iterator
from typing import Any, TextIO

from jaxnets._errors import InputError, notice
from jaxnets._io.source import Source

_NON_TEXT_FORMATS = {
    rb"(?s)PK\x03\x04.*(xl/|opendocument)": "a spreadsheet",
    rb"\xd0\xcf\x11\xe0": "an old Excel or Word file",
    rb"PK\x03\x04": "a zip archive or an Office file",
    rb"(?s)BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc|Rar!\x1a|.{257}ustar[\0 ]": "an archive",
    rb"%PDF-|\{\\rtf": "a document",
    rb"(?i)(\xef\xbb\xbf)?\s*<(\?xml|!doctype html|html)": "XML or a web page",
    rb"SQLite format|ARROW1|\x93NUMPY|\x80[\x02-\x05]|\x89HDF|CDF[\x01-\x05]": "a binary data file",
}
# A run of NULs may be padding, so it counts once.
_CONTROLS = re.compile(r"\0+|[\x01-\x08\x0e-\x19\x1c-\x1f]")
# Given its whole list, chardet takes some Western files for DOS's or the Macintosh's.
_CANDIDATES = [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]
_CANDIDATES += [f"cp{page}" for page in (874, 932, 949, *range(1250, 1258))]
_CANDIDATES += ["utf-8", "gb18030", "big5", "euc-jp", "iso8859-1"]
# ISO 8859-1 defines the five bytes that cp1252 leaves undefined.
_WESTERN = "cp1252", "iso8859-1"


def _detect_encoding(head: bytes) -> str:
    """Returns UTF-8 if `head` is UTF-8 but for a few stray bytes, or else chardet's guess."""
    valid = head.decode("utf-8", "ignore")
    accents = len(valid) - len(valid.encode("ascii", "ignore"))
    if len(head) - len(valid.encode()) <= accents and b"\0" not in head:
        return "utf-8"
    import chardet

    options: Any = {"include_encodings": _CANDIDATES, "compat_names": False, "max_bytes": len(head)}
    # A lone accent is weak evidence, so the commonest encoding counts double.
    best = max(
        chardet.detect_all(head, ignore_threshold=True, **options),
        key=lambda guess: guess["confidence"] * (1 + (guess["encoding"] in _WESTERN)),
    )["encoding"]
    return "cp1252" if best in _WESTERN else best or "utf-8"


def _stray_byte_handler(name: str) -> str:
    """Registers a codec error handler that reads bad bytes as Windows-1252, and returns its name.

    Such bytes occur where files in different encodings were concatenated, and where a pipe's first
    accent comes after its encoding has been chosen.
    """
    say_once = functools.cache(notice)

    def as_windows(error: Any) -> tuple[str, int]:
        say_once(f"{name}: stray bytes are read as Windows-1252; --encoding names another.")
        byte = error.object[error.start : error.start + 1]
        return byte.decode("cp1252", "ignore") or byte.decode("latin-1"), error.start + 1

    codecs.register_error(handler := f"jaxnets.{name!a}", as_windows)
    return handler


@contextlib.contextmanager
def open_text(source: Source, encoding: str | None, wanted: str) -> Iterator[tuple[TextIO, str]]:
    """Yields the decoded stream, with universal newlines, and a copy of its start.

    `wanted` names the accepted formats, for the error about a file that is not text.
    """
    name, head = source.name, source.head
    for pattern, what in _NON_TEXT_FORMATS.items():
        if re.match(pattern, head):
            raise InputError(f"{name} is {what}; give {wanted}")
    chosen = encoding or _detect_encoding(head)
    try:
        lenient = codecs.lookup(chosen).name in ("utf-8", "utf-8-sig", "cp1252")
        errors = _stray_byte_handler(name) if lenient else "strict"
        start = io.TextIOWrapper(io.BytesIO(head), chosen, "replace").read()
    except (LookupError, UnicodeError):
        raise InputError(f"{name} cannot be read in the encoding {chosen!r}") from None
    if len(_CONTROLS.findall(start[:65536])) > len(_CONTROLS.sub(" ", start[:65536])) / 20:
        raise InputError(f"{name} is a binary file, not text; give {wanted}")
    if not (encoding or chosen.startswith("utf-8")):
        notice(f"{name}: read in the encoding {chosen}; --encoding names another.")
    text = io.TextIOWrapper(io.BufferedReader(source), chosen, errors)
    try:
        text.read(start.startswith("\ufeff"))  # skips a byte-order mark
        yield text, start.removeprefix("\ufeff")
    except UnicodeDecodeError:
        raise InputError(f"{name} is not all in the encoding {chosen}; save it as UTF-8") from None
