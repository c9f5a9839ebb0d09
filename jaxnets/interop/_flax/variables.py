"""NNX variables as plain arrays in nested dicts."""

from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx, traverse_util

Path = tuple[str, ...]


def is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def values(variables: Any) -> Any:
    return jax.tree.map(lambda variable: variable.get_value(), variables, is_leaf=is_variable)


def leaves_of(variables: nnx.State[Any, Any]) -> Iterator[tuple[str, Path, Any]]:
    """The role, path and value of each leaf, in the order of `jax.tree.leaves`."""
    roles = {nnx.Param: "params", nnx.RngKey: "key", nnx.RngCount: "count"}
    for outer, node in jax.tree.leaves_with_path(variables, is_leaf=is_variable):
        role = next((role for kind, role in roles.items() if isinstance(node, kind)), "state")
        for inner, array in jax.tree.leaves_with_path(node):  # inner[0] is a variable's ".value"
            yield role, names((*outer, *inner[1:])), array


def names(keys: Any) -> Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def part_of(module: nnx.Module, part: str, only: Any = None) -> dict[str, Any]:
    """A module's `"params"` or `"state"` as nested dicts; `only` lists the paths to keep."""
    arrays = {path: array for role, path, array in leaves_of(nnx.state(module)) if role == part}
    return traverse_util.unflatten_dict(arrays if only is None else {p: arrays[p] for p in only})
