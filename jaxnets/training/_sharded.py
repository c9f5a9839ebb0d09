"""Runs `Trainer`'s functions on an automatic or explicit mesh, and keeps the state split."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxnets._devices import put, without_mesh
from jaxnets._transforms.layout import Layout
from jaxnets._trees import types_of
from jaxnets.training._data import Batch, count_rows
from jaxnets.training._state import TrainState, specs_of
from jaxnets_kernels import is_on_mesh, is_tracing, partitioned_automatically, specs_like


def first_state(layout: Layout, make: Callable[..., TrainState], *arguments: Any) -> TrainState:
    """Returns `make(key, params, state, opt_state)`, with no array whole on a device."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        specs = specs_of(layout, jax.eval_shape(make, *types_of(arguments)))
    if is_tracing():
        with jax.sharding.use_abstract_mesh(layout.automatic.abstract_mesh):
            first = partitioned_automatically(make, arguments, lambda _: specs, every_axis=True)
            first = jax.lax.with_sharding_constraint(first, layout.shardings(specs))
        is_explicit = bool(layout.mesh.explicit_axes)
        return (
            jax.sharding.reshard(first, layout.shardings(specs, layout.mesh))
            if is_explicit
            else first
        )
    shardings = layout.shardings(specs)
    wanted = zip(arguments, (shardings.step, *shardings[:3]), strict=True)
    with without_mesh():
        given = [None if tree is None else jax.tree.map(put, tree, own) for tree, own in wanted]
        first = jax.jit(make, out_shardings=shardings)(*given)
        return jax.tree.map(put, first, layout.shardings(specs, layout.mesh))


def step(
    layout: Layout | None, function: Any, before: TrainState, batch: Batch, key: Array
) -> tuple[TrainState, Any]:
    """Returns `function(before, batch, key)`, whose new state is split as the old one was."""
    if not (layout or is_on_mesh(before)):
        return function(before, batch, key)
    return _step_on_mesh(layout, function, before, batch, key)


def evaluate(
    layout: Layout | None, function: Any, train_state: TrainState, batch: Batch, key: Array
) -> Any:
    if not (layout or is_on_mesh(train_state)):
        return function(train_state, batch, key)
    return _evaluate_on_mesh(layout, function, train_state, batch, key)


@jax.jit(static_argnums=(0, 1), inline=True)
def _step_on_mesh(layout: Layout | None, function: Any, *arguments: Any) -> Any:
    def constrained(before: TrainState, batch: Batch, key: Array) -> Any:
        after, scores = function(before, _by_rows(layout, batch), key)
        return layout.constrain(after, specs_of(layout, after)) if layout else after, scores

    specs = functools.partial(specs_like, (arguments[0], None))
    return partitioned_automatically(constrained, arguments, specs, every_axis=True)


@jax.jit(static_argnums=(0, 1), inline=True)
def _evaluate_on_mesh(layout: Layout | None, function: Any, *arguments: Any) -> Any:
    def scores(train_state: TrainState, batch: Batch, key: Array) -> Any:
        return function(train_state, _by_rows(layout, batch), key)

    return partitioned_automatically(
        scores, arguments, functools.partial(specs_like, None), every_axis=True
    )


def _by_rows(layout: Layout | None, batch: Batch) -> Batch:
    if not layout:
        return batch
    spec = layout.of_rows.fitting(count_rows(batch)).spec
    return layout.constrain(batch, jax.tree.map(lambda _: spec, batch))
