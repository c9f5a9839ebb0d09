"""An ONNX graph under construction. Duplicate nodes are shared, and unused ones are dropped."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from jax.export import is_symbolic_dim
from onnx import helper

from jaxnets._trees import digest
from jaxnets.interop._onnx import sizes


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """An array in the graph. `data` is the name of a node's output, or a constant array.

    The optional fields record how the value was computed, so that rules can simplify and fuse.
    """

    data: Any
    shape: tuple[Any, ...]
    dtype: Any
    compact: "Value | None" = None  # the value before broadcasting, with size 1 on those axes
    source: "Value | None" = None  # the value before reshaping
    factors: "tuple[Value, Value] | None" = None  # the two operands, if this is a matrix product
    logit: "Value | None" = None  # the operand, if this is a sigmoid

    @property
    def unbroadcast(self) -> "Value":
        """The value before any broadcast, for an operator that broadcasts its operands itself."""
        return self.compact or self

    @property
    def known(self) -> Any:
        """The array of `unbroadcast` if that is a constant, and otherwise None."""
        return None if isinstance(self.unbroadcast.data, str) else self.unbroadcast.data

    def like(self, data: Any, shape: Sequence[Any] | None = None) -> "Value":
        return Value(data, self.shape if shape is None else tuple(shape), self.dtype)


def is_static(shape: Sequence[Any]) -> bool:
    return not any(map(is_symbolic_dim, shape))


def type_code(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def declare(name: str, like: Any) -> Any:
    shape = [str(size) if is_symbolic_dim(size) else int(size) for size in like.shape]
    return helper.make_tensor_value_info(name, type_code(like.dtype), shape)


class Graph:
    """Collects nodes and constants. `size_sources` maps each dynamic size to an input and axis."""

    def __init__(self, size_sources: dict[str, tuple[str, int]]) -> None:
        self.constants: dict[str, np.ndarray] = {}
        self.path: tuple[str, ...] = ()  # of the layer that is being translated
        self._size_sources = size_sources
        self._scopes: list[dict[Any, Any]] = [{}]  # nodes by what they compute, per loop level
        self._count = itertools.count()

    def new_name(self, kind: str) -> str:
        return "/".join([*self.path, f"{kind}_{next(self._count)}"])

    def name(self, value: Any) -> str:
        """Returns the name in the graph of a `Value`, name or array. Equal constants share one."""
        data = value.data if isinstance(value, Value) else value
        if isinstance(data, str):
            return data
        array = np.asarray(data, order="C")
        name = f"c{digest(array)}"
        self.constants[name] = array
        return name

    def ops(self, kind: str, count: int, *inputs: Any, **attributes: Any) -> list[str]:
        """Adds a node unless an identical one exists, and returns its `count` output names."""
        names = list(map(self.name, inputs))
        key = kind, count, *names, repr(attributes)
        for scope in self._scopes:
            if key in scope:
                return list(scope[key].output)
        outputs = [self.new_name(kind) for _ in range(count)]
        self._scopes[-1][key] = helper.make_node(kind, names, outputs, **attributes)
        return outputs

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        return self.ops(kind, 1, *inputs, **attributes)[0]

    def named_op(self, name: str, kind: str, *inputs: Any) -> str:
        """Adds a node with a name, which a runtime shows if the node fails."""
        output = self.new_name(kind)
        self._scopes[-1][output] = helper.make_node(kind, map(self.name, inputs), [output], name)
        return output

    def sizes(self, shape: Sequence[Any]) -> Any:
        """Returns `shape` as an int64 vector. Symbolic sizes are computed from input shapes."""
        if is_static(shape):
            return np.array(shape, np.int64)
        parts = list(map(self.size, shape))
        return self.op("Concat", *parts, axis=0) if parts[1:] else parts[0]

    def size(self, size: Any) -> Any:
        """Returns one size, or the text of one, as an int64 vector of length 1."""
        return sizes.evaluate(size, self._size, self._combine)

    def _size(self, leaf: int | str) -> Any:
        if isinstance(leaf, int):
            return np.array([leaf], np.int64)
        name, axis = self._size_sources[leaf]
        return self.op("Shape", name, start=axis, end=axis + 1)

    def _combine(self, function: str, a: Any, b: Any) -> str:
        if function == "floordiv":  # Div rounds towards zero
            return self.op("Div", self.op("Sub", a, self.op("Mod", a, b)), b)
        return self.op(function.capitalize(), a, b)

    @contextlib.contextmanager
    def inner(self) -> Iterator[None]:
        """Opens a scope for a loop's body. Call `close` inside it to get the body's graph."""
        self._scopes.append({})
        yield
        self._scopes.pop()

    def close(self, inputs: Sequence[Value], outputs: dict[str, Value]) -> Any:
        """Returns an ONNX graph of the innermost scope's nodes that `outputs` depend on."""
        ends = [helper.make_node("Identity", [self.name(v)], [name]) for name, v in outputs.items()]
        nodes, wanted = [], set(outputs)
        for node in reversed([*self._scopes[-1].values(), *ends]):
            if wanted.intersection(node.output):
                nodes.append(node)
                wanted.update(names_read([node]))
        return helper.make_graph(
            nodes[::-1],
            self.new_name("graph"),
            [declare(value.data, value) for value in inputs],
            [declare(name, value) for name, value in outputs.items()],
        )


def names_read(nodes: Sequence[Any]) -> Iterator[str]:
    for node in nodes:
        yield from node.input
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from names_read(attribute.g.node)
