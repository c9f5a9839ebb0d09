"""Replaces a model's layers, together with their parameters and state."""

import dataclasses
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
    parameters and state, which must have the right shapes.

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

    def change(path: str, old: Checkpoint) -> Checkpoint:
        if not isinstance(by, Layer):
            return as_checkpoint(by(*old))
        if key is None:
            return _reusing_arrays(by, old, path)
        return Checkpoint(by, by.init(jax.random.fold_in(key, paths.index(path))), by.init_state())

    def visit(current: Checkpoint, prefix: str) -> Checkpoint:
        layer, params, state = current
        if not isinstance(layer, Composite):
            return current
        layer._begin(params, state, None)  # validates the parameters
        for name, child in layer._children.items():
            path, old = prefix + name, Checkpoint(child, params[name], state.get(name, {}))
            new = visit(old, f"{path}/")
            new = change(path, new) if globs.match(path) else new
            layer = layer if new.model is child else layer._with_child(name, new.model)
            params = {**params, name: new.params}
            state = {**state, name: new.state}
            if not new.state:
                del state[name]
        return Checkpoint(layer, params, state)

    changed = visit(Checkpoint(model, params, state or {}), "")
    return dataclasses.replace(changed, metadata=model._input_metadata)


def as_checkpoint(result: Any) -> Checkpoint:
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
