"""Drives any optax optimiser, also those that need more than a gradient."""

import math
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxnets._trees import by_path, name_of
from jaxnets.layers._base import ANY_KEYWORD, Params, keywords_of

_LINE_SEARCHES = "ScaleByZoomLinesearchState", "ScaleByBacktrackingLinesearchState"


def find_states(opt_state: Any, *names: str) -> list[Any]:
    """The parts of `opt_state` that have these types of optax, which show what a chain holds."""
    if not (optax := sys.modules.get("optax")):  # an optimiser of one's own need not wait for it
        return []
    kinds = tuple(getattr(optax.contrib, name, None) or getattr(optax, name) for name in names)
    parts = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, kinds))
    return [part for part in parts if isinstance(part, kinds)]


def update(
    optimizer: Any, gradients: Params, opt_state: Any, params: Params, extras: Mapping[str, Any]
) -> tuple[Params, Any]:
    """`optimizer.update`, with those of `extras` that it takes, such as the loss as `value`.

    By optax's protocol, a transformation ignores the extras that it does not need. Only SAM and the
    line searches refuse them.
    """
    taken = set(keywords_of(optimizer.update, 3))
    if find_states(opt_state, "SAMState"):
        taken = {"grad_fn"} if taken else taken
    elif find_states(opt_state, *_LINE_SEARCHES):
        taken = {"value", "grad", "value_fn"}
    given = {name: value for name, value in extras.items() if taken & {name, ANY_KEYWORD}}
    with jax.numpy_dtype_promotion("standard"):  # optax's Adam fails under strict promotion
        return optimizer.update(gradients, opt_state, params, **given)


def needs_each_gradient(opt_state: Any) -> bool:
    """Whether the optimiser takes one gradient for each example, as private training does."""
    return bool(find_states(opt_state, "DifferentiallyPrivateAggregateState"))


def needs_whole_batch(opt_state: Any) -> bool:
    """Whether the optimiser needs more of a batch than its loss and gradient."""
    runs_model_again = find_states(opt_state, *_LINE_SEARCHES, "SophiaState")
    return needs_each_gradient(opt_state) or bool(runs_model_again)


def multi_steps(optimizer: Any) -> Any:
    """The optimiser as an `optax.MultiSteps`, if it is one or was made from one; otherwise None."""
    optax, owner = sys.modules.get("optax"), getattr(optimizer.update, "__self__", None)
    return owner if optax and isinstance(owner, optax.MultiSteps) else None


def with_one_divisor(
    gradients: Params, opt_state: Any, own: Array, earlier: Array | None, is_running: Any
) -> tuple[Params, Any, Array]:
    """Makes the mean gradient that `MultiSteps` takes equal that of one batch of them all.

    `gradients` have been divided by `own`, and the optimiser's by `earlier`. Both are rescaled to
    the mean divisor of the batches so far, which is returned too.
    """
    earlier = own if earlier is None else jnp.where(earlier > 0, earlier.astype(own.dtype), own)
    count = (opt_state.mini_step + 1).astype(own.dtype)
    mean = jnp.where(is_running | (count == 1), own, earlier + (own - earlier) / count)

    def scaled(tree: Any, factor: Array) -> Any:
        return jax.tree.map(lambda array: array * factor.astype(array.dtype), tree)

    so_far = scaled(opt_state.acc_grads, earlier / mean)
    return scaled(gradients, own / mean), opt_state._replace(acc_grads=so_far), mean


def after_pending_step(optimizer: Any, opt_state: Any, params: Params) -> Params:
    """The parameters once `MultiSteps` has applied the gradients that it is still holding."""
    import optax

    inner, extras = optimizer.inner_opt, {"value": jnp.full((), jnp.inf)}
    updates, _ = update(inner, opt_state.acc_grads, opt_state.inner_opt_state, params, extras)
    after, is_pending = optax.apply_updates(params, updates), opt_state.mini_step > 0
    return jax.tree.map(lambda new, old: jnp.where(is_pending, new, old), after, params)


def has_evaluation_params(opt_state: Any) -> bool:
    """Whether gradients are taken at other parameters than those to predict with."""
    return bool(find_states(opt_state, "ScheduleFreeState", "SAMState"))


def evaluation_params(opt_state: Any, params: Params) -> Params:
    """The parameters to predict with: schedule-free's average, and SAM's before it perturbs them.

    A state that is for a part of the model, as under `optax.multi_transform`, changes that part.
    """
    if not has_evaluation_params(opt_state):
        return params
    import optax

    found = by_path(params)
    with jax.numpy_dtype_promotion("standard"):
        for state in find_states(opt_state, "SAMState"):
            for path, cached in by_path(state.cache).items():
                found[path] = jnp.where(state.steps_since_sync == 0, found[path], cached)
        for state in find_states(opt_state, "ScheduleFreeState"):
            own = {path: found[path] for path in by_path(state.z)}
            found |= optax.contrib.schedule_free_eval_params(
                state._replace(z=by_path(state.z)), own
            )
    return jax.tree.map_with_path(lambda path, a: found[name_of(path, "/")].astype(a.dtype), params)


def probe_values(shape: tuple[int, ...], phase: Any = 0.0) -> Array:
    """Fixed numbers from 0.1 to 0.9, with which to try out an optimiser or a loss."""
    places = (jnp.arange(math.prod(shape)) % 101).astype(jnp.float32).reshape(shape)
    return 0.5 + 0.4 * jnp.sin(places + phase)


class WithSlowWeights(NamedTuple):
    """The state of `optax.lookahead`, whose slow weights are the ones to predict with."""

    inner: Any
    slow: Params


def on_plain_params(optimizer: Any) -> Any:
    """`optax.lookahead` takes pairs of weights; this keeps the slow ones in its state instead."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer: expected one such as optax.adam(1e-3), got {optimizer!r}")
    optax = sys.modules.get("optax")  # an optimiser of one's own need not wait for its import
    if not optax or getattr(optimizer.init, "__module__", None) != optax.lookahead.__module__:
        return optimizer

    def init(params: Params) -> WithSlowWeights:
        return WithSlowWeights(optimizer.init(optax.LookaheadParams(params, params)), params)

    def step(gradients: Params, state: Any, params: Any = None) -> tuple[Params, WithSlowWeights]:
        pair = optax.LookaheadParams(params, state.slow)
        updates, inner = optimizer.update(gradients, state.inner, pair)
        return updates.fast, WithSlowWeights(inner, optax.apply_updates(state.slow, updates.slow))

    return optax.GradientTransformation(init, step)
