"""A layer's `repr`, which begins every error message and so has to be short."""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any

_ROOM = 240  # characters for one tuple of settings or layers
_ROOM_FOR_A_LAYER = 60  # in a tuple that overflows


def _listed(items: Sequence[Any], names: Sequence[str] = ()) -> str:
    """If they are too long, the first and last few, without the settings of long layers."""
    texts = list(map(_shown, items))
    overflows = len(", ".join(texts)) > _ROOM
    for i, item in enumerate(items):
        if overflows and len(texts[i]) > _ROOM_FOR_A_LAYER and dataclasses.is_dataclass(item):
            texts[i] = f"{type(item).__name__}(...)"
        if names and not names[i].isdigit():
            texts[i] = f"{names[i]}={texts[i]}"
    if overflows and len(texts) > 6:
        texts[3:-2] = [f"<{len(texts) - 5} more>"]
    return ", ".join(texts)


def _shown(value: Any) -> str:
    if type(value) is tuple and len(value) > 1:
        return f"({_listed(value)})"
    return getattr(value, "__name__", None) or repr(value)


def short_repr(layer: Any) -> str:
    """The call that builds `layer`, without the settings that are at their defaults."""
    if not dataclasses.is_dataclass(layer):
        return object.__repr__(layer)
    parameters = inspect.signature(type(layer)).parameters.values()
    unnamed = [p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    starred = [p.name for p in parameters if p.kind is p.VAR_POSITIONAL]
    first: list[str] = []
    named = []
    for field in dataclasses.fields(layer):
        if not (field.repr and field.init):
            continue
        value = getattr(layer, field.name)
        if field.name in starred:
            first += [_listed(value, getattr(layer, "_names", ()))] if value else []
        elif unnamed[len(first) : len(first) + 1] == [field.name]:
            first.append(_shown(value))
        elif (text := _shown(value)) != _shown(field.default):
            named.append(f"{field.name}={text}")
    named += [f"[{name}]={child!r}" for name, child in getattr(layer, "_replaced", ())]
    return f"{type(layer).__name__}({', '.join(first + named)})"
