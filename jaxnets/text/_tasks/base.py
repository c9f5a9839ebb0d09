"""What every task has."""

import abc
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxnets.text._convex import minimize

SCALES = 0.01, 30.0  # the bounds on the factor by which calibration scales the logits
# The prior that the logits need no calibration counts as much as this many held-out rows.
PRIOR_ROWS = 10


class Calibration(NamedTuple):
    """`scale * logits + shift` are calibrated logits, and `task` has the tuned decision rule."""

    task: "Task"
    scale: float = 1.0
    shift: float = 0.0

    def applied(self, head: dict[str, Any]) -> dict[str, Any]:
        """Folds the scale and the shift into the arrays of the linear layer that gives logits."""
        scaled = {name: np.asarray(a) * np.float32(self.scale) for name, a in head.items()}
        return scaled | {"bias": scaled["bias"] + np.float32(self.shift)}


class Task(abc.ABC):
    """`y` has each text's targets, and logits are `(texts, classes)`. A score is a single logit."""

    # A rough second derivative of a row's loss in a logit, with which a solver scales its steps.
    CURVATURE: ClassVar = 0.01
    # Set only if they cannot be folded into row weights.
    class_weights: tuple[float, ...] | None = None

    @abc.abstractmethod
    def loss(self, logits: Array, y: Array, smoothing: float = 0.0) -> Array:
        """Returns each text's negative log-likelihood."""

    @abc.abstractmethod
    def prior(self, y: np.ndarray, weights: np.ndarray, classes: int) -> np.ndarray:
        """Returns logits that are about right for a text of which nothing is known."""

    @abc.abstractmethod
    def calibrate(self, logits: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Calibration:
        """Fits a calibration to the logits of texts that the model was not trained on, if any."""

    @abc.abstractmethod
    def strata(self, y: np.ndarray) -> np.ndarray:
        """Returns each row's stratum. A split keeps the share of each stratum."""

    def evidence(self, logits: np.ndarray, column: int) -> np.ndarray:
        """Returns how far the logits speak for one class. It is linear in them."""
        return logits[..., column]

    def blend(
        self, parts: Sequence[np.ndarray], y: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Fits a scale for each array of logits in `parts`, and one shift, by maximum likelihood.

        Returns an array of the scales followed by the shift, and the final loss.
        """
        start = np.array([*[1 / len(parts)] * len(parts), 0])
        bounds = [SCALES] * len(parts) + [(None, None)]
        fixed = self, *jax.device_put((np.stack(parts), y, weights / weights.mean())), start
        found, losses = minimize(_blended_loss, start, *fixed, bounds=bounds, ftol=1e-6)
        return found, losses[-1]


@functools.partial(jax.jit, static_argnums=1)
@jax.value_and_grad
def _blended_loss(x: Array, task: Task, parts: Array, y: Array, weights: Array, start: Any) -> Any:
    logits = (x[:-1, None, None] * parts).sum(0) + x[-1]
    # The pull towards the start matters only where the rows are too few to go by.
    return (task.loss(logits, y) * weights).sum() + ((x - start) ** 2).sum()
