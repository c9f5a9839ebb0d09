"""A traced program as a graph of nodes, which patterns edit in place."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util


class Node:
    """One operation and its value.

    Attributes:
        kind: The name of its primitive, or of the function given to `call`; or `"input"`,
            `"constant"`, `"precomputed"` for a packed or converted weight, or `"result"` for one of
            the values of an operation that has several.
        function: Computes the value as `function(*inputs, **params)`.
        inputs: Nodes.
        params: Its settings. Those of a `call` may hold nodes too, at any depth.
        shape: That of its value, or None if it has several.
        dtype: Likewise.
        equation: The equation of the traced program that it stands for, if any.
        users: The live nodes that read it, once for each time that they do.
        scope: The names that it was traced under, for profiles and error messages.
        is_rewritten: Whether it is work that a pattern has given to one of our ops.
    """

    def __init__(
        self,
        kind: str,
        function: Any,
        inputs: Sequence["Node"],
        params: dict[str, Any],
        like: Any,
        equation: Any = None,
    ) -> None:
        self.kind, self.function, self.inputs, self.params = kind, function, tuple(inputs), params
        self.shape: Any = getattr(like, "shape", None)
        self.dtype: Any = getattr(like, "dtype", None)
        self.weak_type = bool(getattr(like, "weak_type", False))
        self.equation, self.is_rewritten = equation, False
        self.users: list[Node] = []
        self.scope: Any = None
        self.operands = self._find_operands()

    def __repr__(self) -> str:
        return f"<{self.kind} {self.dtype}{list(self.shape or ())}>"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return functools.reduce(int.__mul__, self.shape, 1)

    @property
    def is_float32(self) -> bool:
        """Whether it is an array that our kernels could compute."""
        return self.shape is not None and self.dtype == np.float32 and 0 not in self.shape

    @property
    def is_bfloat16(self) -> bool:
        """Whether it is an array that only our products could compute."""
        return self.shape is not None and self.dtype == jnp.bfloat16 and 0 not in self.shape

    def update(self, inputs: Sequence["Node"] | None = None, **params: Any) -> None:
        """Changes this live node's inputs or some of its settings."""
        before = self.operands
        self.inputs = self.inputs if inputs is None else tuple(inputs)
        self.params = self.params | params
        self.operands = self._find_operands()
        _attach(self, self.operands)
        _detach(self, before)

    def replace_by(self, other: "Node") -> None:
        """Makes every user of this node read `other` instead."""
        other.scope = other.scope or self.scope
        for user in dict.fromkeys(self.users):
            inputs, params = user.arguments(lambda node: other if node is self else node)
            user.update(inputs, **params)

    def arguments(self, value_of: Callable[["Node"], Any]) -> tuple[list[Any], dict[str, Any]]:
        """Returns the inputs and the settings, with `value_of(node)` in place of each node."""
        params = self.params
        if len(self.operands) > len(self.inputs):
            params = jax.tree.map(lambda a: value_of(a) if isinstance(a, Node) else a, params)
        return list(map(value_of, self.inputs)), params

    def copy(self, value_of: Callable[["Node"], "Node"]) -> "Node":
        """Returns the same operation on `value_of(operand)` for each operand."""
        new = Node(self.kind, self.function, *self.arguments(value_of), self, self.equation)
        new.scope, new.is_rewritten = self.scope, self.is_rewritten
        return new

    def compute(self, value_of: Callable[["Node"], Any]) -> Any:
        inputs, params = self.arguments(value_of)
        scope = source_info_util.current_name_stack()
        traceback = self.equation and self.equation.source_info.traceback
        with source_info_util.user_context(traceback, name_stack=scope + (self.scope or scope[:0])):
            return self.function(*inputs, **params)

    def _find_operands(self) -> tuple["Node", ...]:
        if self.equation or self.kind == "constant":
            return self.inputs
        return *self.inputs, *(a for a in jax.tree.leaves(self.params) if isinstance(a, Node))


def _attach(user: Node, operands: Iterable[Node]) -> None:
    """Records that `user` reads `operands`. Those that had no user become live, and so on."""
    pending = [(user, operand) for operand in operands]
    while pending:
        user, node = pending.pop()
        if not node.users:
            pending += [(node, operand) for operand in node.operands]
        node.users.append(user)


def _detach(user: Node, operands: Iterable[Node]) -> None:
    pending = [(user, operand) for operand in operands]
    while pending:
        user, node = pending.pop()
        node.users.remove(user)
        if not node.users:
            pending += [(node, operand) for operand in node.operands]


def call(function: Callable[..., Any], *inputs: Node, like: Any, **params: Any) -> Node:
    """Returns a node for `function(*inputs, **params)`, with the shape and dtype of `like`."""
    return Node(function.__name__, function, inputs, params, like)


def op(
    function: Callable[..., Any], *inputs: Node, like: Any, precision: Any = None, **params: Any
) -> Node:
    """Like `call`, for one of our ops. `precision` is the `jax.default_matmul_precision` for it."""

    def with_precision(*values: Any, precision: str | None, **settings: Any) -> Any:
        with jax.default_matmul_precision(precision):
            return function(*values, **settings)

    node = Node(function.__name__, with_precision, inputs, params | {"precision": precision}, like)
    node.is_rewritten = True
    return node


def result(several: Node, index: int, like: Any) -> Node:
    """Returns a node for one of the values of an operation that has several."""
    return Node("result", lambda values, index: values[index], [several], {"index": index}, like)


def constant(value: Any, like: Any = None) -> Node:
    return Node("constant", lambda value: value, (), {"value": value}, like or jax.typeof(value))


def placeholder(like: Any) -> Node:
    return Node("input", None, (), {}, like)


def scalar(node: Node) -> float | None:
    """Returns the number that fills the node's value, or None unless it is known to be one."""
    while node.kind in ("broadcast_in_dim", "reshape", "convert_element_type"):
        if node.kind == "convert_element_type" and node.dtype != np.float32:
            return None
        node = node.inputs[0]
    value = node.params["value"] if node.kind == "constant" else None
    if value is None or isinstance(value, jax.Array) or node.shape != ():
        return None
    return None if np.iscomplexobj(value) else float(np.float32(value))


def in_order(last: Iterable[Node], is_done: Callable[[Node], bool] | None = None) -> list[Node]:
    """Returns these nodes and all that they depend on, each after its operands.

    Nodes for which `is_done` is true are left out, with whatever only they depend on.
    """
    order: list[Node] = []
    seen: set[Node] = set()
    pending = [(node, False) for node in reversed(list(last))]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            order.append(node)
        elif node not in seen and not (is_done and is_done(node)):
            seen.add(node)
            pending.append((node, True))
            pending += [(operand, False) for operand in reversed(node.operands)]
    return order


class Graph:
    """A program from `inputs` to `outputs`. Its `effects`, such as prints, keep their order."""

    def __init__(
        self, inputs: Sequence[Node], outputs: Sequence[Node], effects: Sequence[Node] = ()
    ) -> None:
        self.inputs, self._effect_count = list(inputs), len(effects)
        self._end = Node("end", None, (), {}, None)
        self._end.update([*effects, *outputs])

    @property
    def outputs(self) -> tuple[Node, ...]:
        return self._end.inputs[self._effect_count :]

    @property
    def effects(self) -> tuple[Node, ...]:
        return self._end.inputs[: self._effect_count]

    def nodes(self) -> list[Node]:
        """Returns the live nodes, each after its operands."""
        return in_order(self._end.inputs)

    def evaluate(self, *arguments: Any) -> list[Any]:
        values = dict(zip(self.inputs, arguments, strict=True))
        for node in self.nodes():
            if node not in values:
                values[node] = node.compute(values.__getitem__)
        return [values[node] for node in self.outputs]
