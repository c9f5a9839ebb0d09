"""Reshapes and transposes, which patterns look through, and which cancel where they meet."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from jaxnets_kernels._maths import typed
from jaxnets_kernels.rewrite.graph import Node, call
from jaxnets_kernels.rewrite.passes import FUSE, SIMPLIFY

_VIEWS = "reshape", "squeeze", "broadcast_in_dim", "transpose"


def is_reshape(node: Node) -> bool:
    """Whether the node has its input's elements in the same order."""
    if node.kind == "transpose":
        moved = [d for d in node.params["permutation"] if node.inputs[0].shape[d] != 1]
        return moved == sorted(moved)
    if node.kind == "reshape":
        return node.params.get("dimensions") is None
    return node.kind in _VIEWS and node.size == node.inputs[0].size


def is_view(node: Node) -> bool:
    return node.kind == "transpose" or is_reshape(node)


def before_reshapes(node: Node) -> Node:
    while is_reshape(node):
        node = node.inputs[0]
    return node


def reshaped(node: Node, shape: Sequence[int]) -> Node:
    """Returns the node in this shape: the earliest of its forms that has it, or else a new one."""
    shape, found = tuple(shape), None
    while True:
        found = node if node.shape == shape else found
        if not is_reshape(node):
            return found or call(lax.reshape, node, new_sizes=shape, like=typed(shape, node.dtype))
        node = node.inputs[0]


def transposed(node: Node, permutation: Sequence[int]) -> Node:
    order = tuple(map(int, permutation))
    while node.kind == "transpose":
        node, order = node.inputs[0], tuple(node.params["permutation"][d] for d in order)
    like = typed((node.shape[d] for d in order), node.dtype)
    new = call(lax.transpose, node, permutation=order, like=like)
    return reshaped(node, new.shape) if is_reshape(new) else new


def inverse(permutation: Sequence[int]) -> list[int]:
    return np.argsort(permutation).tolist()


def unbroadcast(node: Node, ndim: int, inner: Callable[[Node, int], Node] | None = None) -> Node:
    """Returns the node with `ndim` axes, of size 1 wherever it is known only to repeat itself.

    `inner` does the same for the array that is broadcast, in place of this function.
    """
    if node.kind != "broadcast_in_dim":
        return node if node.shape else reshaped(node, (1,) * ndim)
    own = (inner or unbroadcast)(node.inputs[0], node.inputs[0].ndim)
    sizes = dict(zip(node.params["broadcast_dimensions"], own.shape, strict=True))
    return reshaped(own, [sizes.get(d, 1) for d in range(ndim)])


def is_whole(node: Node, shape: Sequence[int]) -> bool:
    """Whether a node is another batch, and not a bias. In a batch of one, it could be either."""
    return node.shape == shape and before_reshapes(node).ndim > 1


def as_vector(node: Node, shape: Sequence[int], axes: Sequence[int]) -> Node | None:
    """Returns what broadcasts to `shape` as a vector over `axes`, if it varies along no others."""
    own, count = unbroadcast(node, len(shape)), math.prod(shape[axis] for axis in axes)
    if own.shape == tuple(size if d in axes else 1 for d, size in enumerate(shape)):
        return reshaped(own, [count])
    if own.size == 1:
        settings = {"shape": (count,), "broadcast_dimensions": ()}
        return call(lax.broadcast_in_dim, reshaped(own, ()), like=typed([count]), **settings)
    return None


@SIMPLIFY(*_VIEWS)
@FUSE(*_VIEWS)
def _view_of_view(node: Node) -> Node | None:
    before = node.inputs[0]
    if node.kind == before.kind == "transpose":
        return transposed(before, node.params["permutation"])
    is_needless = is_reshape(node) and (is_reshape(before) or before.shape == node.shape)
    return reshaped(before, node.shape) if is_needless and not before.weak_type else None


class Source(NamedTuple):
    """An op whose value is read only through `views`, and then by one node, so that it may change.

    The views are listed from the op on. The op's channels are its last axis.
    """

    op: Node
    views: list[Node]

    @classmethod
    def of(cls, node: Node, kind: str) -> "Source | None":
        views: list[Node] = []
        while len(node.users) == 1 and is_view(node):
            views.insert(0, node)
            node = node.inputs[0]
        return cls(node, views) if len(node.users) == 1 and node.kind == kind else None

    @property
    def end(self) -> Node:
        return self.views[-1] if self.views else self.op

    def per_channel(self, other: Node) -> Node | None:
        """Returns a node that broadcasts to `end` as a vector, if it varies by channel alone."""
        axes, count = [self.op.ndim - 1], self.op.shape[-1]
        for view in self.views:
            if view.kind == "transpose":
                axes = [view.params["permutation"].index(axis) for axis in axes]
                if axes != list(range(axes[0], axes[-1] + 1)):
                    return None
                continue
            outer = math.prod(view.inputs[0].shape[: axes[0]])
            ends = np.cumprod(view.shape, dtype=np.int64)
            axes = [d for d, end in enumerate(ends) if outer < end <= outer * count]
            if not axes:  # there is one channel
                return as_vector(other, self.end.shape, ()) if count == 1 else None
            if (
                math.prod(view.shape[axis] for axis in axes) != count
                or ends[axes[-1]] != outer * count
            ):
                return None
        return as_vector(other, self.end.shape, axes)

    def like_op(self, other: Node) -> Node | None:
        """Returns a whole array of the shape of `end`, laid out as the op's own value."""
        if other.shape != self.end.shape or unbroadcast(other, other.ndim).shape != other.shape:
            return None
        for view in reversed(self.views):
            if view.kind == "transpose":
                other = transposed(other, inverse(view.params["permutation"]))
            else:
                other = reshaped(other, view.inputs[0].shape)
        return other


def either_way(node: Node) -> list[tuple[Node, Node]]:
    """Returns the two inputs of an operation, and if it is commutative, also the two swapped."""
    a, b = node.inputs
    return [(a, b), (b, a)] if node.kind in ("add", "mul", "max", "min") else [(a, b)]
