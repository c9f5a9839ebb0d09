"""A model as a table of paths, layers, parameter shapes and counts."""

import html
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from jaxnets._trees import name_of
from jaxnets.layers._base import Layer
from jaxnets.layers._composite import Composite


class _Row(NamedTuple):
    path: str
    layer: str
    shapes: str
    size: str


def _count(tree: Any) -> str:
    return f"{sum(leaf.size for leaf in jax.tree.leaves(tree)):,}"


def _walk(layer: Layer, params: Any, path: tuple[str, ...]) -> Iterator[_Row]:
    children = layer._children if isinstance(layer, Composite) else {}
    own = {name: params[name] for name in params.keys() - children} if children else params
    shapes = (f"{name_of(keys, '/')} {leaf.shape}" for keys, leaf in jax.tree.leaves_with_path(own))
    title = type(layer).__name__ if children else repr(layer)
    yield _Row("/".join(path), "  " * len(path) + title, ", ".join(shapes), _count(params))
    for name, child in children.items():
        yield from _walk(child, params[name], (*path, name))


def _rows(model: Layer) -> list[_Row]:
    params, state = jax.eval_shape(lambda: (model.init(jax.random.key(0)), model.init_state()))
    rows = [_Row("Path", "Layer", "Parameters", "Count"), *_walk(model, params, ())]
    return [*rows, _Row("", "State, not trained", "", _count(state))] if state else rows


def summary(model: Layer) -> str:
    """The table that a notebook shows for `model`, as text. It allocates no parameters.

    A layer's count includes its children's, so the first is the whole model's.

    >>> from jaxnets import MLP
    >>> print(summary(MLP([784, 128, 10])))
    Path  Layer                 Parameters                        Count
          MLP                                                   101,770
    0       Dense(784, 128)     bias (128,), weight (784, 128)  100,480
    1       Activation('relu')                                        0
    2       Dense(128, 10)      bias (10,), weight (128, 10)      1,290
    """
    if not isinstance(model, Layer):
        raise TypeError(f"summary: expected a layer, got {type(model).__name__}")
    rows = _rows(model)
    *widths, last = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ([*map(str.ljust, row, widths), row.size.rjust(last)] for row in rows)
    return "\n".join(map("  ".join, lines))


def as_html(model: Layer) -> str | None:
    try:
        head, *body = _rows(model)
    except jax.errors.JAXTypeError:
        return None  # an `init` that needs a concrete key; the notebook then shows the `repr`

    def line(row: _Row, tag: str) -> str:
        styles = *["text-align:left;white-space:pre"] * 2, "text-align:left", "text-align:right"
        pairs = zip(styles, map(html.escape, row), strict=True)
        return "<tr>" + "".join(f'<{tag} style="{s}">{text}</{tag}>' for s, text in pairs) + "</tr>"

    lines = "".join(line(row, "td") for row in body)
    return f"<table><thead>{line(head, 'th')}</thead><tbody>{lines}</tbody></table>"
