"""Finds matrix products, and fuses each with its bias, activation and residual sum."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxnets_kernels._maths import typed
from jaxnets_kernels.formats import is_worth_packing
from jaxnets_kernels.ops.dense import Transposed, project
from jaxnets_kernels.precision import BFLOAT16
from jaxnets_kernels.rewrite.graph import Node, call, op
from jaxnets_kernels.rewrite.known import widened
from jaxnets_kernels.rewrite.passes import FINISH, FUSE, RECOGNISE
from jaxnets_kernels.rewrite.reading import PRODUCT_PRIMITIVES
from jaxnets_kernels.rewrite.views import (
    Source,
    as_vector,
    before_reshapes,
    either_way,
    inverse,
    is_whole,
    reshaped,
    transposed,
    unbroadcast,
)

PRODUCTS = "project", "project_jointly", "project_gated"
_NEAR = 40  # nodes: enough to see past a norm
_BARE: dict[str, Any] = dict.fromkeys(["bias", "scale", "mask", "residual"])
_BARE |= {"activation": "linear", "slope": 0.0, "input_bits": 8}


def product(x: Node, weight: Node, **params: Any) -> Node:
    """Returns a node for `project`, with all its settings by name."""
    like = typed((*x.shape[:-1], weight.shape[1]), x.dtype)
    return op(project, x, weight, like=like, **(_BARE | params))


def precision_of(node: Node) -> str | None:
    """Returns the `jax.default_matmul_precision` that gives at least an equation's precision."""
    given, default = node.params["precision"], jax.default_matmul_precision.value
    if given is None:
        return None
    if not isinstance(given, tuple):
        return BFLOAT16
    highest = max(given, key=lambda precision: precision.value)
    is_default = default in ("bfloat16", "tensorfloat32", "float32")
    return default if is_default and lax.Precision(default) == highest else highest.name.lower()


@RECOGNISE("dot_general")
def _dot(node: Node) -> Node | None:
    summed, batched = node.params["dimension_numbers"]
    is_narrow = all(a.is_bfloat16 for a in node.inputs)
    fits = is_narrow or (node.is_float32 and any(a.is_float32 for a in node.inputs))
    if batched[0] or not summed[0] or not fits or not all(a.size for a in node.inputs):
        return None
    free = [[d for d in range(a.ndim) if d not in own] for a, own in zip(node.inputs, summed)]  # noqa: B905
    side = _side_of_weight(node, len(free[0]))
    x, weight = _in_dtype_of(node, node.inputs[1 - side]), node.inputs[side]
    weight = weight if is_narrow else _in_dtype_of(node, weight)
    x_axes, weight_axes = zip(
        *sorted(zip(summed[1 - side], summed[side], strict=True)), strict=True
    )
    # XLA reads a transposed operand in place. With the weight on the left, the transposes between
    # one layer and the next cancel.
    if not free[side] or (side and x_axes[0] != x.ndim - len(x_axes)):
        return None
    rows, columns = [x.shape[d] for d in free[1 - side]], [weight.shape[d] for d in free[side]]
    depth = math.prod(x.shape[d] for d in x_axes)
    y = product(
        reshaped(transposed(x, [*free[1 - side], *x_axes]), [*rows, depth]),
        reshaped(transposed(weight, [*weight_axes, *free[side]]), [depth, math.prod(columns)]),
        precision=BFLOAT16 if is_narrow else precision_of(node),
    )
    y = reshaped(y, rows + columns)
    return (
        y if side else transposed(y, inverse([*range(len(columns), y.ndim), *range(len(columns))]))
    )


def _in_dtype_of(dot: Node, node: Node) -> Node:
    """A product of two dtypes converts each operand to its result's."""
    return node if node.dtype == dot.dtype else widened(node, dot.dtype)


def _side_of_weight(dot: Node, left_axes: int) -> int:
    """Guesses which operand is the weight: 0 or 1. A wrong guess costs only speed.

    It is on the left in `weight @ x + bias`, as Equinox writes it. `left_axes` is the number of the
    result's axes that come from the left operand.
    """
    left, right = dot.inputs
    if left_axes in (0, dot.ndim):  # one is a vector
        return int(not left_axes)
    if left.ndim != 2 or _follows_a_product(left):
        return 1
    (summed_left, summed_right), _ = dot.params["dimension_numbers"]
    is_batch = right.ndim > 2 and (*summed_left, *summed_right) == (1, right.ndim - 1)
    if is_batch or _follows_a_product(right):
        return 0
    end, axes = dot, list(range(left_axes))
    if len(end.users) == 1 and end.users[0].kind == "transpose":
        end = end.users[0]
        axes = [end.params["permutation"].index(axis) for axis in axes]
    added = (a for user in end.users if user.kind == "add" for a in user.inputs if a is not end)
    has_bias = any(
        unbroadcast(a, end.ndim).size > 1 and as_vector(a, end.shape, axes) for a in added
    )
    return int(not has_bias)


def _follows_a_product(node: Node) -> bool:
    """Whether a product is among the nearest nodes that it depends on. A weight has none."""
    near = [node]
    for each in itertools.islice(near, _NEAR):
        near += [operand for operand in each.operands if operand not in near]
    return any(each.kind in PRODUCT_PRIMITIVES for each in near)


@RECOGNISE("jaxnets_dense")
def _dense(node: Node) -> Node | None:
    x, weight, *others = node.inputs
    fused = jax.tree.unflatten(node.params["form"], others)
    vectors = {name: a for name in ("bias", "scale") if (a := getattr(fused, name))}
    is_mapped = any(math.prod(a.shape[:-2]) != 1 for a in (weight, *vectors.values()))
    by_rows = {name: a for name in ("mask", "residual") if (a := getattr(fused, name))}
    is_ragged = any(a.shape[:-1] != x.shape[:-1] for a in by_rows.values())
    if is_mapped or is_ragged or node.params["backend"] or fused.layout or fused.is_transposed:
        return None
    rows, width = x.shape[:-2], node.shape[-1]
    shapes = {"bias": [width], "scale": [width], "mask": rows, "residual": [*rows, width]}
    y = product(
        reshaped(x, [*rows, x.shape[-1]]),
        reshaped(weight, weight.shape[-2:]),
        precision=node.params["precision"],
        **{name: reshaped(a, shapes[name]) for name, a in (vectors | by_rows).items()},
        **{name: getattr(fused, name) for name in ("activation", "slope", "input_bits")},
    )
    return reshaped(y, node.shape)


@FUSE("add")
def _bias_or_residual(node: Node) -> Node | None:
    for y, other in either_way(node):
        source = Source.of(y, "project")
        if not source or y.shape != node.shape or (params := source.op.params)["residual"]:
            continue
        is_bare = not params["bias"] and params["activation"] == "linear"
        if is_bare and not is_whole(other, y.shape) and (bias := source.per_channel(other)):
            source.op.update(bias=bias)
            return y
        if residual := source.like_op(other):
            source.op.update(residual=residual)
            return y
    return None


@FUSE("activation")
def _activation(node: Node) -> Node | None:
    source = Source.of(node.inputs[0], "project")
    if not source or source.op.params["residual"] or source.op.params["activation"] != "linear":
        return None
    source.op.update(activation=node.params["name"], slope=node.params["slope"])
    return source.end


def map_weights(node: Node, function: Callable[[Node], Node]) -> None:
    """Gives a node of one or several products `function(weight)` in place of each weight."""
    if node.kind == "project":
        node.update([node.inputs[0], function(node.inputs[1])])
    else:
        layers = node.params["projections"]
        node.update(projections=[dataclasses.replace(a, weight=function(a.weight)) for a in layers])


@FINISH(*PRODUCTS)
def _read_in_place(node: Node) -> None:
    """Spares XLA the copy that would transpose a large weight for the kernel."""

    def in_place(weight: Node) -> Node:
        view = before_reshapes(weight)
        is_float = weight.is_float32 or weight.is_bfloat16
        if view.kind != "transpose" or not (is_float and is_worth_packing(weight.shape)):
            return weight
        (stored,), (inputs, outputs) = view.inputs, weight.shape
        axes = [axis for axis in view.params["permutation"] if stored.shape[axis] > 1]
        first = axes.index(min(axes))  # the axes before it are the inputs, and come last in memory
        is_swap = axes[first:] + axes[:first] == sorted(axes)
        if not is_swap or math.prod(stored.shape[axis] for axis in axes[:first]) != inputs:
            return weight
        return call(Transposed, reshaped(stored, [outputs, inputs]), like=weight)

    map_weights(node, in_place)
