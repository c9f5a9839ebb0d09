"""One step from several batches, equal to the step of one batch of them all.

What a step divides by depends on all its batches. So a first pass finds their sizes, for which the
model need not run, and a second adds up their gradients.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnets.layers._base import Params, State
from jaxnets.training._data import Batch, count_rows
from jaxnets.training._metrics import Scores, with_added
from jaxnets.training._state import TrainState
from jaxnets.training._weighing import Size, Weighing


class Sums(NamedTuple):
    """A step that has taken in some of its batches.

    Attributes:
        gradients: Those of the trained arrays so far, in at least float32.
        loss: The objective so far.
        state: The model's state after the last batch.
        batches: How many batches there were.
        divisor: What each batch's sum of losses is divided by.
        rows: How many rows all the step's batches have.
        weighing: As in `TrainState`, after this step.
    """

    gradients: Params
    loss: Array
    state: State
    batches: Any
    divisor: Array
    rows: Any
    weighing: Weighing


class Phases(Protocol):
    """The parts of such a step, as `Trainer` has them."""

    def _measure(self, before: TrainState, batch: Batch, key: Array, size: Size | None) -> Size: ...

    def _begin_sums(self, before: TrainState, size: Size) -> Sums: ...

    def _add(
        self, sums: Sums, before: TrainState, batch: Batch, key: Array
    ) -> tuple[Sums, Scores]: ...

    def _apply_sums(self, before: TrainState, sums: Sums) -> TrainState: ...


class AccumulatingStep:
    """Takes a step of batches that may differ in shape, with a compiled call for each."""

    def __init__(self, trainer: Phases, jit: Any) -> None:
        self._measure, self._begin = jax.jit(trainer._measure), jax.jit(trainer._begin_sums)
        self._add = jax.jit(trainer._add, donate_argnums=0)
        self._apply = jit(trainer._apply_sums, donate_argnums=0)

    def __call__(
        self, before: TrainState, batches: Sequence[Batch], key: Array
    ) -> tuple[TrainState, list[Scores]]:
        size, each = None, []
        for batch in batches:
            size = self._measure(before, batch, key, size)
        sums = self._begin(before, size)
        for batch in batches:
            sums, scores = self._add(sums, before, batch, key)
            each.append(scores)
        return self._apply(before, sums), each


def scan_microbatches(
    trainer: Phases, before: TrainState, batch: Batch, key: Array, parts: int
) -> tuple[TrainState, dict[str, Array]]:
    """Cuts a batch into `parts`, of which the last may be short, and scans over them."""
    rows = count_rows(batch)
    each = -(-rows // parts)
    end = rows // each * each
    full = jax.tree.map(lambda a: a[:end].reshape(-1, each, *a.shape[1:]), batch)
    rest = [jax.tree.map(lambda a: a[end:], batch)] * (end < rows)
    sums = trainer._begin_sums(before, trainer._measure(before, batch, key, None))
    add = functools.partial(trainer._add, before=before, key=key)
    sums, scores = lax.scan(lambda sums, part: add(sums, batch=part), sums, full)
    values = scores.values
    for part in rest:
        sums, last = add(sums, batch=part)
        values = jnp.concatenate([values, last.values[None]])
    means, weights = values[:, 0::2], values[:, 1::2]
    totals = {
        n: (means[:, i] @ weights[:, i], weights[:, i].sum()) for i, n in enumerate(scores.names)
    }
    joined = {name: total / jnp.where(own != 0, own, 1) for name, (total, own) in totals.items()}
    return trainer._apply_sums(before, sums), with_added(joined)
