"""What an attention adds to its logits, and its mask of single pairs. Each may differ by head."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnets_kernels.ops.attention_mask import Mask


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bias:
    """Each array may be None, and any axis but the last of `by_distance` may be 1.

    Attributes:
        pairs: Booleans `(..., heads, time, length)`. Where they are False, the key is hidden.
        dense: Added to the logits, and shaped like `pairs`. An entry of -inf hides its key.
        by_distance: `(..., heads, 2 * reach + 1)`. Entry `reach + d` is added where the key is `d`
            steps after the query, and the two end entries serve for all greater distances.
    """

    pairs: Any = None
    dense: Any = None
    by_distance: Any = None

    def for_op(self, length: int) -> "Bias":
        """An op's operands all have one rank, so this joins the axes of the queries and keys."""

        def joined(array: Array) -> Array:
            spread = jnp.broadcast_to(array, (*array.shape[:-1], length))
            return lax.collapse(spread, array.ndim - 2)

        pairs, dense = jax.tree.map(joined, (self.pairs, self.dense))
        return Bias(pairs, dense, self.by_distance)

    def added(self, first: Any, time: int, length: int) -> Array | None:
        """Returns the sum of the two biases, or None. `first` is as for `spread_over_pairs`."""
        if self.by_distance is None:
            return self.dense
        spread = spread_over_pairs(self.by_distance, first, time, length)
        return spread if self.dense is None else spread + self.dense


def from_operands(arrays: Sequence[Any], rules: Any, form: Any, length: int) -> tuple[Mask, Bias]:
    """Returns the mask and the bias that were flattened into `arrays`. `form` is None for none."""
    mask = jax.tree.unflatten(rules, arrays[: rules.num_leaves])
    bias = jax.tree.unflatten(form, arrays[rules.num_leaves :]) if form else Bias()
    pairs, dense = jax.tree.map(
        lambda a: a.reshape(*a.shape[:-1], a.shape[-1] // length, length), (bias.pairs, bias.dense)
    )
    return mask, Bias(pairs, dense, bias.by_distance)


def spread_over_pairs(by_distance: Array, first: Any, time: int, length: int) -> Array:
    """Returns a bias by distance as `(..., heads, time, length)`.

    `first`, a number or `(..., 1, 1)`, is the distance from the first query to the first key.

    Each row is the one above it, moved by a step. So one line is repeated, and cut into rows that
    are one shorter than it. The gradient is then a plain sum, where a gather's would be a scatter.
    """
    last, width = by_distance.shape[-1] - 1, time + length
    steps = jnp.expand_dims(lax.iota(jnp.int32, width + 1), range(by_distance.ndim - 1))
    places = jnp.clip(steps + (first + last // 2 - time), 0, last)
    line = jnp.take_along_axis(by_distance, places, -1, mode="promise_in_bounds")
    repeated = jnp.broadcast_to(line[..., None, :], (*line.shape[:-1], time, width + 1))
    rows = lax.collapse(repeated, line.ndim - 1)[..., time:]
    return rows.reshape(*line.shape[:-1], time, width)[..., :length]
