"""Logistic regression on a frozen encoder's vectors: `embed`'s head, and `bert`'s first head."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets.checkpoint import Checkpoint
from jaxnets.text._convex import minimize
from jaxnets.text._encoder import FEWEST_SHOWN, counter
from jaxnets.text._examples import TrainingSet
from jaxnets.text._logits import embeddings, outputs_of
from jaxnets.text._recipes.options import Options
from jaxnets.text._tasks import Task
from jaxnets.training._progress import show_progress

PENALTY = 0.03  # the L2 penalty: PENALTY * sum(weights**2) / 2 is added to the summed loss
MOST_STEPS, TOLERANCE = 100, 1e-3
# A rough second derivative of a row's loss in a logit. It affects only the number of steps.
_CURVATURE = 0.01


def encode(
    encoder: Checkpoint, tokenizer: Any, width: int, texts: list[str], options: Options
) -> np.ndarray:
    """Returns the encoder's vectors, `(texts, width)`, encoding each distinct text once."""

    def new_ones(texts: list[str]) -> np.ndarray:
        is_shown, precision = (
            options.progress and len(texts) >= FEWEST_SHOWN,
            options.precision or "float32",
        )
        with show_progress(len(texts), 0, is_shown, "Embedding") as display:
            return outputs_of(encoder, tokenizer, width, precision, counter(display))(texts)

    return embeddings(new_ones, texts)


@functools.partial(jax.jit, static_argnums=1)
@jax.value_and_grad
def _objective(head: Array, task: Task, x: Array, y: Array, weights: Array, penalty: Array) -> Any:
    logits = jnp.matmul(x, head, precision="float32")
    return (task.loss(logits, y) * weights).sum() + (penalty[:, None] * head**2).sum() / 2


class Regression:
    """L2-regularised logistic regression on `vectors`, `(texts, width)`.

    The penalty is stated for centred vectors of length 1, so it suits any encoder. The vectors are
    whitened, which leaves the solution as it is and takes a fraction of the steps to reach it.
    """

    def __init__(self, vectors: np.ndarray, data: TrainingSet) -> None:
        self._vectors, self._data, self._mean = vectors, data, vectors.mean(0)
        centred = vectors - self._mean
        variances, axes = np.linalg.eigh((centred.T @ centred).astype(np.float64))
        penalty = PENALTY * (variances.sum() / len(data) or 1)
        scales = (_CURVATURE * variances.clip(0) + penalty) ** -0.5
        self._whiten = (axes * scales).astype(np.float32)
        # One more input is constant, for the bias.
        self._constant = np.float32(_CURVATURE * len(data)) ** -0.5
        x = np.pad(centred @ self._whiten, [(0, 0), (0, 1)], constant_values=self._constant)
        self._x = jax.device_put(x)
        self._penalty = np.append(penalty * scales**2, 1e-3 * self._constant**2).astype(np.float32)

    def fit(self, without: Any = slice(0)) -> tuple[dict[str, np.ndarray], list[float]]:
        """Fits to all rows but `without`. Returns a `Dense`'s arrays and each step's mean loss."""
        data, (y, weights) = self._data, self._data.targets_at(np.arange(len(self._data)))
        weights = weights / weights.mean()
        each = np.broadcast_to(weights, y.T.shape).T
        shares = (np.bincount(y[y >= 0], each[y >= 0], len(data.classes)) + 1) / len(data)
        weights[without] = 0
        start = np.zeros((self._x.shape[1], len(data.classes)), np.float32)
        start[-1] = np.log(shares) / self._constant
        fixed = data.task, self._x, *jax.device_put((y, weights, self._penalty))
        head, losses = minimize(_objective, start, *fixed, maxiter=MOST_STEPS, ftol=TOLERANCE)
        weight = self._whiten @ head[:-1]
        bias = head[-1] * self._constant - self._mean @ weight
        return {"weight": weight, "bias": bias}, [loss / len(data) for loss in losses]

    def cross_validate(self, folds: Sequence[np.ndarray]) -> np.ndarray:
        """Returns the logits of each fold's rows, from a head that was not trained on them."""
        logits = [np.zeros((0, len(self._data.classes)), np.float32)]
        for rows in folds:
            head, _ = self.fit(rows)
            logits.append(self._vectors[rows] @ head["weight"] + head["bias"])
        return np.concatenate(logits)
