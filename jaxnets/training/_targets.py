"""How a batch's outputs, targets, weights and mask line up."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxnets._errors import InputError
from jaxnets.layers._base import Layer, Params, State
from jaxnets.training._data import Batch

_MISFITS = AttributeError, IndexError, TypeError, ValueError  # what a wrong argument may raise


def are_classes(outputs: Any, y: Any) -> bool:
    if not (hasattr(outputs, "dtype") and hasattr(y, "dtype") and outputs.ndim):
        return False
    # A lone output is a number or one logit, and its argmax says nothing.
    fitting = outputs.shape[:-1] == y.shape and outputs.shape[-1] > 1
    return fitting and jnp.issubdtype(y.dtype, jnp.integer)


def leads(small: Any, large: Any) -> bool:
    """Whether the axes of `small` are the first ones of `large`."""
    return jnp.shape(large)[: small.ndim] == small.shape


def spread(name: str, weights: Array, values: Array) -> Array:
    """Broadcasts weights for the leading axes of `values` to its shape and dtype."""
    if not leads(weights, values):
        raise ValueError(
            f"{name}: expected a value for each of {' x '.join(map(str, weights.shape))} weights, "
            f"got shape {values.shape}; leave the mean to the trainer"
        )
    return jax.lax.broadcast_in_dim(weights.astype(values.dtype), values.shape, range(weights.ndim))


def product(first: Array | None, second: Array) -> Array:
    """Multiplies two arrays of weights, of which one may have only the other's leading axes."""
    if first is None:
        return second
    small, large = sorted((first, second), key=jnp.ndim)
    large = large.astype(float)
    return large * spread("weights", small, large)


def output_mask(
    model: Layer, outputs: Any, batch: Batch, params: Params, state: State
) -> Array | None:
    """The mask of the positions of `outputs`, or None if they have none."""
    if batch.mask is None:
        return None
    mask, arrays = _mask_after(model, outputs, batch.mask), jax.tree.leaves(outputs)
    fitting = [a for a in arrays if hasattr(mask, "shape") and leads(mask, a)]
    if not fitting:
        return None
    if mask.ndim > 1 and all(a.ndim == mask.ndim for a in fitting):
        # The last axis is either time, or features that a user's pooling left and that are as many
        # by chance. A shorter input tells which.
        def shorter(array: Any) -> Any:
            is_timed = leads(batch.mask, array)
            return (
                jax.lax.slice_in_dim(array, 1, None, 1, batch.mask.ndim - 1) if is_timed else array
            )

        def loses_positions(batch: Batch) -> list[Any]:
            x, given, keywords = jax.tree.map(shorter, (batch.x, batch.mask, batch.keywords or {}))
            y = model.apply(params, x, mask=given, state=state, **keywords)
            after = _mask_after(model, y, given)
            return [] if any(leads(after, a) for a in jax.tree.leaves(y)) else [0]

        with contextlib.suppress(*_MISFITS):  # the model may take only one length
            if jax.eval_shape(loses_positions, batch):
                return None
    return jnp.asarray(mask)


def _mask_after(model: Layer, outputs: Any, mask: Any) -> Any:
    """`model.output_mask`. Where that only guesses, outputs of the mask's shape keep the mask."""
    if not model._guesses_mask:
        return model.output_mask(mask)
    shape = getattr(mask, "shape", None)
    if any(shape in (jnp.shape(a), jnp.shape(a)[:-1]) for a in jax.tree.leaves(outputs)):
        return mask
    with contextlib.suppress(*_MISFITS):
        return model.output_mask(mask)
    return None


def without_gaps(y: Any, weights: Array, outputs: Any) -> Any:
    """Zeros for missing targets of weight 0, since even 0 times their gradient would be NaN.

    A missing target is not finite, or a label that is no class, such as -100.
    """
    if not leads(weights, y):
        return y
    if jnp.issubdtype(y.dtype, jnp.floating):
        missing = ~jnp.isfinite(y)
    elif jnp.issubdtype(y.dtype, jnp.integer):
        missing = y < 0
        if are_classes(outputs, y):
            missing |= y.astype(jnp.int32) >= outputs.shape[-1]
    else:
        return y
    unused = jnp.expand_dims(~weights.astype(bool), range(weights.ndim, y.ndim))
    return jnp.where(unused & missing, 0, y)


def call_checking_broadcast(name: str, function: Callable[[Any], Any], outputs: Any, y: Any) -> Any:
    """Returns `function(y)`, or raises if that would broadcast `(n, 1)` against `(n,)`.

    That common mistake compares every output with every target. It is detected by forbidding rank
    promotion, and seeing whether adding or removing a target's last axis makes the call succeed.
    """

    def strictly(y: Any) -> Any:
        with jax.numpy_rank_promotion("raise"):
            return function(y)

    try:
        return strictly(y)
    except ValueError as error:
        complaint = str(error)

    def aligned(target: Any) -> Any:
        other = target.shape[:-1] if target.shape[1:][-1:] == (1,) else (*target.shape, 1)
        clashes = target.size > 1 and str(target.shape) in complaint and str(other) in complaint
        return target.reshape(other) if clashes else target

    changed = jax.tree.map(aligned, y)
    given, wanted, got = (jax.tree.map(jnp.shape, tree) for tree in (y, changed, outputs))
    if wanted != given and succeeds(strictly, changed):
        raise InputError(
            f"{name}: outputs of shape {got} and y of shape {given} broadcast, so that each output "
            f"meets every target. Reshape y to {wanted}, as y[:, None] or y[:, 0] does."
        )
    return function(y)


def succeeds(function: Callable[[Any], Any], argument: Any) -> bool:
    try:
        function(argument)
    except _MISFITS:
        return False
    return True
