"""Decodes a file in the encoding that chardet finds, or explains why the file is not text."""

import codecs
import contextlib
import io
import re
from collections.abc import Iterator
from typing import TextIO

from jaxnets._errors import InputError, notice
from jaxnets._io.source import Source

_NON_TEXT_FORMATS = {
    rb"(?s)PK\x03\x04.*(xl/|opendocument)": "a spreadsheet",
    rb"\xd0\xcf\x11\xe0": "an old Excel or Word file",
    rb"PK\x03\x04": "a zip archive or an Office file",
    rb"(?s)BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc|Rar!\x1a|.{257}ustar[\0 ]": "an archive",
    rb"%PDF-|\{\\rtf": "a document",
    rb"SQLite format|ARROW1|\x93NUMPY|\x80[\x02-\x05]|\x89HDF|CDF[\x01-\x05]": "a binary data file",
}
# A run of NULs may be padding, so it counts once.
_CONTROLS = re.compile(r"\0+|[\x01-\x08\x0e-\x19\x1c-\x1f]")
# Given its whole list, chardet takes some Western files for those of rare DOS code pages.
_CANDIDATES = ["ascii", "utf-8", "utf-8-sig", "gb18030", "big5", "euc-jp", "iso2022-jp"]
_CANDIDATES += [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]
_CANDIDATES += [f"cp{page}" for page in (866, 874, 932, 949, *range(1250, 1258))]
_CANDIDATES += [f"iso8859-{part}" for part in (1, 2, 5, 7)]
_CANDIDATES += ["koi8-r", "koi8-u", "mac-roman", "mac-cyrillic"]
_UTF_8 = "utf-8-sig"  # Python's name for UTF-8 with or without a byte-order mark


def _detect_encoding(head: bytes) -> str | None:
    import chardet

    return chardet.detect(
        head,
        max_bytes=len(head) + 1,
        include_encodings=_CANDIDATES,
        prefer_superset=False,
        compat_names=False,
    )["encoding"]


@contextlib.contextmanager
def open_text(source: Source, encoding: str | None, wanted: str) -> Iterator[tuple[TextIO, str]]:
    """Yields the decoded stream, and a preview of its start.

    Line ends are translated, unless the source keeps its `records`. `wanted` names the accepted
    formats, for the error about a file that is not text.
    """
    name, head = source.name, source.head
    for pattern, what in _NON_TEXT_FORMATS.items():
        if re.match(pattern, head):
            raise InputError(f"{name} is {what}; give {wanted}")
    chosen = encoding or _detect_encoding(head) or _UTF_8
    try:
        # A file that starts in ASCII may go on in UTF-8.
        codec = _UTF_8 if codecs.lookup(chosen).name in ("ascii", "utf-8") else chosen
        newline = None if source.records is None else ""
        text = io.TextIOWrapper(io.BufferedReader(source), codec, newline=newline)
        start = head.decode(codec, "replace")  # the head may end within a character
    except (LookupError, UnicodeError):
        raise InputError(f"{name} cannot be read in the encoding {chosen!r}") from None
    if len(_CONTROLS.findall(start[:65536])) > len(_CONTROLS.sub(" ", start[:65536])) / 20:
        raise InputError(f"{name} is a binary file, not text; give {wanted}")
    if not encoding and codec != _UTF_8:
        word = re.search(r"\w{0,12}[^\0-\x7f][^\s,;]{0,12}", start)
        example = f", as in {word[0]!r}" if word else ""
        notice(f"{name}: read in the encoding {codec}{example}; --encoding names another.")
    try:
        yield text, start.replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeError as error:
        unread = error.object[error.start :] if isinstance(error, UnicodeDecodeError) else head
        raise InputError(
            f"{name}, line {source.line_before(unread)}: not text in the encoding "
            f"{codec.removesuffix('-sig')}; name the right one with --encoding (Windows writes "
            "cp1252 in the West, and latin-1 takes any byte), or save the file as UTF-8"
        ) from None
