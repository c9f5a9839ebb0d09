"""Replaces a model's layers, together with their parameters and state."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxnets._errors import InputError
from jaxnets.checkpoint import Checkpoint
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._checks import check_model
from jaxnets.layers._composite import Composite
from jaxnets.layers._paths import Globs, Patterns, walk
from jaxnets.layers._scan import Scan, block_of, layer_of, stacked

Change = Callable[[Layer, Params, State], Any]


def replace(
    model: Layer,
    params: Params,
    state: State | None = None,
    *,
    at: Patterns,
    by: Layer | Change,
    key: Array | None = None,
) -> Checkpoint:
    """Returns a `Checkpoint` of the model with the layers at some paths replaced.

    `model` is a composite, built in or your own. The parameters and state of the result match its
    new layers. The arguments are not mutated.

    `at` is one or more glob patterns over the paths that `jn.summary` shows. If a layer and a layer
    inside it both match, the inner one is replaced first.

    `by` is either the new layer or a function that maps `(layer, params, state)` to a new such
    triple. A new layer draws its parameters from `key`. Without a key it reuses the old layer's
    parameters and state, which must have the right shapes. Inside a `Scan`, each of the stacked
    layers is replaced in turn.

    >>> import jax.numpy as jnp, jaxnets as jn
    >>> model, key = jn.MLP([3, 8, 2]), jax.random.key(0)
    >>> model, params, _ = replace(model, model.init(key), at="2", by=jn.Dense(8, 5), key=key)
    >>> model.apply(params, jnp.ones(3)).shape
    (5,)
    """
    check_model(model)
    if not (isinstance(by, Layer) or callable(by)) or isinstance(by, type):
        raise TypeError(f"by: expected a layer or a function of (layer, params, state), got {by!r}")
    globs, paths = Globs("at", at), [path for path, _ in walk(model)]
    globs.check(paths)

    def change(path: str, old: Checkpoint, sizes: tuple[int, ...]) -> Checkpoint:
        def of_one(own: Checkpoint, numbers: tuple[int, ...]) -> Checkpoint:
            if not isinstance(by, Layer):
                return _as_checkpoint(by(*own))
            if key is None:
                return _reusing_arrays(by, own, path)
            own_key = functools.reduce(jax.random.fold_in, (paths.index(path), *numbers), key)
            return Checkpoint(by, by.init(own_key), by.init_state())

        return for_each_layer(of_one, old, sizes) if path and globs.match(path) else old

    return transform(Checkpoint(model, params, state or {}), change)


def transform(
    old: Checkpoint, change: Callable[..., Checkpoint], in_blocks: bool = False
) -> Checkpoint:
    """Returns the checkpoint after `change(path, checkpoint, sizes)` of each layer, inner first.

    `sizes` are the leading axes that `Scan`s give to that layer's arrays. A `Scan` shares its path
    with its block. It is the block that is changed with `in_blocks`, and otherwise the `Scan`.
    """

    def visit(current: Checkpoint, path: str, sizes: tuple[int, ...], is_changed: bool) -> Any:
        layer, params, state = current
        if block_of(layer) is not layer:
            assert isinstance(layer, Scan)
            inner = Checkpoint(layer.block, params, state), path, (*sizes, layer.layers)
            block, params, state = visit(*inner, in_blocks)
            layer = layer if block is layer.block else layer._with(block=block)
            is_changed &= not in_blocks
        elif isinstance(layer, Composite):
            layer._begin(params, state, None)  # validates the parameters
            for name, child in layer._children.items():
                own = Checkpoint(child, params[name], state.get(name, {}))
                new = visit(own, f"{path}/{name}".removeprefix("/"), sizes, True)
                layer = layer if new.model is child else layer._with_child(name, new.model)
                params = {**params, name: new.params}
                state = {**state, name: new.state}
                if not new.state:
                    del state[name]
        current = Checkpoint(layer, params, state)
        return change(path, current, sizes) if is_changed else current

    return dataclasses.replace(visit(old, "", (), True), metadata=old.model._input_metadata)


def for_each_layer(
    change: Callable[[Checkpoint, tuple[int, ...]], Checkpoint],
    old: Checkpoint,
    sizes: tuple[int, ...],
    numbers: tuple[int, ...] = (),
) -> Checkpoint:
    """Calls `change(checkpoint, its numbers)` for each layer that arrays with `sizes` stack."""
    if not sizes:
        return change(old, numbers)
    arrays = old.params, old.state
    parts = (Checkpoint(old.model, *layer_of(arrays, i)) for i in range(sizes[0]))
    new = [for_each_layer(change, own, sizes[1:], (*numbers, i)) for i, own in enumerate(parts)]
    if any(own.model != new[0].model for own in new):
        raise InputError(f"by: expected one layer for all the {old.model!r} of a Scan, got several")
    return Checkpoint(new[0].model, *stacked([(own.params, own.state) for own in new]))


def _as_checkpoint(result: Any) -> Checkpoint:
    parts = tuple(result) if isinstance(result, tuple | list | Checkpoint) else ()
    if len(parts) != 3 or not isinstance(parts[0], Layer):
        raise TypeError(f"by: expected it to return (layer, params, state), got {result!r}")
    return Checkpoint(parts[0], parts[1], parts[2] or {})


def _reusing_arrays(layer: Layer, old: Checkpoint, path: str) -> Checkpoint:
    """Gives `layer` the old layer's arrays, unless it needs none. The shapes must match."""
    wanted = jax.eval_shape(lambda: (layer.init(jax.random.key(0)), layer.init_state()))
    if not jax.tree.leaves(wanted):
        return Checkpoint(layer, *wanted)
    if jax.tree.map(np.shape, wanted) != jax.tree.map(np.shape, (old.params, old.state)):
        raise InputError(
            f"{layer!r} cannot take over the arrays of {old.model!r} at {path}; "
            "pass key= to draw new ones"
        )
    return Checkpoint(layer, old.params, old.state)
