"""Computes only those steps of a sequence that a slice keeps, back to the last op that mixes them.

A classifier reads its first token, and a prompt gives only its last. So of the last block, only the
attention needs the other tokens.
"""

from typing import Any

from jax import lax

from jaxnets_kernels._maths import typed
from jaxnets_kernels.rewrite.graph import Graph, Node, call

# Each vector of the result comes from the same vector of every operand, or of the first alone.
_ELEMENTWISE = "add", "sub", "mul", "select_n", "activation", "jaxnets_layer_norm"
_PRODUCTS = "project", "project_gated", "dense_stack"


def narrow_to_slices(graph: Graph) -> None:
    nodes = graph.nodes()
    for place, node in reversed(list(enumerate(nodes))):
        if node.kind == "slice" and node.users and not node.params["strides"]:
            cut = [d for d, size in enumerate(node.shape) if size != node.inputs[0].shape[d]]
            if len(cut) == 1 and cut[0] < node.ndim - 1 and node.size:
                _narrow(node, cut[0], nodes[:place])


def _narrow(last: Node, axis: int, earlier: list[Node]) -> None:
    whole, start, count = last.inputs[0].shape, last.params["start_indices"][axis], last.shape[axis]
    # The nodes that only the slice reads, directly or not, each with its operands that have steps.
    region = {last: list(last.inputs)}
    for node in reversed(earlier):
        is_private = node.users and all(node in region.get(user, ()) for user in node.users)
        if is_private and node.shape[:-1] == whole[:-1] and (own := _with_steps(node, axis)):
            region[node] = own
    if not any(node.kind in _PRODUCTS for node in region):
        return

    def like(node: Node) -> Any:
        return typed((*node.shape[:axis], count, *node.shape[axis + 1 :]), node.dtype)

    narrowed: dict[Node, Node] = {}
    for node in list(region)[:0:-1]:
        for operand in region[node]:
            settings = {"start_index": start, "limit_index": start + count, "axis": axis}
            narrowed.setdefault(
                operand, call(lax.slice_in_dim, operand, like=like(operand), **settings)
            )
        narrowed[node] = node.copy(lambda a, own=region[node]: narrowed[a] if a in own else a)  # type: ignore[misc]
        narrowed[node].shape = like(node).shape
    last.replace_by(narrowed[last.inputs[0]])


def _with_steps(node: Node, axis: int) -> list[Node] | None:
    """Returns the operands that vary along `axis`, or None unless it keeps the steps apart."""
    if node.kind in _ELEMENTWISE and node.params.get("axes", (node.ndim - 1,)) == (node.ndim - 1,):
        return [a for a in node.operands if a.ndim == node.ndim and a.shape[axis] > 1]
    if node.kind not in _PRODUCTS:
        return None
    own = list(filter(None, [node.inputs[0], *map(node.params.get, ("mask", "residual"))]))
    is_also_weight = sum(operand in own for operand in node.operands) > len(own)
    return None if is_also_weight else own
