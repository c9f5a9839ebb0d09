"""How a layer is shown: its short `repr`, and the table of its paths, shapes and counts.

`Layer` itself calls this module, so it imports no layer class and annotates layers as `Any`.
"""

import dataclasses
import html
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxnets._trees import name_of

_MAX_TUPLE_CHARS = 240  # a tuple of settings or layers that is longer than this is abbreviated
_MAX_LAYER_CHARS = 60  # in such a tuple, a longer layer is shown as `Name(...)`


def short_repr(layer: Any) -> str:
    """Returns the call that builds `layer`, without the settings that are at their defaults.

    Error messages begin with this, so it has to be short.
    """
    if not dataclasses.is_dataclass(layer):
        return object.__repr__(layer)
    parameters = inspect.signature(type(layer)).parameters.values()
    required = [p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    starred = [p.name for p in parameters if p.kind is p.VAR_POSITIONAL]
    positional: list[str] = []
    named = []
    for field in dataclasses.fields(layer):
        if not (field.repr and field.init):
            continue
        value = getattr(layer, field.name)
        if field.name in starred:
            positional += [_format_items(value, getattr(layer, "_names", ()))] if value else []
        elif len(positional) < len(required) and required[len(positional)] == field.name:
            positional.append(_format_value(value))
        elif (text := _format_value(value)) != _format_value(field.default):
            named.append(f"{field.name}={text}")
    named += [f"[{name}]={child!r}" for name, child in getattr(layer, "_replaced", ())]
    return f"{type(layer).__name__}({', '.join(positional + named)})"


def _format_value(value: Any) -> str:
    if type(value) is tuple and len(value) > 1:
        return f"({_format_items(value)})"
    return getattr(value, "__name__", None) or repr(value)


def _format_items(items: Sequence[Any], names: Sequence[str] = ()) -> str:
    """Joins items with commas. If that is too long, it drops the middle and shortens layers."""
    texts = list(map(_format_value, items))
    overflows = len(", ".join(texts)) > _MAX_TUPLE_CHARS
    for i, item in enumerate(items):
        if overflows and len(texts[i]) > _MAX_LAYER_CHARS and dataclasses.is_dataclass(item):
            texts[i] = f"{type(item).__name__}(...)"
        if names and not names[i].isdigit():
            texts[i] = f"{names[i]}={texts[i]}"
    if overflows and len(texts) > 6:
        texts[3:-2] = [f"<{len(texts) - 5} more>"]
    return ", ".join(texts)


class TableRow(NamedTuple):
    path: str
    layer: str
    shapes: str
    size: str


def table_rows(model: Any) -> list[TableRow]:
    """Returns the header, a row for each layer, and a row for the state if there is any."""
    params, state = jax.eval_shape(lambda: (model.init(jax.random.key(0)), model.init_state()))
    rows = [TableRow("Path", "Layer", "Parameters", "Count"), *_layer_rows(model, params, ())]
    return [*rows, TableRow("", "State, not trained", "", _count(state))] if state else rows


def _layer_rows(layer: Any, params: Any, path: tuple[str, ...]) -> Iterator[TableRow]:
    children = layer._children if layer._is_composite else {}
    own = {name: params[name] for name in params.keys() - children} if children else params
    shapes = (f"{name_of(keys, '/')} {leaf.shape}" for keys, leaf in jax.tree.leaves_with_path(own))
    title = type(layer).__name__ if children else repr(layer)
    yield TableRow("/".join(path), "  " * len(path) + title, ", ".join(shapes), _count(params))
    for name, child in children.items():
        yield from _layer_rows(child, params[name], (*path, name))


def _count(tree: Any) -> str:
    return f"{sum(leaf.size for leaf in jax.tree.leaves(tree)):,}"


def html_table(model: Any) -> str | None:
    """Returns the table as HTML, or None if the model's `init` cannot be traced."""
    try:
        head, *body = table_rows(model)
    except jax.errors.JAXTypeError:
        return None  # `init` needs a concrete key, so the notebook falls back on the `repr`

    def line(row: TableRow, tag: str) -> str:
        styles = *["text-align:left;white-space:pre"] * 2, "text-align:left", "text-align:right"
        pairs = zip(styles, map(html.escape, row), strict=True)
        return "<tr>" + "".join(f'<{tag} style="{s}">{text}</{tag}>' for s, text in pairs) + "</tr>"

    lines = "".join(line(row, "td") for row in body)
    return f"<table><thead>{line(head, 'th')}</thead><tbody>{lines}</tbody></table>"
