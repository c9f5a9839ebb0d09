"""The nodes of a program that depend only on its weights, and their values."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, MutableMapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxnets_kernels._maths import typed
from jaxnets_kernels.formats import FLOAT_DTYPES
from jaxnets_kernels.rewrite.graph import Graph, Node, call, in_order, placeholder
from jaxnets_kernels.rewrite.stored import Stored
from jaxnets_kernels.rewrite.views import is_reshape, is_view

MOST_WIDENED = 1 << 16  # a larger array of narrow floats stays so, and is widened where it is read
# JAX would compile a program for each of these. NumPy needs none, and works in a forked process.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "reciprocal": np.reciprocal,
    "convert_element_type": lambda x: x,
}


@dataclasses.dataclass(eq=False)
class Result:
    """A value that depends only on weights and constants, which programs share.

    Attributes:
        description: The operation, and the `Result` of each operand.
        has_weights: Whether it depends on more than constants.
        placed: The value, by sharding, once a program reads it.
    """

    description: Hashable
    has_weights: bool
    placed: dict[Any, Any] = dataclasses.field(default_factory=dict)


class Known:
    """Finds the known nodes of a graph whose first inputs are `weights`.

    `results` has the `Result`s of all programs with these weights, by description.
    """

    def __init__(
        self, graph: Graph, weights: Sequence[Stored], results: MutableMapping[Hashable, Result]
    ) -> None:
        self.results, self.stored = results, dict[Node, Stored]()
        self._found: dict[Node, Result] = {}
        for node, stored in zip(graph.inputs, weights, strict=False):
            own = node
            if stored.stored_dtype != stored.dtype:
                own = placeholder(typed(node.shape, stored.stored_dtype))
                node.replace_by(widened(own, node.dtype))
            self.stored[own] = stored
        self.learn(graph.nodes())

    @functools.cached_property
    def is_traced(self) -> bool:
        return any(isinstance(a.held[0], jax.core.Tracer) for a in self.stored.values())

    def __contains__(self, node: Node) -> bool:
        return node in self._found

    def __getitem__(self, node: Node) -> Result:
        return self._found[node]

    def learn(self, nodes: Iterable[Node]) -> None:
        """Looks at more nodes, each listed after its operands."""
        for node in nodes:
            if node not in self and all(operand in self for operand in node.operands):
                has_weights = node in self.stored or any(map(self.has_weights, node.operands))
                if (description := self._describe(node, has_weights)) is not None:
                    self._enter(node, (node.shape, node.dtype, description), has_weights)

    def has_weights(self, node: Node) -> bool:
        return node in self and self[node].has_weights

    def is_computed_ahead(self, node: Node) -> bool:
        """Whether the node is known, and is more than another copy of an array."""
        if node.shape is None:  # of an operation with several values, it is those that count
            return node.kind == "precomputed"
        is_copy = (
            is_view(node)
            or node.kind == "Transposed"
            or (is_widening(node) and node.size > MOST_WIDENED)
        )
        return self.has_weights(node) and not is_copy

    def precomputed(self, function: Callable[[], Any], description: Hashable) -> Node:
        """Returns a known node whose value is `function()`, a pytree of arrays."""
        self._enter(node := Node("precomputed", function, (), {}, None), description, True)
        return node

    def value(self, last: Node) -> Any:
        """Computes a known node's value: in NumPy, unless a weight is a tracer or is split."""
        values: dict[Node, Any] = {}
        for node in in_order([last]):
            stored = self.stored.get(node)
            values[node] = stored.read() if stored else _compute(node, values)
        return values[last]

    def _enter(self, node: Node, description: Hashable, has_weights: bool) -> None:
        self._found[node] = self.results.setdefault(description, Result(description, has_weights))

    def _describe(self, node: Node, has_weights: bool) -> Hashable:
        """Returns what identifies the value of a node whose operands are known, or None."""
        if node.kind == "constant":
            is_number = not (node.shape or isinstance(node.params["value"], jax.Array))
            return np.asarray(node.params["value"]).tobytes() if is_number else None
        if not node.operands:
            return self.stored.get(node)
        is_repeated = node.kind == "broadcast_in_dim" and has_weights and not is_reshape(node)
        if is_repeated or (node.equation and node.equation.effects):
            return None
        inputs, params = node.arguments(self.__getitem__)
        try:
            hash(description := (node.kind, *inputs, *params.items()))
        except TypeError:
            return None
        return description


def widened(node: Node, dtype: Any) -> Node:
    return call(lax.convert_element_type, node, new_dtype=dtype, like=typed(node.shape, dtype))


def is_widening(node: Node) -> bool:
    is_to_float32 = node.kind == "convert_element_type" and node.dtype == np.float32
    return is_to_float32 and node.inputs[0].dtype in FLOAT_DTYPES[1:]


def _compute(node: Node, values: dict[Node, Any]) -> Any:
    inputs, params = node.arguments(values.__getitem__)
    if node.shape is None or any(isinstance(values[a], jax.Array) for a in node.operands):
        return node.compute(values.__getitem__)
    if node.kind == "transpose":
        return inputs[0].transpose(params["permutation"])
    if is_reshape(node):
        return np.reshape(inputs[0], node.shape)
    if node.kind == "broadcast_in_dim" and not node.inputs[0].shape:
        return np.full(node.shape, inputs[0], node.dtype)
    if node.kind == "slice" and not params["strides"]:
        return inputs[0][*map(slice, params["start_indices"], params["limit_indices"])].copy()
    if node.kind == "convert_element_type" and node.is_bfloat16 and node.inputs[0].is_float32:
        return np.asarray(inputs[0]).astype(node.dtype)
    if node.kind in _ARITHMETIC and node.dtype in (np.float32, np.float64):
        with np.errstate(all="ignore"):
            arrays = (np.asarray(a, node.dtype) for a in inputs)
            return np.asarray(_ARITHMETIC[node.kind](*arrays), node.dtype)
    value = node.compute(values.__getitem__)
    is_array = isinstance(node.dtype, np.dtype) and not isinstance(value, jax.core.Tracer)
    return np.asarray(value, node.dtype) if is_array else value
