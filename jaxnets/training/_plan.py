"""What a run was asked to do, and at which steps it records, validates and ends."""

import dataclasses
import functools
import json
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxnets._errors import InputError
from jaxnets.layers._base import Layer, Params, State
from jaxnets.training._data import Examples, count_steps
from jaxnets.training._scores import Scorer

RECORDS = 100  # in the history of a short run; making one stalls the device
MOST_STEPS_A_RECORD = 50


def check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, numbers.Integral) and count > 0):
            raise InputError(f"{name}: expected a positive integer, got {count!r}")


def check_seed(seed: Any) -> None:
    if not isinstance(seed, numbers.Integral) or not 0 <= int(seed) < 2**32:
        raise InputError(f"seed: expected an integer from 0 to {2**32 - 1}, got {seed!r}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """Those arguments of `fit` that decide its result."""

    model: Layer
    data: Examples
    validation: Examples | None
    scorer: Scorer
    optimizer: Any
    learning_rate: float | Callable[[Any], Any] | None
    key: Array
    epochs: int
    batch_size: int
    max_steps: int | None
    patience: int | None
    monitor: str | None
    params: Params | None
    state: State | None
    sparse: bool
    settings: Mapping[str, Any]

    def __post_init__(self) -> None:
        counts = "epochs", "batch_size", "max_steps", "patience"
        check_counts(**{name: getattr(self, name) for name in counts})
        for name in ("patience", "monitor"):
            if getattr(self, name) is not None and self.validation is None:
                raise InputError(f"{name} needs validation data; pass validation=(x, y)")
        rate = self.learning_rate
        if not (rate is None or callable(rate) or np.ndim(rate) == 0):
            raise TypeError(f"learning_rate: expected a number or a schedule, got {rate!r}")
        try:
            json.dumps(self.settings, allow_nan=False)  # now, not at the first checkpoint
        except (TypeError, ValueError) as error:
            raise TypeError(f"settings: expected what JSON can hold ({error})") from None

    @functools.cached_property
    def steps(self) -> int:
        return int(count_steps(len(self.data), self.epochs, self.batch_size, self.max_steps))

    @functools.cached_property
    def _epoch_steps(self) -> int:
        return int(count_steps(len(self.data), 1, self.batch_size, None))

    def epoch(self, step: int) -> int:
        return -(-step // self._epoch_steps)

    def validates_after(self, step: int) -> bool:
        return self.validation is not None and (step % self._epoch_steps == 0 or step == self.steps)

    def records_after(self, step: int) -> bool:
        every = min(-(-self.steps // RECORDS), MOST_STEPS_A_RECORD)
        return step % every == 0 or step == self.steps or self.validates_after(step)

    def rate(self, step: int) -> dict[str, float]:
        """The learning rate of this step, as part of a record; empty if it is not known."""
        if self.learning_rate is None:
            return {}
        if not callable(self.learning_rate):
            return {"learning_rate": float(self.learning_rate)}
        with jax.numpy_dtype_promotion("standard"):  # as for the optimiser
            return {"learning_rate": float(self._schedule(np.int32(step - 1)))}

    @functools.cached_property
    def _schedule(self) -> Any:
        return jax.jit(self.learning_rate)  # type: ignore[arg-type]
