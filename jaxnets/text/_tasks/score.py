"""The task of a regressor: one number to a text."""

import dataclasses
import math
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets._errors import InputError
from jaxnets.text._tasks.base import PRIOR_ROWS, Calibration, Task

LARGEST = 1e30  # of a score's size, so that a model's float32 arithmetic cannot overflow
_STEEPEST = 3.0  # of the slope that calibration fits
_STRATA, _ROWS_A_STRATUM = 10, 20


def check_scores(scores: list[Any]) -> np.ndarray:
    """Converts to float64, and raises for anything but finite numbers."""
    for i, score in enumerate(scores):
        try:
            is_number = not isinstance(score, str | bytes) and abs(float(score)) <= LARGEST
        except (OverflowError, TypeError, ValueError):
            is_number = False
        if not is_number:
            raise InputError(
                f"scores: expected a number within ±{LARGEST:.0e} for every text, got "
                f"{score!r:.40} at position {i}; leave such rows out, or for classes use Classifier"
            )
    return np.array(scores, np.float64)


@dataclasses.dataclass(frozen=True)
class Score(Task):
    """The task of giving each text a number.

    A model is trained on `y`, `(texts, 1)`, which is the scores less their `mean` and over their
    `deviation`. Its calibration undoes that.
    """

    CURVATURE: ClassVar = 1.0

    mean: float = 0.0
    deviation: float = 1.0

    @classmethod
    def of(cls, scores: np.ndarray, weights: np.ndarray | None) -> tuple[Self, np.ndarray]:
        """Returns the task and `y`."""
        counted = scores if weights is None else scores[weights > 0]
        if counted.min() == counted.max():
            raise InputError(f"scores: expected at least two different ones, got only {counted[0]}")
        mean = float(np.average(scores, weights=weights))
        deviation = math.sqrt(np.average((scores - mean) ** 2, weights=weights))
        y = np.where(True if weights is None else weights > 0, (scores - mean) / deviation, 0)
        return cls(mean, deviation), y.astype(np.float32)[:, None]

    def loss(self, logits: Array, y: Array, smoothing: float = 0.0) -> Array:
        return ((logits.astype(jnp.float32) - y) ** 2).sum(-1) / 2

    def prior(self, y: np.ndarray, weights: np.ndarray, classes: int) -> np.ndarray:
        return np.zeros(1)

    def calibrate(self, logits: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Calibration:
        """Fits a slope by least squares, since a model may be too bold or timid on new texts."""
        scale, own = 1.0, logits[:, 0].astype(float)
        if spread := weights @ own**2:
            slope = np.clip(weights @ (own * y[:, 0]) / spread, 0, _STEEPEST)
            rows = len(np.unique(own))  # the copies of a text count once
            scale = float(rows * slope + PRIOR_ROWS) / (rows + PRIOR_ROWS)
        return Calibration(Score(), scale * self.deviation, self.mean)

    def strata(self, y: np.ndarray) -> np.ndarray:
        count = int(np.clip(len(y) // _ROWS_A_STRATUM, 1, _STRATA))
        return y[:, 0].argsort(kind="stable").argsort() * count // len(y)


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share their mean rank. SciPy's `rankdata` takes a second to import."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[places]


def score_regression(true: np.ndarray, guessed: np.ndarray, distinct: int) -> dict[str, Any]:
    """Returns the scores for `metrics.json`. `distinct` is the number of distinct texts."""
    from scipy.special import stdtrit  # the quantile of Student's t

    errors, both = np.abs(guessed - true), np.stack([true, guessed])
    error, interval = float(errors.mean()), None
    if distinct > 1:
        half = float(stdtrit(distinct - 1, 0.975) * errors.std()) / math.sqrt(distinct - 1)
        interval = [max(error - half, 0), error + half]

    def correlation(rows: np.ndarray) -> float | None:
        return float(np.corrcoef(rows)[0, 1]) if np.ptp(both, axis=1).all() else None

    return {
        "test_examples": len(true),
        "test_mean_absolute_error": error,
        "test_root_mean_squared_error": math.sqrt(np.mean(errors**2)),
        "test_pearson": correlation(both),
        "test_spearman": correlation(np.stack(list(map(_ranks, both)))),
        "test_interval": interval,
        "test_baseline": float(np.abs(true - true.mean()).mean()),
    }
