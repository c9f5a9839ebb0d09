"""The training loop."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxnets._errors import InputError, notice
from jaxnets._interrupts import interruptible
from jaxnets._io import PathLike
from jaxnets._trees import astype, has_float64, is_key, name_of, to_host
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._embedding import InnerIds, first_path
from jaxnets.layers._paths import Patterns
from jaxnets.training._checkpointing import Checkpointer, saved_fingerprint
from jaxnets.training._data import (
    Batch,
    Cursor,
    EmptyEpochError,
    Shuffled,
    Stream,
    as_examples,
    check_integers,
)
from jaxnets.training._metrics import Tally
from jaxnets.training._placement import Placement
from jaxnets.training._progress import Display, Record, show_progress
from jaxnets.training._run import FitConfig, Run, Start, check_counts
from jaxnets.training._scorer import Measure, asked_for
from jaxnets.training._sparse import updates_rows_alone
from jaxnets.training._step import Trainer, TrainState, check_arrays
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
        params: The trained parameters: those of the best epoch if there was validation, and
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


def fit(
    model: Layer,
    data: Any,
    *,
    loss: Measure,
    optimizer: Any,
    key: Array,
    epochs: int | None = None,
    batch_size: int = 32,
    max_steps: int | None = None,
    params: Params | None = None,
    state: State | None = None,
    opt_state: Any = None,
    start: Result | None = None,
    trainable: Patterns | None = None,
    weights: Any = None,
    ema: float | None = None,
    sparse: bool | None = None,
    precision: str | None = None,
    callbacks: Sequence[Callable[..., Any]] = (),
    progress: bool = True,
    validation: Any = None,
    metrics: Mapping[str, Measure] | None = None,
    patience: int | None = None,
    monitor: str | None = None,
    learning_rate: float | Callable[[Any], Any] | None = None,
    folder: PathLike | None = None,
    resume: bool = False,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    settings: Mapping[str, Any] | None = None,
    devices: Sequence[Any] | None = None,
) -> Result:
    """Trains `model` on shuffled batches; returns `.params`, `.state` and `.history`.

    On CPU, the same key, data and devices give the same result bit for bit, resumed or not.

    Args:
        model: Any layer.
        data: `(x, y)`, `(x, y, mask)` or a `Batch`: arrays `(examples, ...)`, or pytrees of them.
            Or a stream: a function that takes the epoch, from 0, and gives such batches.
        loss: A function `loss(outputs, y)` that gives `(batch, ...)` values or a scalar, whose mean
            is minimised. It is also passed any of `x`, `mask`, `params`, `state`, `step` and `key`
            that it names as a parameter with no default. Masked positions are left out.
            `jn.kernels.linear_cross_entropy` is fused with the model's head, and stores no logits.
        optimizer: An optax optimiser.
        key: The PRNG key for the initial parameters, the order of the examples, and dropout.
        epochs: Passes over the data. By default one, or as many as `max_steps` takes.
        batch_size: Examples in a step, over all devices; an epoch's last batch may have fewer.
            A stream makes its own batches.
        max_steps: How many steps to take, or with `epochs`, the most.
        params: Start from these, which are left untouched, instead of `model.init`. Float64 ones
            train in float64.
        state: Start from this state instead of `model.init_state()`.
        opt_state: Start from this optimiser state instead of `optimizer.init`.
        start: An earlier result, to go on from its last step for `epochs` more.
        trainable: Patterns over the paths of arrays, such as `"4/*"`. The others are frozen,
            and so are their layers' statistics. By default the adapters, if the model has any, and
            otherwise all. The scales of int8 weights train only if a pattern names them.
        weights: How much each example counts in the loss and metrics: an array `(examples,)` or
            `(examples, time)`, or a function from a batch's `y` to one. The objective is the
            weighted mean over all the data.
        ema: The decay of a moving average of the arrays, which is then validated and returned.
        sparse: Where the model begins with an embedding, update only the rows that a batch reads.
            The others then get no momentum or weight decay in that step. Off by default.
        precision: That of the model's matrix products and convolutions, forward and backward, as
            for `Predictor`. With `"bfloat16"`, all else stays float32. By default it is JAX's.
        callbacks: Functions that get each record of the history, and `params` and `state` if they
            name them. One that returns True stops the run.
        progress: Show progress on standard error, or in the notebook.
        validation: Like `data`, scored after each epoch and the last step. The best is returned.
        metrics: `{name: f(outputs, y)}`, each giving `(batch, ...)` values. By default
            `accuracy`, where `y` holds integers and the outputs have one more axis.
        patience: Stop after this many epochs without a better validation score.
        monitor: The validation score that picks the best epoch: `"loss"`, the name of a metric to
            raise, or `"-name"` for one to lower. By default it is `"accuracy"` if there is one,
            and otherwise `"loss"`.
        learning_rate: The number or schedule that `optimizer` uses, to show and to record.
        folder: Where to write `checkpoint.safetensors` and `metrics.jsonl`. Ctrl-C and SIGTERM
            then save before they raise `KeyboardInterrupt`.
        resume: Go on from the checkpoint in `folder`, if there is one. `epochs` and `max_steps`
            may have grown.
        checkpoint_seconds: The time between checkpoints. A run that ends sooner writes none.
        settings: Further settings of your own, as JSON, that a resumed run must match.
        devices: The devices that share each batch. By default, all devices of all processes.
    """
    check_counts(epochs=epochs, batch_size=batch_size, max_steps=max_steps, patience=patience)
    origin = _origin(start, params, state, opt_state)
    check_arrays(params=params, state=state, opt_state=opt_state)
    # A resumed run keeps the settings that it began with.
    resolved = (saved_fingerprint(folder) if resume and folder is not None else {}) or {
        "sparse": False,
        "float64": has_float64(origin.params),
        "full_batches": _has_batch_norm(model, origin.state),
    }
    float64, full_batches = resolved["float64"], resolved["full_batches"]
    if float64:
        origin = origin._replace(state=astype(origin.state or model.init_state(), np.float64))

    array = None if callable(weights) or callable(data) else weights
    options: Any = {"metrics": metrics, "trainable": trainable, "ema": ema, "precision": precision}
    options["weights"] = weights if array is None else None
    config = FitConfig(
        trainer=Trainer(model, loss=loss, optimizer=optimizer, **options),
        data=Stream("data", data, origin.epoch, full_batches)
        if callable(data)
        else Shuffled(as_examples("data", data, array), batch_size, key, full_batches),
        validation=_held_out(validation, batch_size),
        learning_rate=learning_rate,
        key=key,
        epochs=epochs or (None if max_steps else 1),
        batch_size=batch_size,
        max_steps=max_steps,
        patience=patience,
        monitor=monitor,
        start=origin,
        sparse=resolved["sparse"] if sparse is None else sparse,
        full_batches=full_batches,
        float64=float64,
        settings=settings or {},
    )
    listeners = [callbacks] if callable(callbacks) else list(callbacks)
    return run_loop(config, folder, resume, progress, listeners, checkpoint_seconds, devices)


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
    with jax.enable_x64(config.float64 or jax.enable_x64.value):
        placement = Placement(devices, config.data, config.batch_size, progress)
        checkpointer = Checkpointer(folder, checkpoint_seconds, config, placement)
        with checkpointer.running(resume) as saved:
            done, shown = saved.step if saved else config.start.step, progress and placement.writes
            with show_progress(config.steps or 0, done, shown) as display:
                run = Loop(config, saved, placement, checkpointer, display, callbacks).train()
        last = placement.release(run.training)
        kept = placement.release(run.best[2:]) if run.best else config.trainer.for_inference(last)
    (params, state), last = jax.tree.map(_outside_x64, (kept, last))
    step = run.best.step if run.best else run.step
    return Result(params, state, run.history, step, last, run.best_outputs)


def _origin(result: Result | Start | None, *arrays: Any) -> Start:
    if result is None:
        return Start(*arrays)
    if isinstance(result, Start):
        return result
    if not isinstance(result, Result):
        raise TypeError(f"start: expected what fit returned, got {type(result).__name__}")
    if any(tree is not None for tree in arrays):
        raise InputError("start has params, state and opt_state of its own; leave those out")
    last: TrainState = result.last
    arrays = last.params, last.state, last.opt_state, last.average
    return Start(*arrays, result.history, weighing=last.weighing)


def _has_batch_norm(model: Layer, state: State | None) -> bool:
    """Whether the model has a batch norm, whose statistics a short last batch would make noisy.

    It looks for a running variance in the state, which also finds one inside a user's layer.
    """
    state = jax.eval_shape(model.init_state) if state is None else state
    names = (name_of(path[-1:]) for path, _ in jax.tree.leaves_with_path(state))
    return not {"variance", "var"}.isdisjoint(names)  # our name, and Flax's


def _held_out(data: Any, batch_size: int) -> Shuffled | Stream | None:
    if callable(data):
        return Stream("validation", data, 0)
    return None if data is None else Shuffled(as_examples("validation", data), batch_size, None)


def _outside_x64(leaf: Any) -> Any:
    """Moves a 64-bit array to NumPy if JAX's 64-bit mode is off, since JAX would truncate it."""
    fits = is_key(leaf) or jax.dtypes.canonicalize_dtype(leaf.dtype) == leaf.dtype
    return leaf if fits else np.array(leaf)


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
        self._config, self._placement = config, placement
        self._checkpointer, self._display = checkpointer, display
        self._callbacks = [
            (f, asked_for("callbacks", f, 1, ("params", "state"))) for f in callbacks
        ]
        self._trainer, start = config.trainer, config.start
        self._key, self._ids = placement.replicate(config.key), InnerIds(self._trainer._model)
        self._find_ids = placement.jit(self._ids.find)
        examples = getattr(config.validation, "examples", None)
        kept = 2 if getattr(examples, "keeps_outputs", False) else 1
        # A closure over `self` would be a cycle, which keeps the data in memory after the run.
        evaluate = self._trainer._evaluate
        self._evaluate = placement.jit(lambda *given: evaluate(*given)[:kept])
        if saved:
            self._run, saved.training = saved, placement.replicate(saved.training)
        else:
            if self._trainer._prepares_on_host:
                first = placement.replicate(config.begin(config.key, *start[:4]))
            else:
                first = placement.jit(config.begin)(*placement.given((config.key, *start[:4])))
            self._run = Run(first, start.step, (start.epoch, 0))
            if start.state is None:
                self._trainer._freezer.check_initial_statistics(first.params, first.state)
        earlier = self._run.training.weighing if saved else start.weighing
        self._run.training = self._run.training._replace(weighing=self._weighing(earlier))
        self._sparse = config.sparse and (config.is_recipe or self._can_be_sparse())
        if config.validation:
            self._monitored, self._sign = self._choose_monitor(config.validation.first())
            if (best := self._run.best) and math.isnan(best.merit):
                arrays = TrainState(best.params, best.state, (), self._run.training.step)
                means, _ = self._score(placement.replicate(arrays), config.validation)
                self._run.best = best._replace(merit=self._sign * means[self._monitored])

    def train(self) -> Run:
        config, run, placement = self._config, self._run, self._placement
        advance = placement.jit(self._trainer._same_step, donate_argnums=0)
        cursor, select = Cursor(config.data, *run.position), self._trainer._selector(run.capacities)
        # A stream's length is not known, so its history at least marks each epoch.
        marks_epochs = config.validation is not None or isinstance(config.data, Stream)

        while True:
            # This comes first because a run may have been saved in the middle of validation.
            pauses = run.step == config.steps or cursor.ends_epoch()
            epochs_left = config.start.epoch + (config.epochs or math.inf) - 1 - cursor.epoch
            ends = run.step == config.steps or (pauses and not epochs_left)
            self._display.advance(run.step, run.step if ends else self._total(cursor, epochs_left))
            is_due = ends or run.step % config.steps_per_record == 0 or (pauses and marks_epochs)
            if run.tally and is_due:
                ends |= self._record(cursor.epoch + 1, validates=pauses)
            if ends or run.stale == config.patience:
                break
            self._checkpointer.maybe_save(run)

            try:
                batch = cursor.take()
            except EmptyEpochError:
                if config.epochs:
                    raise
                if placement.writes:
                    notice(f"The data ran out at step {run.step}, before max_steps.")
                break
            rows = placement.split_selections(select(batch), batch) if self._sparse else []
            placed = self._placed(batch, checked=self._sparse)
            run.training, scores = advance(run.training, placed, rows, self._key)
            run.step, run.position = run.step + 1, (cursor.epoch, cursor.taken)
            run.tally.add(scores)

        run.check_finite()
        self._checkpointer.maybe_save(run, last=True)
        return run

    def _total(self, cursor: Cursor, epochs_left: float) -> int:
        """The step at which the run is likely to end, or 0 if nothing tells."""
        length, limit = self._config.data.length, self._config.steps
        if not length:
            return limit or 0
        total = self._run.step + max(length - cursor.taken, 0) + epochs_left * length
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
        in_dtype = (
            functools.partial(astype, dtype=np.float64) if self._config.float64 else Batch._make
        )

        def weigh(training: TrainState, first: Batch, key: Array, block: Batch) -> Any:
            def of_batch(part: Batch) -> Any:
                batch = in_dtype([b if a is None else a for a, b in zip(part, first, strict=True)])
                losses, *_ = trainer._forward(*training[:2], training.step, Batch(*batch), key)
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
        if updates_rows_alone(trainer._optimizer, trained, training.opt_state, table):
            return True
        if self._placement.writes:
            notice("This optimiser looks across rows or steps, so it updates the whole table.")
        return False

    def _placed(self, batch: Batch, checked: bool = False) -> Batch:
        """Puts the batch on the devices. Ids out of range raise here; a step would give NaN."""
        if not checked:
            self._trainer._model._lookups(batch.x, batch.mask)
        if self._config.float64:
            batch = astype(batch, np.float64)
        check_integers(batch)
        batch, training = self._placement.split(batch), self._run.training
        if self._ids:
            inputs = batch.x, batch.mask, self._trainer._extra(batch)
            self._ids.check(self._find_ids(training.params, training.state, *inputs))
        return batch

    def _record(self, epoch: int, validates: bool) -> bool:
        """Adds a record to the history, and says whether a callback has asked to stop."""
        run, validation = self._run, self._config.validation
        record = {"step": run.step, "epoch": epoch, **run.scores(), **self._config.rate(run.step)}
        if validates and validation:
            record |= self._validate(validation)
        with self._placement.together():
            answers = [f(dict(record), **self._arrays(names)) for f, names in self._callbacks]
        run.record(record)
        self._display.record(record | run.timings[-1])
        return bool(self._placement.all_max(any(map(_is_true, answers)))[0])

    def _arrays(self, names: Sequence[str]) -> dict[str, Any]:
        """Copies of the arrays that a callback names, since the next step reuses the memory."""
        if not names:
            return {}
        params, state = self._trainer.for_inference(self._run.training)
        return {name: to_host({"params": params, "state": state}[name]) for name in names}

    def _choose_monitor(self, batch: Batch) -> tuple[str, int]:
        """Returns the name of the score to monitor, and 1 if higher is better or else -1.

        It traces the evaluation, which shows a mistake in the data before an epoch is spent.
        """
        arguments = self._run.training, self._placed(batch), self._key
        names = jax.eval_shape(self._evaluate, *arguments)[0].names
        monitor = self._config.monitor or ("accuracy" if "accuracy" in names else "loss")
        if monitor.removeprefix("-") not in names:
            raise InputError(f"monitor: expected one of {', '.join(names)}, got {monitor!r}")
        return monitor.removeprefix("-"), -1 if monitor == "loss" or monitor[0] == "-" else 1

    def _validate(self, data: Shuffled | Stream) -> Record:
        run = self._run
        self._checkpointer.maybe_save(run)
        means, outputs = self._score(run.training, data, lambda: self._checkpointer.maybe_save(run))
        run.keep_if_best(self._sign * means[self._monitored], self._trainer)
        run.best_outputs = run.best_outputs if run.stale else outputs
        return {f"validation_{name}": mean for name, mean in means.items()}

    def _score(
        self, training: TrainState, data: Shuffled | Stream, between: Callable[[], Any] = bool
    ) -> tuple[Record, list[Any]]:
        """Returns the means over `data`, and any outputs to keep. `between` follows each batch."""
        run, tally, outputs = self._run, Tally(), []
        for batch in data.epoch(0):
            scores, *kept = self._evaluate(training, self._placed(batch), self._key)
            tally.add(scores)
            outputs += [(own, batch.y, batch.weights) for own in kept]
            between()
        means = tally.means()
        if not math.isfinite(means["loss"]):
            run.check_finite()
            tally.check_labels("validation data")
            raise FloatingPointError(
                f"the validation loss is {means['loss']} at step {run.step}; check the validation "
                "data for NaN and for labels or ids out of range, or lower the learning rate"
            )
        return means, outputs


def _is_true(answer: Any) -> bool:
    """Whether a callback returned True itself, rather than, say, the count from `file.write`."""
    return getattr(answer, "dtype", type(answer)) in (bool, np.dtype(bool)) and bool(answer)
