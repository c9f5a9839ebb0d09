"""Scores the validation data, batch by batch and as a whole, and picks the score to monitor."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxnets._errors import InputError
from jaxnets.training._data import Batch, Shuffled, Stream
from jaxnets.training._metrics import Tally
from jaxnets.training._placement import Placement
from jaxnets.training._progress import Record
from jaxnets.training._run import FitConfig, Run
from jaxnets.training._scorer import required_arguments
from jaxnets.training._state import TrainState
from jaxnets.training._targets import is_prefix_shape


class Validator:
    """Validates a run. `placed` puts a batch on the devices."""

    def __init__(
        self,
        config: FitConfig,
        data: Shuffled | Stream,
        placement: Placement,
        placed: Callable[[Batch], Batch],
        key: Array,
    ) -> None:
        self._config, self._data, self._placed, self._key = config, data, placed, key
        self._together = placement.processes.together
        self._keeps_outputs = getattr(getattr(data, "examples", None), "keeps_outputs", False)
        self._of_whole_set = {
            name: (f, required_arguments(f"validation_metrics: {name}", f, 2, ["weights"]))
            for name, f in config.validation_metrics.items()
        }
        # A closure over `self` would be a cycle, which keeps the data in memory after the run.
        evaluate, has_outputs = config.trainer._evaluate, self._keeps_outputs or self._of_whole_set
        kept = 3 if has_outputs else 1
        self._evaluate = placement.jit(lambda *given: evaluate(*given)[:kept])

    def begin(self, run: Run, place: Callable[[TrainState], TrainState]) -> None:
        """Traces the evaluation, which shows a mistake in the data before an epoch is spent."""
        arguments = run.training, self._placed(self._data.first()), self._key
        names = jax.eval_shape(self._evaluate, *arguments)[0].names
        if twice := self._of_whole_set.keys() & {*names}:
            raise InputError(f"validation_metrics: {min(twice)!r} is taken; choose another name")
        monitor = self._config.monitor or ("accuracy" if "accuracy" in names else "loss")
        if monitor.removeprefix("-") not in (names := (*names, *self._of_whole_set)):
            raise InputError(f"monitor: expected one of {', '.join(names)}, got {monitor!r}")
        self._monitored = monitor.removeprefix("-")
        self._sign = -1 if monitor == "loss" or monitor[0] == "-" else 1
        if run.best and math.isnan(run.best.merit):
            arrays = place(TrainState(run.best.params, run.best.state, (), run.training.step))
            merit = self._sign * self._score(run, arrays)[0][self._monitored]
            run.best = run.best._replace(merit=merit)

    def __call__(self, run: Run, between: Callable[[], Any]) -> Record:
        """Scores the run's arrays, and keeps them if they are the best. `between` may save it."""
        between()
        scores, outputs = self._score(run, run.training, between)
        run.keep_if_best(self._sign * scores[self._monitored], self._config.trainer)
        run.best_outputs = run.best_outputs if run.stale else outputs
        return {f"validation_{name}": score for name, score in scores.items()}

    def _score(
        self, run: Run, training: TrainState, between: Callable[[], Any] = lambda: None
    ) -> tuple[Record, list[Any]]:
        """Returns the scores, and any outputs to keep."""
        tally, outputs, parts = Tally(), [], []
        for batch in self._data.epoch(0):
            scores, *more = self._evaluate(training, self._placed(batch), self._key)
            tally.add(scores)
            if self._keeps_outputs:
                outputs.append((more[0], batch.y, batch.weights))
            if self._of_whole_set:
                parts.append(_counted(*jax.device_get((more[0], batch.y, more[1]))))
            between()
        means = tally.means()
        if not math.isfinite(means["loss"]):
            run.check_finite()
            tally.check_labels("validation data")
            raise FloatingPointError(
                f"the validation loss is {means['loss']} at step {run.step}; check the validation "
                "data for NaN and for labels or ids out of range, or lower the learning rate"
            )
        if not parts:
            return means, outputs
        with self._together():
            return means | self._score_whole_set(parts), outputs

    def _score_whole_set(self, parts: list[Any]) -> Record:
        rows, arrays = zip(*parts, strict=True)
        try:
            outputs, y, weights = jax.tree.map(lambda *own: np.concatenate(own), *arrays)
        except ValueError:
            shapes = {str(jax.tree.map(lambda a: a.shape[1:], own[0])) for own in arrays}
            raise InputError(
                f"validation_metrics: the outputs have rows of shapes {sorted(shapes)[:2]}, "
                "which cannot be joined; give the batches a mask"
            ) from None
        if isinstance(self._data, Shuffled):  # back to the order of the user's arrays
            numbers = [batch[own] for batch, own in zip(self._data.order(0), rows, strict=True)]
            order = np.argsort(np.concatenate(numbers), kind="stable")
            outputs, y, weights = jax.tree.map(lambda a: a[order], (outputs, y, weights))
        found = {}
        for name, (function, asked) in self._of_whole_set.items():
            score = np.asarray(function(outputs, y, **dict.fromkeys(asked, weights)))
            if score.size != 1 or score.dtype.kind not in "fiub":
                raise InputError(
                    f"validation_metrics: expected {name} to give one number, got "
                    f"{score.dtype}{list(score.shape)}; for a value for each example, use metrics="
                )
            found[name] = float(score.item())
        return found


def _counted(outputs: Any, y: Any, weights: np.ndarray) -> tuple[np.ndarray, Any]:
    """Returns each example or position that has weight: its row, and its outputs, y and weight.

    Positions count only where every output and target has them. Otherwise it is whole examples.
    """
    if not all(is_prefix_shape(weights, array) for array in jax.tree.leaves((outputs, y))):
        weights = weights.reshape(len(weights), -1).max(1)
    kept = weights != 0
    return np.nonzero(kept)[0], jax.tree.map(lambda array: array[kept], (outputs, y, weights))
