"""A linear model on a frozen encoder's vectors: `embed`'s head, and `bert`'s first head."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets.checkpoint import Checkpoint
from jaxnets.text._convex import minimize
from jaxnets.text._encoder import FEWEST_SHOWN, progress_counter
from jaxnets.text._examples import TrainingSet, rows_of
from jaxnets.text._logits import Logits, embeddings
from jaxnets.text._recipes.options import Options
from jaxnets.text._tasks import Score, Task
from jaxnets.training._progress import show_progress

PENALTY = 0.03  # the L2 penalty: PENALTY * sum(weights**2) / 2 is added to the summed loss
# That suits the classes of single texts. For pairs and scores the best varies far more, so these
# are tried in turn, while the loss in cross-validation falls.
PENALTIES = 30, 10, 3, 1, 0.3, 0.1, 0.03
MOST_STEPS, TOLERANCE = 100, 1e-3


def encode(
    runner: Callable[..., Logits],
    encoder: Checkpoint,
    tokenizer: Any,
    width: int,
    texts: Sequence[Any],
    options: Options,
) -> np.ndarray:
    """Returns the vectors that a function like `outputs_of` gives, for each distinct text once."""

    def new_ones(texts: list[Any]) -> np.ndarray:
        is_shown = options.progress and len(texts) >= FEWEST_SHOWN
        with show_progress(len(texts), 0, is_shown, "Embedding") as display:
            precision = options.precision or "float32"
            return runner(encoder, tokenizer, width, precision, progress_counter(display))(texts)

    return embeddings(new_ones, texts)


@functools.partial(jax.jit, static_argnums=1)
@jax.value_and_grad
def _objective(head: Array, task: Task, x: Array, y: Array, weights: Array, penalty: Array) -> Any:
    logits = jnp.matmul(x, head, precision="float32")
    return (task.loss(logits, y) * weights).sum() + (penalty[:, None] * head**2).sum() / 2


class Regression:
    """Logistic or ridge regression, with an L2 penalty, on `vectors`, `(texts, width)`.

    The penalty is stated for centred vectors of length 1, so it suits any encoder. The vectors are
    whitened, which leaves the solution as it is and takes a fraction of the steps to reach it.
    """

    def __init__(self, vectors: np.ndarray, data: TrainingSet) -> None:
        self._vectors, self._data, self._mean = vectors, data, vectors.mean(0)
        centred = vectors - self._mean
        self._variances, self._axes = np.linalg.eigh((centred.T @ centred).astype(np.float64))
        self.penalize(PENALTY)

    def penalize(self, penalty: float) -> None:
        rows, curvature = len(self._data), self._data.task.CURVATURE
        penalty *= self._variances.sum() / rows or 1
        scales = (curvature * self._variances.clip(0) + penalty) ** -0.5
        self._whiten = (self._axes * scales).astype(np.float32)
        # One more input is constant, for the bias.
        self._constant = np.float32(curvature * rows) ** -0.5
        x = (self._vectors - self._mean) @ self._whiten
        self._x = jax.device_put(np.pad(x, [(0, 0), (0, 1)], constant_values=self._constant))
        self._penalty = np.append(penalty * scales**2, 1e-3 * self._constant**2).astype(np.float32)

    def fit(self, without: Any = slice(0)) -> tuple[dict[str, np.ndarray], list[float]]:
        """Fits to all rows but `without`. Returns a `Dense`'s arrays and each step's mean loss."""
        data, (y, weights) = self._data, self._data.targets_at(np.arange(len(self._data)))
        weights = weights / weights.mean()
        start = np.zeros((self._x.shape[1], len(data.classes)), np.float32)
        start[-1] = data.task.prior(y, weights, len(data.classes)) / self._constant
        weights[without] = 0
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


def fit_head(
    vectors: np.ndarray, data: TrainingSet, folds: Sequence[np.ndarray]
) -> tuple[dict[str, np.ndarray], list[float], np.ndarray]:
    """Returns a `Dense`'s arrays, the loss after each step, and the held-out logits of `folds`."""
    regression = Regression(vectors, data)
    if not (folds and (data.pairs or isinstance(data.task, Score))):
        return *regression.fit(), regression.cross_validate(folds)
    tried: list[tuple[float, float, np.ndarray]] = []
    for penalty in PENALTIES:
        regression.penalize(penalty)
        logits = regression.cross_validate(folds)
        loss = data.task.blend([logits], *data.targets_at(rows_of(folds)))[1]
        if tried and loss >= tried[-1][0]:
            break
        tried.append((loss, penalty, logits))
    _, penalty, logits = tried[-1]
    regression.penalize(penalty)
    return *regression.fit(), logits
