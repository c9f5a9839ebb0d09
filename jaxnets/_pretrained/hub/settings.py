"""Reads a model's JSON files, under one rule: a setting that we do not know is refused by name."""

import fnmatch
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxnets._errors import InputError
from jaxnets._pretrained.hub.files import Source, fetch_optional, one_line


class Known:
    """The settings that a file may have.

    `names` are those that its reader follows, or that change nothing. They are separated by
    spaces, and may have the wildcard `*`. `assumed` has the settings that we do not follow, each
    with the value at which it changes nothing. Any setting may be null, which leaves it unset.
    """

    def __init__(self, *names: str, assumed: Mapping[str, Any] | None = None) -> None:
        self._names = set(" ".join(names).split())
        self._assumed = assumed or {}

    def check(self, path: Path, settings: Any, within: str = "") -> dict[str, Any]:
        """Returns the settings, which are the file's or those of its entry `within`, or raises."""
        if not isinstance(settings, dict):
            raise damaged(path, f"expected {within} to be a dict, got {settings!r:.60}")
        prefix = f"{within}." if within else ""
        for name, assumed in self._assumed.items():
            if (value := settings.get(name)) not in (None, assumed) and (value or assumed):
                raise unsupported(path, prefix + name, value, [assumed])
        for name, value in settings.items():
            if not (value is None or name in self._assumed or self._has(name)):
                raise InputError(
                    f"{path} has {prefix}{one_line(name):.60} {value!r:.60}, a setting that "
                    "jaxnets does not follow; if the model does not need it, delete it from a copy "
                    "of the folder, or else choose another model"
                )
        return settings

    def _has(self, name: str) -> bool:
        patterns = (own for own in self._names if "*" in own)
        return name in self._names or any(fnmatch.fnmatchcase(name, own) for own in patterns)


def unsupported(
    path: Path, name: str, value: Any, supported: Iterable[Any], reader: str = "jaxnets"
) -> InputError:
    return InputError(
        f"{path} has {name} {value!r:.200}, and {reader} reads only "
        f"{' or '.join(map(repr, supported))}; choose another model"
    )


def damaged(path: Path, why: object) -> InputError:
    return InputError(f"{path} is damaged ({why}); delete it, and download or copy it again")


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        content = json.loads(path.read_bytes())
    except (RecursionError, ValueError) as error:
        raise damaged(path, one_line(error)) from None
    if not isinstance(content, kind):
        expected = "object" if kind is dict else "array"
        raise damaged(path, f"expected a JSON {expected}, got {type(content).__name__}")
    return content


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", "utf-8")


def read_optional(
    source: Source, filename: str, known: Known | None = None, *, rare: bool = False
) -> dict[str, Any]:
    """Returns the settings in a file, or none if the model lacks it. See `fetch_optional`."""
    if not (path := fetch_optional(source, filename, rare=rare)):
        return {}
    return known.check(path, read_json(path)) if known else read_json(path)
