"""Scores a run on held-out examples, and keeps its best epoch."""

import functools
import math
from collections.abc import Callable

import jax
import numpy as np

from jaxnets._errors import InputError
from jaxnets.training._data import Examples
from jaxnets.training._placement import Placement
from jaxnets.training._plan import Plan
from jaxnets.training._progress import Record
from jaxnets.training._run import Run
from jaxnets.training._scores import Tally
from jaxnets.training._step import evaluate


class Validator:
    def __init__(self, plan: Plan, data: Examples, placement: Placement, run: Run) -> None:
        self._data, self._size, self._placement = data, plan.batch_size, placement
        self._order = data.order(np.random.default_rng(0), self._size)
        self._evaluate = placement.jit(functools.partial(evaluate, plan.model, plan.scorer))
        # Tracing now shows a mistake in the data or in `monitor` before an epoch is spent.
        batch = placement.split(data.batch(self._order[0], self._size))
        names = jax.eval_shape(self._evaluate, run.training.params, run.training.state, batch).names
        monitor = plan.monitor or ("accuracy" if "accuracy" in names else "loss")
        self._monitored = monitor.removeprefix("-")
        self._sign = -1 if monitor == "loss" or monitor.startswith("-") else 1
        if self._monitored not in names:
            raise InputError(f"monitor: expected one of {', '.join(names)}, got {monitor!r}")

    def __call__(self, run: Run, pause: Callable[[Run], None]) -> Record:
        """The validation scores, as part of a record. `pause` is called before each batch."""
        tally = Tally()
        for rows in self._order:
            pause(run)
            batch = self._placement.split(self._data.batch(rows, self._size))
            tally.add(self._evaluate(run.training.params, run.training.state, batch))
        means = tally.means()
        if not math.isfinite(means["loss"]):
            run.check_finite()
            raise FloatingPointError(
                f"the validation loss is {means['loss']} at step {run.step}; check the validation "
                "data for NaN and for labels or ids out of range, or lower the learning rate"
            )
        run.judge(self._sign * means[self._monitored])
        return {f"validation_{name}": mean for name, mean in means.items()}
