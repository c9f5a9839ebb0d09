"""Gives XLA's own products their weights in the form that they read, where no kernel packs them.

Otherwise every call would convert or transpose the whole of each weight.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxnets_kernels._maths import typed
from jaxnets_kernels.precision import BFLOAT16, ROUNDED_PREFIX
from jaxnets_kernels.rewrite.graph import Graph, Node, call
from jaxnets_kernels.rewrite.known import Known, is_widening, widened
from jaxnets_kernels.rewrite.reading import PRODUCT_PRIMITIVES
from jaxnets_kernels.rewrite.views import is_view


def lay_out_weights(graph: Graph, known: Known) -> None:
    """Rounds the weights of products in bfloat16, and transposes those narrower than their product.

    With the inputs last, XLA widens a weight as it reads it.
    """
    for node in graph.nodes():
        if node.kind in PRODUCT_PRIMITIVES and node not in known:
            x, weight, *others = node.inputs
            if known.has_weights(weight):
                node.update([x, _laid_out(weight, _rounds(node), known), *others])


def _rounds(node: Node) -> bool:
    """A convolution in groups is left out, since a depthwise one does not round."""
    is_marked = node.params["precision"] == BFLOAT16 and node.params.get("groups", 1) == 1
    return is_marked or node.equation.primitive.name.startswith(ROUNDED_PREFIX)


def _laid_out(weight: Node, rounds: bool, known: Known, is_transposed: bool = False) -> Node:
    """Returns the same views of an array that is made ahead, or the weight if it needs none."""
    if is_view(weight):
        is_transposed |= weight.kind == "transpose"
        inner = _laid_out(weight.inputs[0], rounds, known, is_transposed)
        return weight if inner is weight.inputs[0] else weight.copy(lambda _: inner)
    source = weight.inputs[0] if is_widening(weight) else weight

    def made(function: Any, shape: tuple[int, ...], dtype: Any) -> Node:
        node = known.precomputed(lambda: function(known.value(source)), (function, known[source]))
        return call(jnp.asarray, node, like=typed(shape, dtype))

    if rounds and weight.is_float32 and not source.is_bfloat16:
        return widened(made(_rounded, weight.shape, jnp.bfloat16), weight.dtype)
    is_narrow = weight.dtype == np.int8 or (source is not weight and not rounds)
    if is_narrow and weight.ndim == 2 and not (is_transposed or known.is_traced):
        same = call(jnp.transpose, made(_transposed, weight.shape[::-1], source.dtype), like=source)
        return same if source is weight else widened(same, weight.dtype)
    return weight


def _rounded(array: Any) -> Any:
    return array.astype(jnp.bfloat16)


def _transposed(array: Any) -> Any:
    return array.T.copy()
