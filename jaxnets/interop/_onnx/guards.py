"""Adds nodes that make a runtime refuse the inputs for which a file would give wrong numbers."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxnets.interop._onnx.graph import Graph, Value, type_code
from jaxnets.interop._onnx.sizes import Condition
from jaxnets.interop._onnx.spec import ExportSpec
from jaxnets.interop._onnx.translate import call


def guarded(
    g: Graph,
    spec: ExportSpec,
    conditions: Sequence[Condition],
    inputs: Sequence[Value],
    results: Sequence[Value],
) -> list[Value]:
    """Returns `results`, made to depend on an assertion of all that the graph assumes."""
    zeros = [_assert(g, *pair) for pair in _assumptions(g, spec, conditions, inputs, results)]
    if not zeros:
        return list(results)
    zero = functools.reduce(functools.partial(g.op, "Add"), zeros)
    shapes = (g.op("Add", g.op("Shape", y), zero) for y in results)
    return [
        y.like(g.op("Reshape", y, shape, allowzero=1))
        for y, shape in zip(results, shapes, strict=True)
    ]


def _assert(g: Graph, holds: Any, message: str) -> str:
    """Returns `[0]` from a node that fails unless `holds`, which is a boolean of shape `(1,)`.

    ONNX has no assertion, but every runtime refuses to reshape one element into two. Its error
    gives the node's name, which is the message.
    """
    size = g.op("Sub", np.array([2], np.int64), g.op("Cast", holds, to=type_code(np.int64)))
    return g.named_op(message, "Reshape", np.zeros(1, np.int64), size)


def _assumptions(
    g: Graph,
    spec: ExportSpec,
    conditions: Sequence[Condition],
    inputs: Sequence[Value],
    results: Sequence[Value],
) -> Iterator[tuple[Any, str]]:
    """Yields a test and a message for each assumption about the inputs."""
    # A size of 0 can give no wrong number if it leaves every result empty.
    not_empty = [n for n in spec.sizes if not all(n in map(str, y.shape) for y in results)]
    for condition in dict.fromkeys([*conditions, *(Condition(name, "1") for name in not_empty)]):
        larger, smaller = (g.size(side) for side in condition)
        yield g.op("GreaterOrEqual", larger, smaller), f"this model needs {condition}"

    # A runtime does not compare the axes that share a name, and would broadcast one of size 1.
    for name, axes in spec.axes.items():
        for axis, size in axes.items():
            if (source := spec.size_sources[size]) != (name, axis):
                same = g.op("Equal", g.op("Shape", name, start=axis, end=axis + 1), g.size(size))
                yield same, f"{name} and {source[0]} need the same {size}"

    if message := spec.model._input_rule:

        def is_obeyed(*arrays: Any) -> Any:
            x, mask, _ = spec.arguments(arrays)
            return spec.model._obeys_input_rule(x, mask).all().reshape(1)

        yield call(g, is_obeyed, *inputs)[0], message
