"""Tells Unicode's encodings apart, for the readers of texts and of numbers."""

import codecs

SNIFFED_BYTES = 4096
_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),  # it begins with UTF-16's
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def evident_encoding(head: bytes) -> str | None:
    """What a file's first bytes show: by a byte-order mark, or by UTF-16's alternate zeros.

    >>> evident_encoding("1,2".encode("utf-16-be")), evident_encoding(b"1,2")
    ('utf-16-be', None)
    """
    if marked := next((name for mark, name in _MARKS if head.startswith(mark)), None):
        return marked
    head = head[:SNIFFED_BYTES]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) // 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None
