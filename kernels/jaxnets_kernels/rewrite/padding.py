"""Removes the zeroing of padding where nothing reads the zeros."""

import math

from jaxnets_kernels.rewrite.dense import PRODUCTS
from jaxnets_kernels.rewrite.graph import Graph, Node, scalar
from jaxnets_kernels.rewrite.passes import SIMPLIFY
from jaxnets_kernels.rewrite.views import before_reshapes, is_reshape, unbroadcast

# These compute each vector of their result from the same vector of their first operand.
_BY_VECTOR = "jaxnets_layer_norm", "normalize", "activation", "dense_stack", "project"


@SIMPLIFY("project")
def _skip_zeroing(node: Node) -> None:
    """Removes the zeroing of padding between two products that skip it.

    Those rows are then unread. They must be finite too, or a gradient of 0 there could become NaN.
    """
    if not (mask := node.params["mask"]):
        return
    kept = before_reshapes(mask)

    def needless(a: Node) -> list[Node] | None:
        """Returns the zeroings that `a` has finite padding without, or None if it may not have."""
        if (number := scalar(a)) is not None:
            return [] if math.isfinite(number) else None
        if a.kind == "project":
            own = a.params["mask"]
            is_masked = own and own.shape == mask.shape and before_reshapes(own) is kept
            return [] if is_masked and not a.params["residual"] else None
        is_private = len(a.users) == 1
        if _zeroed_by(a) is kept and a.shape[:-1] == mask.shape:
            before = needless(a.inputs[2]) if is_private else None
            return [] if before is None else [*before, a]
        if not is_private or a.kind not in ("activation", "mul", "select_n"):
            return None
        found = list(map(needless, a.inputs[1:] if a.kind == "select_n" else a.inputs))
        return None if None in found else [zeroing for some in found for zeroing in some or ()]

    for zeroing in needless(node.inputs[0]) or ():
        zeroing.replace_by(zeroing.inputs[2])


def drop_unread_zeroing(graph: Graph) -> None:
    """Edits a graph that nothing will differentiate, since its padding may then hold NaN."""
    for node in graph.nodes():
        if node.users and (mask := _zeroed_by(node)) and not _has_padding_read(node, mask):
            node.replace_by(node.inputs[2])


def _zeroed_by(node: Node) -> Node | None:
    """Returns the mask, if the node is `where(mask[..., None], x, 0)`."""
    if node.kind != "select_n" or len(node.inputs) != 3 or scalar(node.inputs[1]) != 0:
        return None
    where = unbroadcast(node.inputs[0], node.ndim)
    is_by_vector = node.ndim and node.is_float32 and where.shape == (*node.shape[:-1], 1)
    return before_reshapes(where) if is_by_vector else None


def _has_padding_read(first: Node, mask: Node) -> bool:
    """Whether the masked vectors of `first` could reach anything but other masked vectors."""
    nodes = [first]
    for node in nodes:
        for user in node.users:
            if _skips_padding(user, node, mask):
                continue
            if not _keeps_vectors_apart(user, node):
                return True
            nodes += [] if user in nodes else [user]
    return False


def _skips_padding(user: Node, node: Node, mask: Node) -> bool:
    if user.kind not in PRODUCTS:
        return _zeroed_by(user) is mask
    own = user.params["mask"]
    return own is not None and before_reshapes(own) is mask and node not in user.operands[1:]


def _keeps_vectors_apart(user: Node, node: Node) -> bool:
    """Whether each vector of `node` affects only the same vector of `user`."""
    if user.kind == "add" or is_reshape(user):
        return bool(user.size == node.size and user.shape[-1:] == node.shape[-1:])
    as_residual = user.kind == "project" and user.params["residual"] is node
    return user.kind in _BY_VECTOR and user.operands[1:].count(node) == as_residual
