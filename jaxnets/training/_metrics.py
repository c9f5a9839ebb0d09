"""Scores: of one batch on the device, and of many on the host."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxnets._errors import InputError

# For each name, a batch's mean and its weight among batches. The loss's list also has, as its
# last item, the number of examples.
Row = dict[str, list[float]]
# The score for what layers gave to `run.add_loss`. It is part of the loss, but counts by examples.
ADDED = "-added"
_MOST_QUEUED = 4  # steps; with fewer, the host and the device wait for each other in quick runs


class LabelError(InputError, FloatingPointError):
    """A loss that is not finite because a label is no class."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scores:
    """A `Row` packed into one array, since every transfer from the device has a fixed cost."""

    # Each name's mean and weight. Then, if there are `classes`, a label that is none of them and
    # may have spoilt the loss, or else 0. Last, the number of examples.
    values: Any
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    classes: int = dataclasses.field(default=0, metadata={"static": True})

    def means(self) -> dict[str, Array]:
        return with_added({name: self.values[2 * i] for i, name in enumerate(self.names)})

    def row(self) -> Row:
        values = np.asarray(self.values).tolist()
        row = {name: values[2 * i : 2 * i + 2] for i, name in enumerate(self.names)}
        row["loss"].append(values[-1])
        return row


def with_added(means: dict[str, Any]) -> dict[str, Any]:
    """Returns the means with any added loss as a part of `loss`."""
    if ADDED in means:
        means["loss"] += means.pop(ADDED)
    return means


class Tally:
    """The scores of several batches."""

    def __init__(self, rows: list[Row] | None = None) -> None:
        self._rows, self._running = rows or [], list[Scores]()
        self._first_failure: Scores | None = None

    def __bool__(self) -> bool:
        return bool(self._rows or self._running)

    def add(self, scores: Scores) -> None:
        """Adds a step's scores. It keeps the device's queue short, as Ctrl-C must wait for that."""
        if len(self._running) >= _MOST_QUEUED:
            self._running[-_MOST_QUEUED].values.block_until_ready()
        self._running.append(scores)

    def rows(self) -> list[Row]:
        while self._running:
            scores = self._running.pop(0)
            self._rows.append(scores.row())
            if not (self._first_failure or math.isfinite(self._rows[-1]["loss"][0])):
                self._first_failure = scores
        return self._rows

    def examples(self) -> int:
        return round(sum(row["loss"][-1] for row in self.rows()))

    def means(self) -> dict[str, float]:
        """The weighted mean of each score, over all examples or positions."""
        means = {name: self._mean(name, math.nan) for name in self.rows()[0]}
        return with_added(means | {ADDED: self._mean(ADDED, 0.0)})

    def loss(self) -> float:
        """The weighted mean loss, which is 0 if nothing had weight."""
        return self._mean("loss", 0.0) + self._mean(ADDED, 0.0)

    def _mean(self, name: str, without_weight: float) -> float:
        scores = [row[name] for row in self.rows() if name in row]
        weight = sum(score[1] for score in scores)
        return sum(score[0] * score[1] for score in scores) / weight if weight else without_weight

    def check_labels(self, subject: str) -> None:
        """Raises if it was a label of `subject` that first made the loss NaN."""
        scores = self._first_failure if self.rows() else None
        if scores and scores.classes and (label := int(np.asarray(scores.values)[-2])):
            check = f"check the {subject} for labels or ids out of range, or " * (label > 0)
            raise LabelError(
                f"the {subject} has the label {label}, and the model's classes are 0 to "
                f"{scores.classes - 1}; {check}leave it out with weights=lambda y: y != {label}"
            )
