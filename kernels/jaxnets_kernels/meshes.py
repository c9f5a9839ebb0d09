"""Lets code that was written for one device run on an explicit mesh, as `jax.make_mesh` makes.

There every operation must be told its result's sharding wherever that is in doubt, as for a gather
or a product whose inputs are split. So the code runs on the same mesh with automatic axes, where
XLA's partitioner decides, and only its results are given a sharding.
"""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.sharding import AbstractMesh, AxisType

T = TypeVar("T")


def _sharding_of(leaf: Any) -> Any:
    """Returns the sharding in a JAX array's type, or None if that has no mesh."""
    sharding = leaf.aval.sharding if isinstance(leaf, jax.Array) else None
    return None if sharding is None or sharding.mesh.empty else sharding


def spec_of(leaf: Any) -> tuple[Any, ...]:
    """Returns the explicit mesh axes, or None, that split each axis of an array."""
    sharding = _sharding_of(leaf)
    return tuple(sharding.spec) if sharding else (None,) * len(getattr(leaf, "shape", ()))


def is_on_mesh(tree: Any) -> bool:
    """Whether any of these arrays, which may be tracers, is on a mesh of several devices."""
    return any(own.mesh.size > 1 for own in map(_sharding_of, jax.tree.leaves(tree)) if own)


def is_split_explicitly(tree: Any) -> bool:
    return any(any(own.spec) for own in map(_sharding_of, jax.tree.leaves(tree)) if own)


def specs_like(old: Any, new: Any) -> Any:
    """Returns a spec for each array of `new`: that of the array at its path in `old`, if any."""
    found = dict(jax.tree.leaves_with_path(old))
    return jax.tree.map_with_path(lambda path, _: jax.P(*spec_of(found.get(path))), new)


def like_rows_of(x: Any, result: Any) -> jax.P:
    """Returns the spec of `x` for as many leading axes as `result` shares with it."""
    spec = []
    for axis, size, own in zip(spec_of(x), getattr(x, "shape", ()), result.shape, strict=False):
        if size != own:
            break
        spec.append(axis)
    return jax.P(*spec, *(None,) * (result.ndim - len(spec)))


def partitioned_automatically(
    function: Callable[..., T],
    arguments: tuple[Any, ...],
    specs_of: Callable[[T], Any],
    every_axis: bool = False,
) -> T:
    """Returns `function(*arguments)`, with automatic axes for the explicit ones that split them.

    `specs_of(results)` gives a tree like the results, with a `jax.P` in place of each array. With
    `every_axis`, the mesh's other axes become automatic too, which `vmap` over one may not allow.
    """
    shardings = [own for own in map(_sharding_of, jax.tree.leaves(arguments)) if own]
    each = (own.mesh.explicit_axes if every_axis else tuple(own.spec) for own in shardings)
    if not (names := jax.tree.leaves(list(each))):
        return function(*arguments)
    mesh = next(own.mesh for own in shardings if names[0] in own.mesh.explicit_axes)
    automatic = mesh.update_axis_types(dict.fromkeys(names, AxisType.Auto))

    def moved(leaf: Any, to: AbstractMesh, spec: Any) -> Any:
        return jax.sharding.reshard(leaf, jax.NamedSharding(to, spec))

    has_context = not jax.sharding.get_abstract_mesh().empty
    with jax.sharding.use_abstract_mesh(automatic) if has_context else contextlib.nullcontext():
        given = jax.tree.map(
            lambda a: moved(a, automatic, jax.P()) if _sharding_of(a) else a, arguments
        )
        results = function(*given)
    return jax.tree.map(
        lambda a, spec: moved(a, mesh, spec) if isinstance(a, jax.Array) else a,
        results,
        specs_of(results),
    )
