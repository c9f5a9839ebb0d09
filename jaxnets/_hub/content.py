"""Reads a fetched file, and words the error where it is damaged."""

import json
from pathlib import Path
from typing import Any

from jaxnets._errors import InputError


def one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__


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
