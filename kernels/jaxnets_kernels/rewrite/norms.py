"""Finds layer norm, RMS norm, and batch norm in training, however their factors are grouped."""

import functools
import math
from typing import NamedTuple

import numpy as np
from jax import lax

from jaxnets_kernels._backends import INTERNAL
from jaxnets_kernels._maths import typed
from jaxnets_kernels.ops.batch_norm import batch_norm
from jaxnets_kernels.ops.layer_norm import normalize
from jaxnets_kernels.rewrite.arithmetic import Lines, number, scaling
from jaxnets_kernels.rewrite.graph import Node, call, constant, in_order, op, result
from jaxnets_kernels.rewrite.passes import RECOGNISE
from jaxnets_kernels.rewrite.views import (
    as_vector,
    before_reshapes,
    either_way,
    reshaped,
    unbroadcast,
)


class _Norm(NamedTuple):
    """`(x - mean) / sqrt(variance + eps)` along `lines`, times `scales`. RMS norm has no mean."""

    lines: Lines
    mean: Node | None
    variance: Node
    eps: float
    scales: list[Node]


@RECOGNISE("add")
def _with_bias(node: Node) -> Node | None:
    for y, bias in either_way(node):
        if y.shape == node.shape and len(y.users) == 1 and (norm := _read_norm(y)):
            return _as_op(norm, bias)
    return None


@RECOGNISE("mul", "div")
def _without_bias(node: Node) -> Node | None:
    norm = _read_norm(node)
    return norm and _as_op(norm, None)


def _as_op(norm: _Norm, bias: Node | None) -> Node | None:
    x, axes = norm.lines
    is_layer_norm = axes == tuple(range(axes[0], x.ndim))
    if not (is_layer_norm or (norm.mean and axes == tuple(range(x.ndim - 1)))):
        return None
    features = axes if is_layer_norm else [x.ndim - 1]
    scales = norm.scales or [constant(np.float32(1))]
    given = [as_vector(a, x.shape, features) for a in (*scales, bias or constant(np.float32(0)))]
    *vectors, shift = given
    if not (shift and all(vectors)):
        return None
    scale = functools.reduce(lambda a, b: call(lax.mul, a, b, like=a), filter(None, vectors))
    if not is_layer_norm:
        return _as_batch_norm(norm, scale, shift)
    rows = reshaped(x, [*x.shape[: axes[0]], scale.size])
    settings = {"eps": norm.eps, "centre": bool(norm.mean), "backend": INTERNAL}
    return reshaped(op(normalize, rows, scale, shift, like=rows, **settings), x.shape)


def _as_batch_norm(norm: _Norm, scale: Node, bias: Node) -> Node | None:
    """Also gives the op's statistics to whatever else reads them, such as running averages."""
    statistics = [a for a in (norm.mean, norm.variance) if a]
    if {*statistics} & {*in_order([scale, bias])}:
        return None
    settings = {"eps": norm.eps, "activation": "linear", "slope": 0.0}
    both = Node("jaxnets_batch_norm", batch_norm, [norm.lines.x, scale, bias], settings, None)
    both.is_rewritten = True
    for index, old in enumerate(statistics, 1):
        old.replace_by(reshaped(result(both, index, typed([old.size])), old.shape))
    return result(both, 0, norm.lines.x)


def _read_norm(node: Node) -> _Norm | None:
    if node.kind not in ("mul", "div"):
        return None
    factors = _factors(node)
    for root, power in factors:
        inside = _under_root(before_reshapes(unbroadcast(root, root.ndim)), power)
        if not (inside and (found := _variance(inside[0]))):
            continue
        lines, is_centred = found
        others = [a for a, own in factors if own == 1 and a is not root]
        if len(others) != len(factors) - 1 or lines.x.shape != node.shape:
            return None
        for x in others if lines.are_spread_by(root) else ():
            if _centred(x) == lines if is_centred else _without_zero(x) is lines.x:
                others.remove(x)
                mean = before_reshapes(unbroadcast(x.inputs[1], x.ndim)) if is_centred else None
                return _Norm(lines, mean, *inside, [a for a in others if number(a) != 1])
    return None


def _factors(node: Node, depth: int = 3) -> list[tuple[Node, int]]:
    """Returns the factors of a product or a quotient, each with its power: 1 or -1."""

    def inner(a: Node) -> list[tuple[Node, int]]:
        is_product = depth > 1 and a.kind in ("mul", "div") and len(a.users) == 1
        return _factors(a, depth - 1) if is_product else [(a, 1)]

    a, b = node.inputs
    return inner(a) + (inner(b) if node.kind == "mul" else [(b, -1)])


def _under_root(node: Node, power: int) -> tuple[Node, float] | None:
    """Returns `variance` and `eps`, if `node ** power` is `1 / sqrt(variance + eps)`."""
    own = {"sqrt": 0.5, "rsqrt": -0.5}.get(node.kind)
    if (number(node.inputs[1]) if node.kind == "pow" else own) != -0.5 * power:
        return None
    total = before_reshapes(node.inputs[0])
    for variance, other in either_way(total) if total.kind == "add" else ():
        if (eps := number(other)) is not None and eps >= 0:
            return before_reshapes(variance), eps
    return None


def _variance(node: Node) -> tuple[Lines, bool] | None:
    """Returns the lines whose variance the node is, and True; or whose mean square, and False."""
    node = before_reshapes(node)
    if node.kind == "max":
        return next((_variance(a) for a, b in either_way(node) if number(b) == 0), None)
    if node.kind == "select_n":  # `jnp.var` gives NaN for too few values
        chosen = number(node.inputs[0])
        return None if chosen is None else _variance(node.inputs[1 + int(chosen)])
    if node.kind == "sub":  # mean(x ** 2) - mean(x) ** 2
        mean = (root := _squared(before_reshapes(node.inputs[1]))) and _mean(root)
        return (mean, True) if mean and _mean_square(node.inputs[0]) == mean else None
    if not (lines := _mean_square(node)):
        return None
    centred = _centred(lines.x)
    return (centred, True) if centred and centred.axes == lines.axes else (lines, False)


def _mean(node: Node) -> Lines | None:
    found = scaling(before_reshapes(node))
    if not (found and (lines := Lines.of(before_reshapes(found[0]), "reduce_sum"))):
        return None
    count = math.prod(lines.x.shape[axis] for axis in lines.axes)
    return lines if math.isclose(found[1] * count, 1, rel_tol=2e-7) else None


def _mean_square(node: Node) -> Lines | None:
    lines = _mean(node)
    return lines._replace(x=x) if lines and (x := _squared(lines.x)) else None


def _squared(node: Node) -> Node | None:
    is_square = (
        node.kind == "square"
        or (node.kind == "integer_pow" and node.params["y"] == 2)
        or (node.kind == "pow" and number(node.inputs[1]) == 2)
        or (node.kind == "mul" and node.inputs[0] is node.inputs[1])
    )
    return node.inputs[0] if is_square and node.inputs[0].shape == node.shape else None


def _centred(node: Node) -> Lines | None:
    """Reads `x - mean(x, axes, keepdims=True)`."""
    if node.kind != "sub":
        return None
    x, mean = node.inputs
    lines = _mean(unbroadcast(mean, mean.ndim))
    return lines if lines and lines.x is x and lines.are_spread_by(mean) else None


def _without_zero(node: Node) -> Node:
    """Flax's RMS norm subtracts a mean of 0."""
    return node.inputs[0] if node.kind == "sub" and number(node.inputs[1]) == 0 else node
