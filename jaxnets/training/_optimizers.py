"""Drives any optax optimiser, also those that need more than a gradient."""

import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from jaxnets.layers._base import Params, keywords_of


def update(
    optimizer: Any, gradients: Params, opt_state: Any, params: Params, extras: Mapping[str, Any]
) -> tuple[Params, Any]:
    """`optimizer.update`, with those of `extras` that it needs, such as the loss as `value`.

    A chain hides its members' signatures, and some members refuse arguments that they do not know.
    So an extra is passed only if the signature names it, or an error has complained of its absence.
    """
    named = set(keywords_of(optimizer.update, 3))
    while True:
        given = {name: value for name, value in extras.items() if name in named}
        try:
            with jax.numpy_dtype_promotion("standard"):  # optax's Adam fails under strict promotion
                return optimizer.update(gradients, opt_state, params, **given)
        except (TypeError, ValueError) as error:
            named |= set(re.findall(r"\w+", str(error)))
            if named & extras.keys() == given.keys():
                raise


def needs_each_gradient(opt_state: Any) -> bool:
    """Whether the optimiser takes one gradient for each example, as private training does."""
    import optax

    def is_private(node: Any) -> bool:
        return isinstance(node, optax.contrib.DifferentiallyPrivateAggregateState)

    return any(map(is_private, jax.tree.leaves(opt_state, is_leaf=is_private)))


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
