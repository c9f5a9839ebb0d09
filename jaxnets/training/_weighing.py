"""What a step divides its batch's weighted sum of losses by.

The objective is the weighted mean over all the data, so the divisor is the weight that a batch has
on average. The batch's own weight would cancel the weights: at a batch size of 1, wholly.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets._errors import InputError
from jaxnets.training._data import Batch

_BLOCK_BYTES = 1 << 24  # how much of the data is weighed in one call


class MeanWeight(NamedTuple):
    """The mean weight of an example, where all the data is known."""

    of_example: Any


class RunningWeight(NamedTuple):
    """The mean weight of the batches so far, where they come one by one."""

    of_batch: Any
    batches: Any

    @classmethod
    def new(cls) -> "RunningWeight":
        return cls(np.zeros((), jnp.result_type(float)), np.zeros((), np.int32))


# None is for data without weights, and for `Examples` that have scaled their own.
Weighing = MeanWeight | RunningWeight | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Size:
    """How much some batches count for. That of several is the sum of theirs."""

    weight: Any
    rows: Any
    has_weights: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, values: Array, weights: Array | None, rows: int, weighing: Weighing) -> "Size":
        """The size of a batch with these losses. One number is taken for the mean of its rows."""
        if weights is None:
            return cls(jnp.asarray(values.size if values.ndim else rows, values.dtype), rows, False)
        if weighing is None:
            weight = (weights != 0).sum()
        else:
            weight = (
                weighing.of_example * rows if isinstance(weighing, MeanWeight) else weights.sum()
            )
        return cls(jnp.asarray(weight).astype(values.dtype), rows, True)

    def __add__(self, other: "Size") -> "Size":
        has_weights = self.has_weights or other.has_weights
        return Size(self.weight + other.weight, self.rows + other.rows, has_weights)

    def divisor(self, weighing: Weighing) -> tuple[Array, Weighing]:
        """Returns the divisor for a step of this size, and the next `weighing`."""
        usual = self.weight
        if self.has_weights and isinstance(weighing, RunningWeight):
            mean, count = jnp.asarray(weighing.of_batch), jnp.asarray(weighing.batches) + 1
            usual = mean + (usual.astype(mean.dtype) - mean) / count.astype(mean.dtype)
            weighing = RunningWeight(usual, count)
        return jnp.where(usual > 0, usual, 1).astype(self.weight.dtype), weighing


def sum_by_example(weights: Array, examples: int) -> Array:
    """Each example's total weight, or its lowest weight if that is negative."""
    if weights.size % examples:  # they are not the examples' own, so each gets an equal share
        weights = jnp.tile(weights.ravel() / examples, examples)
    rows = weights.reshape(examples, -1)
    return jnp.where(rows.min(1) < 0, rows.min(1), rows.sum(1))


def measure_mean_weight(
    weigh: Callable[[Batch], Array | None], arrays: Batch, batch_size: int
) -> MeanWeight | None:
    """Finds the mean weight of the examples in `arrays`, or None if the loss has no weights.

    `weigh` takes several batches, `(batches, batch_size, ...)`, and gives each example's weight.
    A user's function of `y` so gets batches of the usual size.
    """
    leaves = jax.tree.leaves(arrays)
    count, total = len(leaves[0]), 0.0
    size = min(batch_size, count)
    fitting = _BLOCK_BYTES // max(sum(leaf[:size].nbytes for leaf in leaves), 1)
    block = size * int(np.clip(fitting, 1, -(-count // size)))
    for start in range(0, count, block):
        rows = np.arange(start, start + block).reshape(-1, size) % count
        if (found := weigh(jax.tree.map(lambda array, rows=rows: array[rows], arrays))) is None:
            return None
        weights = np.asarray(found, np.float64).ravel()[: count - start]
        if (wrong := ~np.isfinite(weights) | (weights < 0)).any():
            raise InputError(f"weights: expected finite ones from 0 up, got {weights[wrong][0]}")
        total += weights.sum()
    if not total:
        raise InputError(
            "data: every target has a weight of 0 or is masked, so there is nothing to learn; "
            "in a mask, True means keep"
        )
    return MeanWeight(np.asarray(total / count, jnp.result_type(float)))
