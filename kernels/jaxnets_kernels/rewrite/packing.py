"""Gives a program's ops their weights in packed form, wherever those are known beforehand."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnets_kernels import formats
from jaxnets_kernels.ops import convolution
from jaxnets_kernels.ops.dense_stack import pack_stack
from jaxnets_kernels.ops.packing import pack, take_columns
from jaxnets_kernels.precision import BFLOAT16
from jaxnets_kernels.rewrite.dense import PRODUCTS, map_weights
from jaxnets_kernels.rewrite.graph import Graph, Node, call, in_order
from jaxnets_kernels.rewrite.known import MOST_WIDENED, Known, is_widening, widened
from jaxnets_kernels.rewrite.stored import Packing, View
from jaxnets_kernels.rewrite.views import is_view


def pack_weights(graph: Graph, known: Known) -> None:
    """Edits the graph. Tables come last, since a product may have packed one."""
    for packers in _OF_PRODUCTS, _OF_TABLES:
        for node in graph.nodes():
            if node.kind in packers and node not in known:
                packers[node.kind](node, known)


def _packed(source: Node, packing: Packing, known: Known, rounds: bool = False) -> Node:
    """Returns a node for a known array in packed form, and if it `rounds`, in bfloat16.

    A weight is then held only in that form, unless the rounding has changed it.
    """
    stored = known.stored.get(source)
    rounds &= source.dtype not in (jnp.bfloat16, np.int8)

    def compute() -> Any:
        held, how = stored.held if stored else (None, None)
        if held is not None and how == packing and (not rounds or held.dtype == jnp.bfloat16):
            return held
        array = known.value(source)
        for view in packing.views:
            array = view.apply(array)
        is_known = isinstance(array, np.ndarray)
        packed: Any = None
        if not packing.convolution:
            packed = pack(array, narrow=True, rounds=rounds)
            is_exact = packed.layout.dtype == array.dtype.name
        elif is_known:
            (windows, groups), wide = packing.convolution, array.astype(np.float32, copy=False)
            packed = convolution.pack(wide, windows=windows, groups=groups, rounds=rounds)
            is_exact = not rounds
        if packed is None:
            return array
        if stored and is_known and is_exact and stored.held[1] is None:
            stored.held = packed, packing
        return packed

    return known.precomputed(compute, (packing, known[source], rounds))


def _rounds(node: Node) -> bool:
    """Whether an op multiplies in bfloat16."""
    return node.params["precision"] == BFLOAT16 or node.inputs[0].is_bfloat16


def _weight(node: Node, known: Known, rounds: bool, settings: Any = None) -> Node:
    """Packs a weight, straight from the array that it is a view of, and in that array's dtype."""
    views: list[View] = []
    if node.kind == "Transposed":
        node = node.inputs[0]
        views += Packing.of_transpose(node.shape).views
    while is_view(node) or is_widening(node):
        if is_view(node):
            permutation = node.params["permutation"] if node.kind == "transpose" else None
            views.insert(0, View(node.inputs[0].shape, node.shape, permutation))
        node = node.inputs[0]
    return _packed(node, Packing(tuple(views), settings), known, rounds)


def _products(node: Node, known: Known) -> None:
    def packed(weight: Node) -> Node:
        is_large = known.has_weights(weight) and formats.is_worth_packing(weight.shape)
        return _weight(weight, known, _rounds(node)) if is_large else weight

    map_weights(node, packed)


def _convolution(node: Node, known: Known) -> None:
    x, weight = node.inputs
    if known.has_weights(weight):
        settings = node.params["windows"], node.params["groups"]
        node.update([x, _weight(weight, known, _rounds(node), settings)])


def packed_steps(steps: Any, known: Known) -> Node | None:
    """Returns a node for the `PackedStack` of these steps, if their arrays are all known."""
    arrays, structure = jax.tree.flatten(steps)
    known.learn(in_order(arrays))
    if known.is_traced or not all(array in known for array in arrays):
        return None
    description = structure, *(known[array] for array in arrays)
    return known.precomputed(lambda: pack_stack(jax.tree.map(known.value, steps)), description)


def _stack(node: Node, known: Known) -> None:
    if packed := packed_steps(node.params["steps"], known):
        node.update(steps=packed)


def _table(node: Node, known: Known) -> None:
    """Takes rows from a large table in the form that it is held in: packed, or in 16 bits."""
    table, *indices = node.inputs
    source = table.inputs[0] if is_widening(table) else table
    if source not in known.stored or source.size <= MOST_WIDENED:
        return
    tied = Packing.of_transpose(source.shape)
    is_tied = known.stored[source].held[1] == tied or (tied, known[source], False) in known.results
    if is_tied and node.kind == "gather" and _takes_rows(node):
        is_filled = node.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
        settings = {"fill": node.params["fill_value"] if is_filled else None, "dtype": node.dtype}
        node.replace_by(call(_rows, _packed(source, tied, known), *indices, like=node, **settings))
    elif source is not table:
        narrow = node.copy(lambda operand: source if operand is table else operand)
        narrow.dtype = source.dtype
        is_exact = (fill := node.params.get("fill_value")) in (None, 0) or not np.isfinite(fill)
        if is_exact:
            node.replace_by(widened(narrow, node.dtype))


def _takes_rows(gather: Node) -> bool:
    whole_rows = lax.GatherDimensionNumbers((gather.ndim - 1,), (0,), (0,))
    is_whole = gather.params["slice_sizes"] == (1, gather.inputs[0].shape[1])
    return is_whole and gather.params["dimension_numbers"] == whole_rows


def _rows(packed: Any, ids: Array, *, fill: Any, dtype: Any) -> Array:
    count = packed.shape[1]
    ids = ids if ids.dtype.itemsize >= 4 else ids.astype(jnp.int32)
    rows = take_columns(packed, ids[..., 0]).astype(dtype)
    return rows if fill is None else jnp.where((ids >= 0) & (ids < count), rows, dtype.type(fill))


_Packer = Callable[[Node, Known], None]
_OF_PRODUCTS: dict[str, _Packer] = {
    **dict.fromkeys(PRODUCTS, _products),
    "convolve": _convolution,
    "dense_stack": _stack,
}
_OF_TABLES: dict[str, _Packer] = {"gather": _table, "slice": _table}
