"""The training loop."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxnets._devices import without_mesh
from jaxnets._errors import notice
from jaxnets._interrupts import interruptible
from jaxnets._io import PathLike
from jaxnets._trees import astype, is_key, snapshot, to_host, whole
from jaxnets.layers._base import Params, State
from jaxnets.layers._inner_ids import InnerIds, first_path
from jaxnets.training._accumulation import AccumulatingStep
from jaxnets.training._checkpointing import Checkpointer
from jaxnets.training._data import Batch, Cursor, EmptyEpochError, Stream, check_integers
from jaxnets.training._placement import Placement
from jaxnets.training._progress import Display, Record, show_progress
from jaxnets.training._run import FitConfig, Run
from jaxnets.training._scorer import RESERVED_NAMES, required_arguments
from jaxnets.training._sparse import updates_rows_alone
from jaxnets.training._state import TrainState
from jaxnets.training._validation import Validator
from jaxnets.training._weighing import (
    RunningWeight,
    Weighing,
    measure_mean_weight,
    sum_by_example,
)

CHECKPOINT_SECONDS = 60


@dataclasses.dataclass(frozen=True)
class Result:
    """What `fit` returns.

    Attributes:
        params: The trained parameters: those that validated best if there was validation, and
            otherwise the last. With `ema`, they are the moving average.
        state: The model's state at the same step, shaped like `model.init_state()`.
        history: A list of dicts of numbers: a `step`, its `epoch`, and the mean `loss` and metrics
            since the dict before. Where known, also `learning_rate`, `validation_loss` and so on.
        step: The step after which `params` and `state` were taken.
        last: The `TrainState` after the last step, which `fit(start=result)` goes on from.
    """

    params: Params = dataclasses.field(repr=False)
    state: State = dataclasses.field(repr=False)
    history: list[Record] = dataclasses.field(repr=False)
    step: int
    last: Any = dataclasses.field(default=None, repr=False)
    _best_outputs: Sequence[Any] = dataclasses.field(default=(), repr=False, compare=False)

    @property
    def opt_state(self) -> Any:
        """The optimiser's state after the last step."""
        return self.last.opt_state


@interruptible
def run_loop(
    config: FitConfig,
    folder: PathLike | None = None,
    resume: bool = False,
    progress: bool = False,
    callbacks: Sequence[Callable[..., Any]] = (),
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    devices: Sequence[Any] | None = None,
) -> Result:
    """`fit`, for a caller that has a trainer already. Runs that share one compile its step once."""
    with jax.enable_x64(config.float64 or jax.enable_x64.value), without_mesh():
        trainer = config.trainer
        placement = Placement(devices, config.data, config.batch_size, progress, trainer._layout)
        checkpointer = Checkpointer(folder, checkpoint_seconds, config, placement)
        with checkpointer.running(resume) as saved:
            done = saved.step if saved else config.start.step
            shown = progress and placement.processes.writes
            with show_progress(config.steps or 0, done, shown) as display:
                run = Loop(config, saved, placement, checkpointer, display, callbacks).train()
        params, state = run.best[2:] if run.best else trainer.for_inference(run.training)
        kept = placement.release(TrainState(params, state, (), run.training.step))
        last = placement.release(run.training)
    kept, last = jax.tree.map(_outside_x64, (kept, last))
    step = run.best.step if run.best else run.step
    return Result(kept.params, kept.state, run.history, step, last, run.best_outputs)


def _outside_x64(leaf: Any) -> Any:
    """Moves a 64-bit array to NumPy if JAX's 64-bit mode is off, since JAX would truncate it."""
    if is_key(leaf) or jax.dtypes.canonicalize_dtype(leaf.dtype) == leaf.dtype:
        return leaf
    with jax.enable_x64(True):
        return np.array(whole(leaf))


class Loop:
    """Takes a run from its start, or from where it was `saved`, to its end."""

    def __init__(
        self,
        config: FitConfig,
        saved: Run | None,
        placement: Placement,
        checkpointer: Checkpointer,
        display: Display,
        callbacks: Sequence[Callable[..., Any]],
    ) -> None:
        self._config, self._placement, self._processes = config, placement, placement.processes
        self._checkpointer, self._display = checkpointer, display
        self._callbacks = [
            (f, required_arguments("callbacks", f, 1, ("params", "state"))) for f in callbacks
        ]
        self._trainer, start = config.trainer, config.start
        self._key = placement.replicate(config.key)
        self._run = run = saved or Run(self._first_state(), start.step, (start.epoch, 0))
        if saved:
            run.training = placement.place(saved.training)
        self._placed = _Placer(config, placement, run)
        earlier = run.training.weighing if saved else start.weighing
        run.training = run.training._replace(weighing=self._weighing(earlier))
        self._sparse = config.sparse and (config.is_recipe or self._can_be_sparse())
        self._validator = None
        if config.validation:
            given = config.validation, placement, self._placed, self._key
            self._validator = Validator(config, *given)
            self._validator.begin(run, placement.place)

    def train(self) -> Run:
        config, run = self._config, self._run
        cursor, advance = Cursor(config.data, *run.position), self._stepper()
        every = config.validate_every
        # A stream's length is not known, so its history at least marks each epoch.
        marks_epochs = isinstance(config.data, Stream) or (config.validation and not every)

        while True:
            # This comes first because a run may have been saved in the middle of validation.
            pauses = run.step == config.steps or cursor.ends_epoch()
            epochs_left = config.start.epoch + (config.epochs or math.inf) - 1 - cursor.epoch
            ends = run.step == config.steps or (pauses and not epochs_left)
            self._display.advance(run.step, run.step if ends else self._total(cursor, epochs_left))
            validates = ends or run.step % every == 0 if every else pauses
            is_due = run.step % config.steps_per_record == 0 or (pauses and marks_epochs)
            if run.tally and (ends or is_due or (every and validates)):
                ends |= self._record({"epoch": cursor.epoch + 1, **run.scores()}, validates)
            if ends or run.stale == config.patience:
                break
            self._checkpointer.maybe_save(run)

            try:
                batches = cursor.take(self._trainer._accumulate)
            except EmptyEpochError:
                if config.epochs:
                    raise
                self._run_out()
                break
            run.training, scores = advance(batches)
            run.step, run.position = run.step + 1, (cursor.epoch, cursor.taken)
            for own in scores:
                run.tally.add(own)

        run.check_finite()
        self._checkpointer.maybe_save(run, last=True)
        return run

    def _first_state(self) -> TrainState:
        config, placement = self._config, self._placement
        given = config.key, *config.start[:4]
        if self._trainer._prepares_on_host or self._trainer._layout:
            first = placement.place(config.begin(*given))
        else:
            first = placement.jit(config.begin)(*placement.given(given))
        if config.start.state is None:
            self._trainer._freezer.check_initial_statistics(first.params, first.state)
        return first

    def _stepper(self) -> Callable[[list[Batch]], tuple[TrainState, Sequence[Any]]]:
        """Returns a function from a step's batches to the next state and their scores."""
        trainer, placement, run = self._trainer, self._placement, self._run
        shardings = placement.shardings_of(run.training)
        if trainer._accumulate > 1:
            several = AccumulatingStep(trainer, functools.partial(placement.jit, results=shardings))
            return lambda batches: several(run.training, [*map(self._placed, batches)], self._key)
        step = placement.jit(
            trainer._bound_step, shardings and (shardings, shardings.step), donate_argnums=0
        )
        select = trainer._selector(run.capacities)

        def of_one(batches: list[Batch]) -> tuple[TrainState, Sequence[Any]]:
            (batch,) = batches
            rows = placement.split_selections(select(batch), batch) if self._sparse else []
            after, scores = step(run.training, self._placed(batch, self._sparse), rows, self._key)
            return after, (scores,)

        return of_one

    def _run_out(self) -> None:
        """Ends a run whose stream has no more epochs, with its last step validated."""
        run = self._run
        if self._processes.writes:
            notice(f"The data ran out at step {run.step}, before max_steps.")
        if self._validator and run.history and "validation_loss" not in run.history[-1]:
            self._record(run.history[-1], validates=True)

    def _total(self, cursor: Cursor, epochs_left: float) -> int:
        """The step at which the run is likely to end, or 0 if nothing tells."""
        config = self._config
        length, limit, steps = config.data.length, config.steps, config.count_steps
        if not length:
            return limit or 0
        total = self._run.step + steps(max(length - cursor.taken, 0)) + epochs_left * steps(length)
        return int(min(total, limit or total))

    def _weighing(self, earlier: Weighing) -> Weighing:
        """How the steps find their divisor. A stream goes on from the `earlier` batches."""
        if isinstance(data := self._config.data, Stream):
            weighing = (
                to_host(earlier) if isinstance(earlier, RunningWeight) else RunningWeight.new()
            )
        else:
            weighing = None if self._config.is_recipe else self._mean_weight(data)
        return weighing and self._placement.replicate(weighing)

    def _mean_weight(self, data: Any) -> Weighing:
        """Traces a step's loss for its weights. The model is dropped from the program."""
        trainer, arrays = self._trainer, data.examples.arrays
        y = arrays.y if trainer._scorer.weigh else None
        deciding = Batch(None, y, arrays.mask, arrays.weights)
        if not jax.tree.leaves(deciding):
            return None

        def weigh(training: TrainState, first: Batch, key: jax.Array, block: Batch) -> Any:
            def of_batch(part: Batch) -> Any:
                batch = Batch(*(b if a is None else a for a, b in zip(part, first, strict=True)))
                batch = astype(batch, np.float64) if self._config.float64 else batch
                losses, *_ = trainer._passes.train(*training[:2], training.step, batch, key)
                rows = len(jax.tree.leaves(part)[0])
                return None if losses.weights is None else sum_by_example(losses.weights, rows)

            return jax.lax.map(of_batch, block)

        fixed = self._run.training, data.first(), self._key
        compiled = functools.partial(self._placement.jit(weigh), *fixed)
        return measure_mean_weight(compiled, deciding, self._config.batch_size)

    def _can_be_sparse(self) -> bool:
        trainer, training = self._trainer, self._run.training
        table = *filter(None, first_path(trainer._model).split("/")), "table"
        trained = trainer._freezer.trained(training.params)
        if trainer._accumulate > 1:
            cause = "A step's batches read different rows"
        elif updates_rows_alone(trainer._optimizer, trained, training.opt_state, table):
            return True
        else:
            cause = "This optimiser looks across rows or steps"
        if self._processes.writes:
            notice(f"{cause}, so it updates the whole table.")
        return False

    def _record(self, scores: Record, validates: bool) -> bool:
        """Adds a record to the history, and says whether a callback has asked to stop."""
        run, stops = self._run, False
        record = {"step": run.step, **scores, **self._config.rate(run.step)}
        if validates and self._validator:
            record |= self._validator(run, lambda: self._checkpointer.maybe_save(run))
        with self._processes.together():
            for callback, names in self._callbacks:
                answer = callback(given := dict(record), **self._arrays(names))
                returned = dict(answer) if isinstance(answer, Mapping) else {}
                record |= _new_numbers(given | returned, record)
                stops |= _is_true(answer)
        run.record(record)
        self._display.record(record | run.timings[-1])
        return bool(self._processes.all_max(stops)[0])

    def _arrays(self, names: Sequence[str]) -> dict[str, Any]:
        """Copies of the arrays that a callback names, since the next step reuses the memory."""
        if not names:
            return {}
        params, state = self._trainer.for_inference(self._run.training)
        return {name: snapshot({"params": params, "state": state}[name]) for name in names}


class _Placer:
    """Puts a batch on the devices. Ids out of range raise here; a step would give NaN."""

    def __init__(self, config: FitConfig, placement: Placement, run: Run) -> None:
        self._trainer, self._is_float64 = config.trainer, config.float64
        self._placement, self._run, self._ids = placement, run, InnerIds(config.trainer._model)
        self._find_ids = placement.jit(self._ids.find)

    def __call__(self, batch: Batch, is_checked: bool = False) -> Batch:
        if not is_checked:
            self._trainer._model._lookups(batch.x, batch.mask)
        if self._is_float64:
            batch = astype(batch, np.float64)
        check_integers(batch)
        batch, training = self._placement.split(batch), self._run.training
        if self._ids:
            inputs = batch.x, batch.mask, self._trainer._passes.keywords(batch)
            self._ids.check(self._find_ids(training.params, training.state, *inputs))
        return batch


def _new_numbers(entries: Mapping[Any, Any], record: Record) -> Record:
    """The entries that a callback adds to a record. It cannot change those that are there."""
    found = {}
    for name, value in entries.items():
        is_array = isinstance(value, jax.Array | np.ndarray | np.generic) and not value.shape
        is_new = isinstance(name, str) and name not in record and name not in RESERVED_NAMES
        if is_new and isinstance(value := value.item() if is_array else value, numbers.Real):
            found[name] = float(value)
    return found


def _is_true(answer: Any) -> bool:
    """Whether a callback returned True itself, rather than, say, the count from `file.write`."""
    return getattr(answer, "dtype", type(answer)) in (bool, np.dtype(bool)) and bool(answer)
