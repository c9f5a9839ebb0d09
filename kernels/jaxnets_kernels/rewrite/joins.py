"""Makes one op of several products: those that read the same input, or a small network's layers."""

from typing import Any

import numpy as np
from jax import lax

from jaxnets_kernels._maths import typed
from jaxnets_kernels.ops.dense_stack import Step, dense_stack, is_stack, precisions
from jaxnets_kernels.ops.joint import Projection, project_gated, project_jointly
from jaxnets_kernels.rewrite.graph import Node, call, constant, in_order, op, result
from jaxnets_kernels.rewrite.passes import JOIN
from jaxnets_kernels.rewrite.views import (
    as_vector,
    before_reshapes,
    either_way,
    is_reshape,
    is_whole,
)

_SCALINGS = "sub", "mul", "div", "add"


def _input_of(product: Node) -> tuple[Any, ...]:
    """Returns a key that is equal for products that can share the work on their input."""
    (x, weight), params = product.inputs, product.params
    mask = params["mask"] and before_reshapes(params["mask"])
    return (
        before_reshapes(x),
        x.shape,
        mask,
        weight.dtype,
        params["input_bits"],
        params["precision"],
    )


def _joined(function: Any, products: list[Node], like: Any, **params: Any) -> Node:
    projections = [Projection(p.inputs[1], p.params["bias"], p.params["scale"]) for p in products]
    params |= {name: products[0].params[name] for name in ("mask", "input_bits", "precision")}
    return op(function, products[0].inputs[0], projections=projections, like=like, **params)


def _is_linear(node: Node) -> bool:
    is_bare = node.kind == "project" and not node.params["residual"]
    return is_bare and node.params["activation"] == "linear"


@JOIN("mul")
def _gated(node: Node) -> Node | None:
    for gate, up in either_way(node):
        is_private = len(gate.users) == len(up.users) == 1 and gate.shape == up.shape
        is_gate = gate.kind == "project" and not gate.params["residual"]
        if is_private and is_gate and _is_linear(up) and _input_of(gate) == _input_of(up):
            activation = {name: gate.params[name] for name in ("activation", "slope")}
            return _joined(project_gated, [gate, up], node, **activation)
    return None


def steps_to(node: Node) -> list[tuple[Node, list[Step]]]:
    """Follows a chain of dense layers, scalings and activations back from `node`.

    Returns, for each link from the last, the node before it and the link's steps.
    """
    links: list[tuple[Node, list[Step]]] = []
    while node.is_float32 and node.shape and (not links or len(node.users) == 1):
        x, params = node.inputs[0] if node.inputs else node, node.params
        if node.kind == "project":
            if params["mask"] or params["scale"] or (links and params["residual"]):
                break
            if not node.inputs[1].is_float32:
                break
            arrays = node.inputs[1], params["bias"] or _filled(node, 0)
            steps = [Step("dense", arrays, precision=params["precision"])]
            if params["activation"] != "linear":
                steps.append(Step(params["activation"], (), params["slope"]))
        elif node.kind == "dense_stack":
            steps = params["steps"]
        elif node.kind == "activation":
            steps = [Step(params["name"], (), params["slope"])]
        elif is_reshape(node) and x.shape[-1:] == node.shape[-1:]:
            steps = []
        elif found := _scaling(node):
            x, steps = found
        else:
            break
        links.append((node := x, steps))
    return links


def _filled(node: Node, value: float) -> Node:
    settings = {"shape": node.shape[-1:], "broadcast_dimensions": ()}
    return call(
        lax.broadcast_in_dim, constant(np.float32(value)), like=typed(node.shape[-1:]), **settings
    )


def _scaling(node: Node) -> tuple[Node, list[Step]] | None:
    """Reads as much of `(x - offset) * factor + shift` as ends in `node`, and returns `x` too."""
    x, vectors = node, {}
    for part, kinds in ("shift", ["add"]), ("factor", ["mul", "div"]), ("offset", ["sub"]):
        if x.kind in kinds and (x is node or len(x.users) == 1):
            for before, other in either_way(x):
                fits = before.shape == x.shape and not is_whole(other, x.shape)
                if fits and (v := as_vector(other, x.shape, [x.ndim - 1])):
                    vectors[part] = (
                        call(lax.div, _filled(x, 1), v, like=v) if x.kind == "div" else v
                    )
                    x = before
                    break
    defaults = {"offset": 0, "factor": 1, "shift": 0}
    arrays = [vectors.get(part) or _filled(node, value) for part, value in defaults.items()]
    return (x, [Step("scale", arrays)]) if vectors else None


@JOIN("project", "activation", *_SCALINGS)
def _stack(node: Node) -> Node | None:
    """Takes each block of rows through all the layers of a small network while it is in cache."""
    found, steps = None, list[Step]()
    for x, own in steps_to(node):
        steps = own + steps
        if x.shape[:-1] != node.shape[:-1] or not is_stack(steps):
            break
        found = (x, steps) if sum(step.name == "dense" for step in steps) > 1 else None
    if not found:
        return None
    (precision,) = precisions(found[1])
    y = op(dense_stack, found[0], steps=found[1], like=node, precision=precision)
    residual = node.params["residual"] if node.kind == "project" else None
    return call(lax.add, residual, y, like=node) if residual else y


@JOIN("project")
def _siblings(node: Node) -> Node | None:
    """Joins the products of one input, such as attention's query, key and value."""
    if not _is_linear(node):
        return None
    readers, key = [before_reshapes(node.inputs[0])], _input_of(node)
    for reader in readers:
        readers += [user for user in reader.users if reader is readers[0] or is_reshape(reader)]
    products = [a for a in dict.fromkeys(readers) if _is_linear(a) and _input_of(a) == key]
    if len(products) < 2:
        return None
    # One op cannot hold a product whose weight is computed from another's result.
    arrays = [a for p in products for a in (p.inputs[1], p.params["bias"], p.params["scale"]) if a]
    sources = in_order(arrays)
    if {*products} & {*sources} or any(a.equation and a.equation.effects for a in sources):
        return None
    joint = _joined(project_jointly, products, None)
    joint.scope = node.scope
    for i, each in enumerate(products):
        each.replace_by(result(joint, i, each))
    return node
