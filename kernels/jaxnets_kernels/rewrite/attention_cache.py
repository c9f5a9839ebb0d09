"""Moves the rotation and the cache's update into the attention that follows them."""

import jax

from jaxnets_kernels.ops.attention_bias import Bias
from jaxnets_kernels.ops.attention_cache import attend_with_cache
from jaxnets_kernels.ops.attention_mask import Mask
from jaxnets_kernels.rewrite.graph import Node, op, result
from jaxnets_kernels.rewrite.passes import FUSE
from jaxnets_kernels.rewrite.views import before_reshapes, reshaped


@FUSE("jaxnets_attention")
def _with_cache(node: Node) -> Node | None:
    query, keys, values, _, *arrays = node.inputs
    append = query.inputs[0] if query.kind == "result" else query
    if append.kind != "jaxnets_append_to_cache" or node.params["rate"] or node.params["backend"]:
        return None
    results = {user.params["index"]: user for user in append.users}
    count, form = node.params["rules"].num_leaves, node.params.get("form")
    rules = jax.tree.unflatten(node.params["rules"], map(_earliest, arrays[:count]))
    bias = jax.tree.unflatten(form, arrays[count:]) if form else Bias()
    if bias.pairs or bias.dense:
        return None
    expected = Mask(True, results.get(5), results.get(3), window=rules.window)
    is_whole = rules.offset and rules.keys and rules == expected
    if not is_whole or [query, keys, values] != [results.get(i) for i in range(3)]:
        return None
    if len(query.users) > 1 or len(rules.offset.users) > 1:
        return None
    query, key, value, *cache = append.inputs[:7]
    rotation, positions = None, None
    if _are_rotated_alike(query, key):
        rotation, positions = query.params["rotation"], query.inputs[1]
        query, key = query.inputs[0], key.inputs[0]
    fused = op(
        attend_with_cache,
        *(query, key, value, *cache),
        like=None,
        mask=append.inputs[7] if len(append.inputs) > 7 else None,
        positions=None if not positions or _follow_on(positions, cache[3]) else positions,
        distance_bias=bias.by_distance,
        rotation=rotation,
        window=rules.window,
        **{name: node.params[name] for name in ("heads", "scale", "quiet", "precision")},
    )
    fused.scope = node.scope
    for index in results.keys() & range(1, 5):
        results[index].replace_by(result(fused, index, results[index]))
    return result(fused, 0, node)


def _earliest(node: Node) -> Node:
    return reshaped(node, node.shape)


def _are_rotated_alike(query: Node, key: Node) -> bool:
    if not all(a.kind == "jaxnets_rotate" and len(a.users) == 1 for a in (query, key)):
        return False
    ours, theirs = query.inputs[1], key.inputs[1]
    is_same = ours.shape == theirs.shape and before_reshapes(ours) is before_reshapes(theirs)
    is_whole = ours.shape[-2] == query.shape[-2] and query.is_float32
    return is_same and is_whole and query.params == key.params and not query.params["backend"]


def _follow_on(positions: Node, count: Node) -> bool:
    """Whether `positions`, `(..., time, 1)`, are the `next_positions` of `count`, `(..., 1, 1)`."""
    total = before_reshapes(positions)
    if total.kind != "add" or total.shape != positions.shape[:-1]:
        return False
    first, steps = total.inputs
    iota = before_reshapes(steps)
    return (
        (before_reshapes(first), first.shape) == (before_reshapes(count), count.shape[:-1])
        and iota.kind == "iota"
        and iota.size == iota.shape[iota.params["dimension"]] == steps.shape[-1] == total.shape[-1]
    )
