"""The arguments of a batched function, sorted by whether they have rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxnets import _rows


class Call(NamedTuple):
    tree: Any
    has_rows: tuple[bool, ...]  # for each leaf
    shared: list[Any]
    mapped: list[Any]  # rows first
    rows: int

    def home(self) -> tuple[Any, ...]:
        """The devices of the first JAX array with rows; none for NumPy's."""
        first = next((a for a in self.mapped if isinstance(a, jax.Array)), None)
        return () if first is None else tuple(sorted(first.devices(), key=lambda device: device.id))


def sort(arguments: Any, in_axes: Any, names: Sequence[str]) -> Call:
    """Checks that the rows agree. Errors call the arguments by `names`, if there are any."""
    arguments = _rows.to_arrays(arguments)
    leaves, tree = jax.tree.flatten(arguments)
    axes = _axis_of_each(in_axes, arguments, len(leaves))
    shared, mapped = [], list[Any]()
    for i, (array, axis) in enumerate(zip(leaves, axes, strict=True)):
        if axis is None:
            shared.append(_rows.for_jax(array))
            continue
        if not -array.ndim <= axis < array.ndim:
            raise ValueError(
                f"{_name(arguments, i, names)}: expected an array with rows along axis {axis}, "
                f"got shape {array.shape}"
            )
        mapped.append(array.__array_namespace__().moveaxis(array, axis, 0) if axis else array)
        if len(mapped[-1]) != len(mapped[0]):
            expected = list(array.shape)
            expected[axis] = len(mapped[0])
            raise ValueError(
                f"{_name(arguments, i, names)}: expected shape {tuple(expected)}, with as many "
                f"rows as the arrays before it, got {array.shape}"
            )
    if not mapped:
        raise ValueError("expected at least one array with rows, got none")
    return Call(tree, tuple(axis is not None for axis in axes), shared, mapped, len(mapped[0]))


def _name(arguments: Any, leaf: int, names: Sequence[str]) -> str:
    position, *rest = jax.tree.leaves_with_path(arguments)[leaf][0]
    own = names[position.idx] if names else f"argument {position.idx}"
    return own + jax.tree_util.keystr(tuple(rest))


def _axis_of_each(in_axes: Any, arguments: Any, count: int) -> list[int | None]:
    if isinstance(in_axes, int):
        return [in_axes] * count
    axes: list[int | None] = []

    def spread(axis: int | None, subtree: Any) -> None:
        axes.extend([axis] * len(jax.tree.leaves(subtree)))

    try:
        jax.tree.map(spread, in_axes, arguments, is_leaf=lambda axis: axis is None)
    except ValueError:
        shapes = jax.tree.map(np.shape, arguments)
        raise ValueError(f"expected arguments that match in_axes={in_axes}, got {shapes}") from None
    return axes
