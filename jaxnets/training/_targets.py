"""How a batch's outputs, targets, weights and mask line up."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxnets._errors import InputError
from jaxnets._trees import is_float
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._embedding import Rows
from jaxnets.training._data import Batch

_MISFITS = AttributeError, IndexError, TypeError, ValueError  # what a wrong argument may raise


def are_classes(outputs: Any, y: Any) -> bool:
    if not (hasattr(outputs, "dtype") and hasattr(y, "dtype") and outputs.ndim):
        return False
    # A lone output is a number or one logit, and its argmax says nothing.
    fitting = outputs.shape[:-1] == y.shape and outputs.shape[-1] > 1
    return fitting and jnp.issubdtype(y.dtype, jnp.integer)


def is_prefix_shape(small: Any, large: Any) -> bool:
    """Whether the axes of `small` are the first ones of `large`."""
    return jnp.shape(large)[: small.ndim] == small.shape


def broadcast_weights(name: str, weights: Array, values: Array) -> Array:
    """Broadcasts weights for the leading axes of `values` to its shape and dtype."""
    if not is_prefix_shape(weights, values):
        raise ValueError(
            f"{name}: expected a value for each of {' x '.join(map(str, weights.shape))} weights, "
            f"got shape {values.shape}; leave the mean to the trainer"
        )
    return jax.lax.broadcast_in_dim(weights.astype(values.dtype), values.shape, range(weights.ndim))


def multiply_weights(first: Array | None, second: Array) -> Array:
    """Multiplies two arrays of weights, of which one may have only the other's leading axes."""
    if first is None:
        return second
    small, large = sorted((first, second), key=jnp.ndim)
    large = large.astype(float)
    return large * broadcast_weights("weights", small, large)


class Positions(NamedTuple):
    """The mask of the outputs' positions."""

    mask: Array
    # If an output without positions fits the mask by chance: the outputs, with None for those that
    # do have positions.
    pooled: Any = None

    def detach_masked(self, outputs: Any) -> Any:
        """Returns `outputs` with no gradient at the masked positions."""

        def detach(output: Any, pooled: Any = None) -> Any:
            if pooled is not None or not (is_float(output) and is_prefix_shape(self.mask, output)):
                return output
            kept = jnp.expand_dims(self.mask, range(self.mask.ndim, output.ndim))
            return jnp.where(kept, output, jax.lax.stop_gradient(output))

        return jax.tree.map(detach, outputs, *[] if self.pooled is None else [self.pooled])


def positions_of(
    model: Layer, outputs: Any, batch: Batch, params: Params, state: State
) -> Positions | None:
    """The positions of `outputs`, or None if they have none or the batch has no mask."""
    if batch.mask is None:
        return None
    mask, (arrays, tree) = _mask_after(model, outputs, batch.mask), jax.tree.flatten(outputs)
    fitting = {
        i for i, a in enumerate(arrays) if hasattr(mask, "shape") and is_prefix_shape(mask, a)
    }
    timed = fitting
    # An axis may be as long as time by chance: a user's pooled features, or a forecast's steps.
    if fitting and (model._guesses_mask or any(arrays[i].ndim == mask.ndim for i in fitting)):
        shorter = _shapes_for_fewer_positions(model, batch, params, state)
        if len(shorter) == len(arrays):  # training may give further outputs
            timed = {i for i in fitting if shorter[i] != arrays[i].shape}
    if not timed:
        return None
    pooled = jax.tree.unflatten(tree, [None if i in timed else a for i, a in enumerate(arrays)])
    return Positions(jnp.asarray(mask), None if timed == fitting else pooled)


def _shapes_for_fewer_positions(
    model: Layer, batch: Batch, params: Params, state: State
) -> list[tuple[int, ...]]:
    """The shapes of the outputs for half as long an input, if the model takes one."""
    if getattr(batch.mask, "ndim", 0) < 2 or batch.mask.shape[-1] < 2:
        return []
    axis, length = batch.mask.ndim - 1, batch.mask.shape[-1] // 2

    def cut(array: Any) -> Any:
        is_timed = is_prefix_shape(batch.mask, array)
        return jax.lax.slice_in_dim(array, 0, length, 1, axis) if is_timed else array

    def whole(array: Any) -> Any:  # `Rows` serve only the ids of the batch as it is
        return jnp.zeros(array.shape, array.values.dtype) if isinstance(array, Rows) else array

    def apply() -> Any:
        tables = jax.tree.map(whole, params, is_leaf=lambda node: isinstance(node, Rows))
        x, mask, keywords = jax.tree.map(cut, (batch.x, batch.mask, batch.keywords or {}))
        return model.apply(tables, x, mask=mask, state=state, **keywords)

    with contextlib.suppress(AssertionError, *_MISFITS):
        return [leaf.shape for leaf in jax.tree.leaves(jax.eval_shape(apply))]
    return []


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


def zero_missing_targets(y: Any, weights: Array, outputs: Any) -> Any:
    """Zeros for missing targets of weight 0, since even 0 times their gradient would be NaN.

    A missing target is not finite, or a label that is no class, such as -100.
    """
    if not is_prefix_shape(weights, y):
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
