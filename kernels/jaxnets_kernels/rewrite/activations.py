"""Finds activation functions, by comparing an expression with the traced form of each."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnets_kernels._maths import typed
from jaxnets_kernels.ops.activations import FUSED_IN_TRAINING, NAMES, RAMP, activate
from jaxnets_kernels.ops.gelu import activate_fastest
from jaxnets_kernels.rewrite.graph import Graph, Node, scalar
from jaxnets_kernels.rewrite.passes import FUSE, RECOGNISE
from jaxnets_kernels.rewrite.reading import read
from jaxnets_kernels.rewrite.views import Source, either_way

_ANY_SLOPE = float(np.float32(0.3183))  # in a spelling, this number matches any other


def _tanh_gelu(x: Any, cube: Any) -> Any:
    return 0.5 * x * (1 + jnp.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * cube)))


# How each activation may be written, by the last operation in it. All of one name have the same
# values and derivatives, NaN and the kink at 0 included.
_SPELLINGS: dict[str, list[str | tuple[str, Callable[[Any], Any]]]] = {
    "custom_jvp_call": ["relu", "softplus"],
    "max": [RAMP],
    "logistic": ["sigmoid"],
    "tanh": ["tanh"],
    "exp": ["gaussian"],
    "div": ["softsign"],
    "result": ["softsign"],  # from JAX 0.12 on, it is one of two results of a `custom_jvp`
    "min": ["hard_sigmoid"],
    "select_n": ["leaky_relu", "elu", "step"],
    "mul": [
        "silu",
        "gelu_tanh",
        ("gelu", functools.partial(jax.nn.gelu, approximate=False)),
        ("gelu_tanh", lambda x: _tanh_gelu(x, x**3)),
        ("gelu", lambda x: 0.5 * x * (1 + jax.lax.erf(x / 2**0.5))),
        "mish",
        "selu",
    ],
}
assert {s for each in _SPELLINGS.values() for s in each} >= {*NAMES} - {"linear", "gelu"}


def activation(x: Node, name: str, slope: float = 0.0) -> Node:
    return Node("activation", activate_fastest, [x], {"name": name, "slope": slope}, x)


@functools.cache
def _traced(spelling: Any) -> tuple[str, Graph]:
    if isinstance(spelling, str):
        spelling = spelling, lambda x, name=spelling: activate(x, name, _ANY_SLOPE)
    with jax.numpy_dtype_promotion("standard"):
        return spelling[0], read(jax.make_jaxpr(spelling[1])(typed([2])))


@RECOGNISE(*_SPELLINGS)
def _spelled_out(node: Node) -> Node | None:
    if not _is_of_one_array(node):
        return None
    for name, graph in map(_traced, _SPELLINGS[node.kind]):
        found = _match(graph.outputs[0], node, {})
        if found and (x := found[graph.inputs[0]]).shape == node.shape and x.is_float32:
            return activation(x, name, found.get("slope", 0.0))
    return None


def _is_of_one_array(node: Node) -> bool:
    """A quick test that spares most products of two arrays the tracing of every spelling."""
    if len(node.inputs) != 2 or any(scalar(a) is not None for a in node.inputs):
        return True

    def near(nodes: set[Node], depth: int) -> set[Node]:
        before = {a for b in nodes for a in b.inputs if a.shape == node.shape}
        return nodes | near(before, depth - 1) if depth else nodes

    return any(near({a}, 1) & near({b}, 5) for a, b in (node.inputs, node.inputs[::-1]))


@RECOGNISE("jaxnets_gelu")
def _gelu(node: Node) -> Node | None:
    return activation(node.inputs[0], "gelu") if node.params["backend"] is None else None


def _match(
    wanted: Node, node: Node, found: dict[Any, Any], in_derivative: bool = False
) -> dict[Any, Any] | None:
    """Returns `found` with the node for each input of `wanted`, or None if the two differ."""
    if wanted.kind == "input":
        return found | {wanted: node} if found.get(wanted, node) is node else None
    if (number := scalar(wanted)) is not None:
        if number == _ANY_SLOPE and (slope := scalar(node)) is not None and 0 < slope < 1:
            return found | {"slope": slope} if found.get("slope", slope) == slope else None
        return found if number == scalar(node) else None
    if (wanted.kind, wanted.dtype, len(wanted.inputs)) != (node.kind, node.dtype, len(node.inputs)):
        return None
    if node.kind != "custom_jvp_call" and wanted.params != node.params:
        return None
    for inputs in either_way(node) if len(node.inputs) == 2 else [node.inputs]:
        more: dict[Any, Any] | None = found
        for pair in zip(wanted.inputs, inputs, strict=True):
            more = None if more is None else _match(*pair, more, in_derivative)
        if more is not None:
            is_custom = node.kind == "custom_jvp_call"
            return more if not is_custom or _is_same_rule(wanted, node, in_derivative) else None
    return None


def _is_same_rule(wanted: Node, node: Node, in_derivative: bool) -> bool:
    """Whether two functions with a `custom_jvp` compute the same value and the same derivative.

    That tells `jax.nn.relu` from a user's function of the same name with another derivative.
    """
    for trace in (_value,) if in_derivative else (_value, derivative_of):
        ours, theirs = _traced_once(trace, wanted), trace(node)
        if not (ours and theirs) or theirs.effects:
            return False
        inputs = dict(zip(ours.inputs, theirs.inputs, strict=True))
        if len(ours.outputs) != len(theirs.outputs) or any(
            _match(a, b, inputs, True) is None
            for a, b in zip(ours.outputs, theirs.outputs, strict=True)
        ):
            return False
    return True


@functools.cache
def _traced_once(trace: Callable[[Node], Graph | None], node: Node) -> Graph | None:
    return trace(node)


def _value(node: Node) -> Graph:
    return read(node.params["call_jaxpr"])


def derivative_of(node: Node) -> Graph | None:
    def tangent(x: Any, dx: Any) -> Any:
        def function(x: Any) -> Any:
            return node.function(x, *map(np.float32, map(scalar, node.inputs[1:])), **node.params)

        return jax.jvp(function, (x,), (dx,))[1]

    try:
        return read(jax.make_jaxpr(tangent)(*[node.equation.invars[0].aval] * 2))
    except Exception:  # a user's rule may raise anything, and need never run
        return None


@FUSE("activation")
def _after_batch_norm(node: Node) -> Node | None:
    source = Source.of(node.inputs[0], "result")
    if not source or source.op.params["index"] or node.params["name"] not in FUSED_IN_TRAINING:
        return None
    (norm,) = source.op.inputs
    if norm.kind != "jaxnets_batch_norm" or norm.params["activation"] != "linear":
        return None
    norm.update(activation=node.params["name"], slope=node.params["slope"])
    norm.is_rewritten = True
    return source.end
