"""A training run's configuration (`FitConfig`) and its progress so far (`Run`)."""

import dataclasses
import functools
import json
import math
import numbers
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets._errors import InputError
from jaxnets._trees import is_key, is_split, snapshot, types_of, whole
from jaxnets.layers._base import Params, State
from jaxnets.training._data import Arrays, Batch, Shuffled, Stream
from jaxnets.training._metrics import Tally
from jaxnets.training._progress import Record
from jaxnets.training._scorer import check_names
from jaxnets.training._state import TrainState
from jaxnets.training._step import Trainer
from jaxnets.training._weighing import Weighing

RECORDS = 100  # the most in a short run's history, since making a record stalls the device
MAX_STEPS_PER_RECORD = 50


def check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, numbers.Integral) and count > 0):
            raise InputError(f"{name}: expected a positive integer, got {count!r}")


def check_seed(seed: Any) -> None:
    if not isinstance(seed, numbers.Integral) or not 0 <= int(seed) < 2**32:
        raise InputError(f"seed: expected an integer from 0 to {2**32 - 1}, got {seed!r}")


class Start(NamedTuple):
    """What a run begins from. Arrays that are None are made anew."""

    params: Params | None = None
    state: State | None = None
    opt_state: Any = None
    average: dict[str, Array] | None = None
    history: Sequence[Record] = ()  # of the run that this one goes on from
    # What a checkpoint hashes in place of `params`, if those may round differently next time.
    known_as: Params | None = None
    weighing: Weighing = None
    divisor: Array | None = None

    @property
    def step(self) -> int:
        return int(self.history[-1]["step"]) if self.history else 0

    @property
    def epoch(self) -> int:
        return int(self.history[-1]["epoch"]) if self.history else 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitConfig:
    """Those arguments of `fit` that decide its result."""

    trainer: Trainer
    data: Shuffled | Stream
    key: Array
    epochs: int | None  # None for as many as `max_steps` takes
    batch_size: int
    max_steps: int | None
    start: Start
    sparse: bool
    settings: Mapping[str, Any]
    validation: Shuffled | Stream | None = None
    learning_rate: float | Callable[[Any], Any] | None = None
    patience: int | None = None
    monitor: str | None = None
    validate_every: int | None = None
    validation_metrics: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    full_batches: bool = False
    float64: bool = False

    def __post_init__(self) -> None:
        if self.sparse and self.trainer._scorer.asks_for("params", ["loss"]):
            raise InputError("a loss that takes params needs whole tables; pass sparse=False")
        check_names("validation_metrics", self.validation_metrics)
        for name in ("patience", "monitor", "validate_every", "validation_metrics"):
            if getattr(self, name) not in (None, {}) and self.validation is None:
                raise InputError(f"{name} needs validation data; pass validation=(x, y)")
        rate = self.learning_rate
        if not (rate is None or callable(rate) or np.ndim(rate) == 0):
            raise TypeError(f"learning_rate: expected a number or a schedule, got {rate!r}")
        try:
            json.dumps(self.settings, allow_nan=False)  # now, not at the first checkpoint
        except (TypeError, ValueError) as error:
            raise TypeError(f"settings: expected what JSON can hold ({error})") from None

    def begin(
        self, key: Array, params: Any, state: Any, opt_state: Any, average: Any
    ) -> TrainState:
        """The state before the first step, from the arrays of `start`."""
        first = self.trainer.init(key, params, state, opt_state)
        if average and first.average and average.keys() == first.average.keys():
            first = first._replace(average=snapshot(average) if self.trainer._layout else average)
        if first.divisor is not None and self.start.divisor is not None:
            first = first._replace(divisor=jnp.asarray(whole(self.start.divisor)))
        return first._replace(step=first.step + self.start.step)

    @functools.cached_property
    def shapes(self) -> TrainState:
        """The shapes and dtypes of the state before the first step."""

        def begin(params: Any, state: Any, opt_state: Any) -> TrainState:
            params = self.trainer._model.init(self.key) if params is None else params
            return self.trainer._first_state(self.key, params, state, opt_state)

        return jax.eval_shape(begin, *types_of(self.start[:3]))

    def count_steps(self, batches: int) -> int:
        return -(-batches // self.trainer._accumulate)

    @functools.cached_property
    def first_batch(self) -> Batch:
        return self.data.first()

    @property
    def is_recipe(self) -> bool:
        """Whether the data is `Examples` of our own, and not a user's arrays or stream."""
        return isinstance(self.data, Shuffled) and not isinstance(self.data.examples, Arrays)

    @functools.cached_property
    def steps(self) -> int | None:
        """The step at which the run ends. A stream may end sooner, and gives None for no limit."""
        length = isinstance(self.data, Shuffled) and self.count_steps(self.data.length)
        total = self.epochs and self.epochs * length
        limits = [int(limit) for limit in (total, self.max_steps) if limit]
        return self.start.step + min(limits) if limits else None

    @functools.cached_property
    def steps_per_record(self) -> int:
        if self.steps is None:
            return MAX_STEPS_PER_RECORD
        return min(-(-(self.steps - self.start.step) // RECORDS), MAX_STEPS_PER_RECORD)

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


class Best(NamedTuple):
    """The best validation so far. Its arrays are on the host, apart from those that are split."""

    step: int
    merit: float  # higher is better
    params: Params
    state: State


@dataclasses.dataclass
class Run:
    """How far a run has come. A checkpoint stores this."""

    training: TrainState
    step: int
    position: tuple[int, int]  # the epoch, from 0, and how many of its batches are taken
    history: list[Record] = dataclasses.field(default_factory=list)
    timings: list[Record] = dataclasses.field(default_factory=list)  # one for each record
    tally: Tally = dataclasses.field(default_factory=Tally)  # of the steps since the last record
    capacities: dict[str, int] = dataclasses.field(default_factory=dict)  # see `Selector`
    best: Best | None = None
    stale: int = 0  # validations since the best
    # The best epoch's validation outputs, targets and weights, batch by batch, for calibration.
    # They are kept only if the examples set `keeps_outputs`, and are not checkpointed.
    best_outputs: Sequence[Any] = ()

    def __post_init__(self) -> None:
        self._since, self._inherited = time.perf_counter(), self.tally.examples()
        self._paused = self._since

    def scores(self) -> Record:
        """The training scores since the last record."""
        self._check_loss()
        self._paused = time.perf_counter()
        return self.tally.means() | {"loss": self.tally.loss()}

    def record(self, record: Record) -> None:
        """Adds a record made from `scores`. The time since then is not counted as training."""
        now, before = time.perf_counter(), self.timings[-1]["seconds"] if self.timings else 0
        speed = (self.tally.examples() - self._inherited) / max(self._paused - self._since, 1e-9)
        seconds = round(before + now - self._since, 3)
        self.history.append(record)
        self.timings.append({"seconds": seconds, "examples_per_second": round(speed, 1)})
        self.tally, self._since, self._inherited = Tally(), now, 0

    def keep_if_best(self, merit: float, trainer: Trainer) -> None:
        """Keeps the present arrays if they validate better than all before."""
        if merit > (self.best.merit if self.best else -math.inf):
            arrays = snapshot(trainer.for_inference(self.training))
            self.best, self.stale = Best(self.step, merit, *arrays), 0
        else:
            self.stale += 1

    def check_finite(self) -> None:
        """Raises if the loss or an array is not finite. An update can overflow after its loss."""
        self._check_loss()
        for part in ("params", "state", "opt_state"):
            for path, leaf in jax.tree.leaves_with_path(getattr(self.training, part)):
                # A running minimum or a best value so far may well start at infinity.
                if _is_non_finite(leaf, may_be_infinite=part != "params"):
                    raise FloatingPointError(
                        f"{part}{jax.tree_util.keystr(path)} stopped being finite by step "
                        f"{self.step}; lower the learning rate, or clip the gradients"
                    )

    def _check_loss(self) -> None:
        if self.tally and not math.isfinite(loss := self.tally.loss()):
            self.tally.check_labels("data")
            raise FloatingPointError(
                f"the loss became {loss} by step {self.step}; check the data for NaN and for "
                "labels or ids out of range, or lower the learning rate"
            )


def _is_non_finite(leaf: Any, may_be_infinite: bool) -> bool:
    if is_key(leaf) or not jnp.issubdtype(leaf.dtype, jnp.inexact):
        return False
    xp: Any = jnp if is_split(leaf) else np
    array = xp.asarray(leaf)
    return bool(xp.isnan(array).any() if may_be_infinite else not xp.isfinite(array).all())
