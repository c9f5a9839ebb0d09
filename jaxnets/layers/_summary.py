"""`jn.summary`: a model as a text table of paths, layers, parameter shapes and counts."""

from jaxnets.layers._base import Layer
from jaxnets.layers._display import table_rows


def summary(model: Layer) -> str:
    """Returns a text table of the model's paths, layers, parameter shapes and parameter counts.

    A notebook shows the same table for a model. No parameters are allocated. A layer's count
    includes those of its children, so the first count is that of the whole model.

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
    rows = table_rows(model)
    *widths, last = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ([*map(str.ljust, row, widths), row.size.rjust(last)] for row in rows)
    return "\n".join(map("  ".join, lines))
