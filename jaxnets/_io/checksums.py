"""Checksums, which show accidental damage to what jaxnets saved. See docs/formats.md."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from jaxnets._errors import InputError

_PREFIX = "crc32:"


def checksum(*parts: Any) -> str:
    """Returns the CRC-32 of the concatenated `parts`, which are bytes or other buffers."""
    value = 0
    for part in parts:
        value = zlib.crc32(part, value)
    return f"{_PREFIX}{value:08x}"


def _json_checksum(entries: Mapping[str, Any]) -> str:
    """Checksums the values, so that an editor may change spacing, line ends and key order."""
    return checksum(json.dumps(entries, sort_keys=True).encode())


def sealed(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `entries` with one more, `checksum`, which covers all the others."""
    as_read = json.loads(json.dumps(entries))  # JSON turns tuples into lists and keys into strings
    return as_read | {"checksum": _json_checksum(as_read)}


def is_intact(entries: Mapping[str, Any]) -> bool:
    """Returns whether `entries` match their checksum. An older object without one passes."""
    rest = {key: value for key, value in entries.items() if key != "checksum"}
    if "checksum" in entries:
        return entries["checksum"] == _json_checksum(rest)
    # A checksum under any other key means that the key itself is damaged.
    return not any(isinstance(value, str) and value.startswith(_PREFIX) for value in rest.values())


def mismatch(what: str) -> InputError:
    return InputError(f"it is damaged ({what} does not match its checksum); copy it again")
