"""Finds softmax and log-softmax, written by hand or by `jax.nn`."""

import math

from jaxnets_kernels._backends import INTERNAL
from jaxnets_kernels.ops.log_softmax import log_softmax
from jaxnets_kernels.ops.softmax import softmax
from jaxnets_kernels.rewrite.activations import derivative_of
from jaxnets_kernels.rewrite.arithmetic import Lines, number
from jaxnets_kernels.rewrite.graph import Node, op
from jaxnets_kernels.rewrite.passes import RECOGNISE
from jaxnets_kernels.rewrite.reading import read
from jaxnets_kernels.rewrite.views import before_reshapes, either_way, unbroadcast


@RECOGNISE("div", "custom_jvp_call")
def _softmax(node: Node) -> Node | None:
    lines = softmax_of(node)
    return lines and op(softmax, lines.x, axis=lines.axes, backend=INTERNAL, like=node)


@RECOGNISE("sub")
def _log_softmax(node: Node) -> Node | None:
    shifted, log = node.inputs[0], _one_each(node.inputs[1])
    sums = log.kind == "log" and Lines.of(before_reshapes(log.inputs[0]), "reduce_sum")
    if not (sums and sums.are_spread_by(node.inputs[1]) and sums.x.inputs == (shifted,)):
        return None
    lines = _exponentials(sums)
    return lines and op(log_softmax, lines.x, axis=lines.axes, backend=INTERNAL, like=node)


def softmax_of(node: Node) -> Lines | None:
    """Returns the logits and the axes, if the node is a softmax with the usual derivative."""
    if node.kind == "jaxnets_softmax":
        is_plain = len(node.inputs) == 1 and not (node.params["quiet"] or node.params["backend"])
        return Lines(node.inputs[0], node.params["axes"]) if is_plain else None
    lines = _with_value_of_softmax(node)
    is_custom = lines and node.kind == "custom_jvp_call"
    return None if is_custom and not _has_usual_derivative(node, lines) else lines


def _with_value_of_softmax(node: Node) -> Lines | None:
    if node.kind == "custom_jvp_call" and len(node.inputs) == 1 and node.is_float32:
        inner = read(node.params["call_jaxpr"])
        lines = _with_value_of_softmax(inner.outputs[0])
        is_whole = lines and [lines.x] == inner.inputs and not inner.effects
        return lines._replace(x=node.inputs[0]) if lines and is_whole else None
    sums = node.kind == "div" and _sums(node.inputs[1])
    return _exponentials(sums) if sums and sums.x is node.inputs[0] else None


def _has_usual_derivative(node: Node, lines: Lines | None) -> bool:
    """Whether its `custom_jvp` gives `y * (dx - sum(y * dx))`, as that of `jax.nn.softmax` does."""
    graph = derivative_of(node)
    if not (graph and lines) or graph.effects or graph.outputs[0].kind != "mul":
        return False
    x, dx = graph.inputs
    for y, rest in either_way(graph.outputs[0]):
        sums = rest.kind == "sub" and rest.inputs[0] is dx and _sums(rest.inputs[1])
        if sums and sums.x.kind == "mul" and {*sums.x.inputs} == {y, dx}:
            return sums.axes == lines.axes and _with_value_of_softmax(y) == (x, lines.axes)
    return False


def _one_each(node: Node) -> Node:
    return before_reshapes(unbroadcast(node, node.ndim))


def _sums(node: Node) -> Lines | None:
    """Reads `sum(x, axes, keepdims=True)`."""
    lines = Lines.of(_one_each(node), "reduce_sum")
    return lines if lines and lines.are_spread_by(node) else None


def _exponentials(lines: Lines) -> Lines | None:
    """Returns the logits, if these lines are `exp(logits - max(logits))`.

    Without the maximum they could overflow, where the kernel would not.
    """
    if lines.x.kind != "exp" or (shifted := lines.x.inputs[0]).kind != "sub":
        return None
    logits, top = Lines(shifted.inputs[0], lines.axes), _one_each(shifted.inputs[1])
    if top.kind == "stop_gradient":
        top = before_reshapes(top.inputs[0])
    if top.kind == "max" and number(top.inputs[0]) == -math.inf:
        top = top.inputs[1]
    is_top = Lines.of(top, "reduce_max") == logits and logits.are_spread_by(shifted.inputs[1])
    return logits if is_top else None
