"""Checksums, which show accidental damage to what jaxnets saved. See docs/formats.md."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from jaxnets._errors import InputError

_PREFIX = "crc32:"


def checksum(*parts: Any) -> str:
    """Of bytes, or of anything with a buffer."""
    value = 0
    for part in parts:
        value = zlib.crc32(part, value)
    return f"{_PREFIX}{value:08x}"


def _of_json(entries: Mapping[str, Any]) -> str:
    """Of the values, so that an editor may change the spacing, the line ends and the order."""
    return checksum(json.dumps(entries, sort_keys=True).encode())


def sealed(entries: Mapping[str, Any]) -> dict[str, Any]:
    """A JSON object with the entry `checksum`, which covers the others."""
    as_read = json.loads(json.dumps(entries))  # tuples are lists there, and keys are strings
    return as_read | {"checksum": _of_json(as_read)}


def is_intact(entries: Mapping[str, Any]) -> bool:
    """Whether a JSON object is as `sealed` made it. One from before checksums is."""
    rest = {key: value for key, value in entries.items() if key != "checksum"}
    if "checksum" in entries:
        return entries["checksum"] == _of_json(rest)
    # Otherwise the damage may be to the entry's own name.
    return not any(isinstance(value, str) and value.startswith(_PREFIX) for value in rest.values())


def mismatch(what: str) -> InputError:
    return InputError(f"it is damaged ({what} does not match its checksum); copy it again")
