"""Finds attention that is written out as two products and a softmax, in any layout of its axes.

Each axis of the weights gets a label, which is followed back through the transposes to the query,
the key and the value. The op's mask and bias are arrays, so they may be any that the code computes.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jaxnets_kernels._maths import typed
from jaxnets_kernels.ops.explicit_attention import Pairs, attend_explicitly
from jaxnets_kernels.rewrite.arithmetic import number, scaling
from jaxnets_kernels.rewrite.dense import precision_of
from jaxnets_kernels.rewrite.graph import Node, call, op
from jaxnets_kernels.rewrite.passes import RECOGNISE
from jaxnets_kernels.rewrite.softmax import softmax_of
from jaxnets_kernels.rewrite.views import (
    either_way,
    inverse,
    is_reshape,
    reshaped,
    transposed,
    unbroadcast,
)

_FEATURE = "feature"  # the label of the axis within a head
_MOST_NODES = 64  # between the two products
_FEWEST_PRODUCTS = 64  # in one head's logits; with fewer, XLA's gradient is faster
Groups = Sequence[Sequence[Hashable]]


class _Labelled(NamedTuple):
    """A node with a label for each axis. An axis that has size 1 in all arrays has None."""

    node: Node
    labels: Sequence[Hashable]

    @property
    def named(self) -> list[Hashable]:
        return [label for label in self.labels if label is not None]

    @property
    def sizes(self) -> dict[Hashable, int]:
        return dict(zip(self.labels, self.node.shape, strict=True)) | {None: 1}

    def on(self, node: Node) -> "_Labelled":
        """Gives these labels to an operand of an elementwise operation."""
        return _Labelled(node, self.labels)

    def before_views(self) -> "_Labelled":
        """Goes back through the transposes, and the reshapes that only add or drop axes of 1."""
        node = self.node
        if node.kind == "transpose":
            labels = [self.labels[d] for d in inverse(node.params["permutation"])]
        elif is_reshape(node) and _squeezed(node) == _squeezed(node.inputs[0]):
            own = iter(self.named)
            labels = [None if size == 1 else next(own) for size in node.inputs[0].shape]
        else:
            return self
        return _Labelled(node.inputs[0], labels).before_views()

    def arranged(self, groups: Groups) -> Node:
        """Returns the node with one axis for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group]
        units = [d for d in range(self.node.ndim) if d not in order]
        shape = [math.prod(self.sizes[label] for label in group) for group in groups]
        return reshaped(transposed(self.node, units + order), shape)


class _Weights(NamedTuple):
    """`softmax(where(all the masks, scale * product + bias, fill)) * factors`."""

    product: _Labelled
    scale: float = 1.0
    bias: _Labelled | None = None
    masks: tuple[_Labelled, ...] = ()
    fill: float = 0.0
    factors: _Labelled | None = None


@RECOGNISE("dot_general")
def _attention(node: Node) -> Node | None:
    if not all(a.is_float32 for a in node.inputs):
        return None
    return _with_weights_on(0, node) or _with_weights_on(1, node)


def _with_weights_on(side: int, node: Node) -> Node | None:
    labels = [None if size == 1 else d for d, size in enumerate(node.inputs[side].shape)]
    value, output = _other_operand_and_result(node, side, labels)
    steps = [label for label in value.named if label not in output]  # the axis of the keys
    weights = len(steps) == 1 and _read_weights(_Labelled(node.inputs[side], labels), steps[0])
    if not (weights and _is_only_for(weights.product.node, node)):
        return None
    query, key = sorted(_operands(weights.product), key=lambda a: steps[0] in a.labels)
    fits = key.sizes == value.sizes and steps[0] not in query.labels
    if not fits or not all(
        a.node.is_float32 and a.labels.count(_FEATURE) == 1 for a in (key, value)
    ):
        return None

    (query, query_scale), (key, key_scale) = _unscaled(query), _unscaled(key)
    # Any choice of roles gives the same values. This one needs no transposes in the usual layouts.
    in_memory = [label for label in key.named if label != _FEATURE]
    place, sizes = in_memory.index(steps[0]), query.sizes | key.sizes
    rows, heads = [[label] for label in in_memory[:place]], in_memory[place + 1 :]
    free = [label for label in query.named if label not in key.labels]
    time = sorted(free, key=sizes.__getitem__)[-1:]
    if math.prod(sizes[label] for label in (*time, *steps, _FEATURE)) < _FEWEST_PRODUCTS:
        return None
    all_heads = heads + [label for label in free if label not in time]
    like_query, like_key = [*rows, time, [*all_heads, _FEATURE]], [*rows, steps, [*heads, _FEATURE]]
    flat = query.arranged(like_query)
    precisions = {precision_of(node), precision_of(weights.product.node)}
    y = op(
        attend_explicitly,
        *(flat, key.arranged(like_key), value.arranged(like_key)),
        like=flat,
        pairs=_pairs(weights, [*rows, all_heads, time, steps], sizes),
        heads=math.prod(sizes[label] for label in all_heads),
        scale=weights.scale * query_scale * key_scale,
        precision=precisions.pop() if len(precisions) == 1 else "highest",
    )
    order = [d for d, label in enumerate(output) if label is None]
    order += [output.index(label) for group in like_query for label in group]
    return transposed(reshaped(y, [node.shape[d] for d in order]), inverse(order))


def _axes(dot: Node, side: int) -> tuple[Sequence[int], list[int], Sequence[int]]:
    """Returns an operand's batch axes, its free axes, and those that are summed."""
    summed, batched = (both[side] for both in dot.params["dimension_numbers"])
    free = [d for d in range(dot.inputs[side].ndim) if d not in (*summed, *batched)]
    return batched, free, summed


def _labelled(dot: Node, side: int, *labels: Sequence[Hashable] | None) -> _Labelled:
    """Labels an operand's three kinds of axes. None stands for the features of a head."""
    node, found = dot.inputs[side], dict[int, Hashable]()
    for axes, given in zip(_axes(dot, side), labels, strict=True):
        features = [None if node.shape[d] == 1 else _FEATURE for d in axes]
        found.update(zip(axes, features if given is None else given, strict=True))
    return _Labelled(node, [found[d] for d in range(node.ndim)])


def _other_operand_and_result(
    dot: Node, side: int, labels: Sequence[Hashable]
) -> tuple[_Labelled, list[Hashable]]:
    batched, free, summed = ([labels[d] for d in axes] for axes in _axes(dot, side))
    other = _labelled(dot, 1 - side, batched, None, summed)
    features = [other.labels[d] for d in _axes(dot, 1 - side)[1]]
    return other, batched + (features + free if side else free + features)


def _operands(product: _Labelled) -> list[_Labelled]:
    dot, labels = product
    batched, left, _ = map(len, _axes(dot, 0))
    free = labels[batched : batched + left], labels[batched + left :]
    return [_labelled(dot, side, labels[:batched], free[side], None) for side in (0, 1)]


def _read_weights(weights: _Labelled, steps: Hashable, may_drop: bool = True) -> _Weights | None:
    weights = weights.before_views()
    if lines := softmax_of(node := weights.node):
        is_over_keys = {weights.labels[axis] for axis in lines.axes} - {None} == {steps}
        return _read_logits(_Weights(weights.on(lines.x))) if is_over_keys else None
    for kept, factors in either_way(node) if may_drop and node.kind == "mul" else ():
        if kept.shape == node.shape and (found := _read_weights(weights.on(kept), steps, False)):
            return found._replace(factors=weights.on(factors))
    return None


def _read_logits(found: _Weights) -> _Weights | None:
    """Follows `found.product` back to the product, and notes what is done to it on the way."""
    logits = found.product.before_views()
    node = logits.node

    def before(inner: Node, **notes: Any) -> _Weights | None:
        new = found._replace(product=logits.on(inner), **notes)
        return _read_logits(new) if inner.shape == node.shape else None

    if node.kind == "dot_general":
        return found._replace(product=logits)
    if scaled := scaling(node):
        return before(scaled[0], scale=found.scale * scaled[1])
    if found.bias:
        return None
    if node.kind == "add" and found.scale == 1:
        ways = (before(inner, bias=logits.on(bias)) for inner, bias in either_way(node))
        return next(filter(None, ways), None)
    if node.kind == "select_n" and node.inputs[0].dtype == np.bool_ and len(node.inputs) == 3:
        mask, hidden, inner = node.inputs
        if number(hidden) is None:
            mask = _compact(mask, node.ndim)
            mask, hidden, inner = call(lax.bitwise_not, mask, like=mask), inner, hidden
        if (fill := number(hidden)) is None or math.isnan(fill):
            return None
        with np.errstate(over="ignore"):
            fill = float(np.float32(fill * found.scale))
        if not found.masks or found.fill == fill:
            return before(inner, masks=(*found.masks, logits.on(mask)), fill=fill)
    return None


def _is_only_for(first: Node, last: Node) -> bool:
    """Whether all that comes of `first` goes into `last`. If not, it must be computed anyway."""
    nodes = [first]
    for node in nodes:
        if not node.users or len(nodes) > _MOST_NODES:
            return False
        nodes += [user for user in dict.fromkeys(node.users) if user not in (last, *nodes)]
    return True


def _unscaled(x: _Labelled) -> tuple[_Labelled, float]:
    x = x.before_views()
    scaled = scaling(x.node)
    return (x.on(scaled[0]).before_views(), scaled[1]) if scaled else (x, 1.0)


def _squeezed(node: Node) -> list[int]:
    return [size for size in node.shape if size != 1]


def _pairs(weights: _Weights, groups: Groups, sizes: dict[Hashable, int]) -> Pairs:
    def arranged(array: _Labelled) -> Node:
        """Only the keys, and groups along which it varies, are broadcast to their full size."""
        own = array.on(_compact(array.node, len(array.labels)))
        varying = (group for group in groups if any(own.sizes[label] > 1 for label in group))
        full = {label for group in (*varying, groups[-1]) for label in group}
        shape = tuple(sizes[label] if label in full else 1 for label in own.labels)
        settings = {"shape": shape, "broadcast_dimensions": tuple(range(len(shape)))}
        spread = call(lax.broadcast_in_dim, own.node, like=typed(shape, own.node.dtype), **settings)
        return own.on(spread).arranged(groups)

    masks = list(map(arranged, weights.masks))
    mask = functools.reduce(_both, masks) if masks else None
    bias, factors = (array and arranged(array) for array in (weights.bias, weights.factors))
    return Pairs(mask, bias, factors, weights.fill)


def _compact(node: Node, ndim: int) -> Node:
    """Like `unbroadcast`, but it also sees through transposes and the AND of two masks."""
    if node.kind == "and" and node.ndim == ndim:
        return _both(*(_compact(a, ndim) for a in node.inputs))
    if node.kind == "transpose":
        return transposed(_compact(node.inputs[0], ndim), node.params["permutation"])
    return unbroadcast(node, ndim, _compact)


def _both(a: Node, b: Node) -> Node:
    return call(lax.bitwise_and, a, b, like=typed(np.broadcast_shapes(a.shape, b.shape), a.dtype))
