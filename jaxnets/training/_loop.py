"""The training loop."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxnets._errors import InputError
from jaxnets._files import PathLike
from jaxnets.layers._base import Layer, Params, State
from jaxnets.training._checkpointing import Checkpointer
from jaxnets.training._data import Examples, as_examples, shuffled
from jaxnets.training._metrics import Measure, Scorer, Tally
from jaxnets.training._placement import Placement
from jaxnets.training._progress import Display, Record, show_progress
from jaxnets.training._run import FitConfig, Run
from jaxnets.training._sparse import Selector
from jaxnets.training._step import evaluate, start, step


@dataclasses.dataclass(frozen=True)
class Result:
    """What `fit` returns.

    Attributes:
        params: Shaped like `model.init`'s. With validation the best epoch's, and else the last.
        state: Likewise, shaped like `model.init_state()`.
        history: A list of dicts of numbers: a `step`, its `epoch`, and the mean `loss` and metrics
            since the dict before. Where known, also `learning_rate`, `validation_loss` and so on.
        step: The step after which `params` and `state` were taken.
    """

    params: Params = dataclasses.field(repr=False)
    state: State = dataclasses.field(repr=False)
    history: list[Record] = dataclasses.field(repr=False)
    step: int


def fit(
    model: Layer,
    data: Any,
    *,
    loss: Measure,
    optimizer: Any,
    key: Array,
    epochs: int = 1,
    batch_size: int = 32,
    max_steps: int | None = None,
    params: Params | None = None,
    state: State | None = None,
    sparse: bool = True,
    progress: bool = True,
    validation: Any = None,
    metrics: Mapping[str, Measure] | None = None,
    patience: int | None = None,
    monitor: str | None = None,
    learning_rate: float | Callable[[Any], Any] | None = None,
    folder: PathLike | None = None,
    resume: bool = False,
    checkpoint_seconds: float = 60,
    settings: Mapping[str, Any] | None = None,
    devices: Sequence[Any] | None = None,
) -> Result:
    """Trains `model` on shuffled batches; returns `.params`, `.state` and `.history`.

    On CPU, the same key, data and devices give the same result bit for bit, resumed or not.

    Args:
        model: Any layer.
        data: `(x, y)` or `(x, y, mask)`: arrays `(examples, ...)`, or pytrees of them.
        loss: `loss(outputs, y)`, `(batch, ...)` or a scalar; its mean is minimised.
        optimizer: An optax optimiser.
        key: For the initial parameters, the order of the examples, and dropout.
        epochs: Passes over the data.
        batch_size: Examples in a step, over all devices; an epoch's last batch may have fewer.
        max_steps: Stop after this many steps.
        params: Start from these, which are left untouched, instead of `model.init`.
        state: Likewise, instead of `model.init_state()`.
        sparse: Where the model begins with an embedding, update only the rows that a batch reads.
            The others then get no momentum or weight decay in that step. Pass False for an
            optimiser that looks across rows or batches, such as LAMB, Adafactor or `MultiSteps`.
        progress: Show progress on standard error, or in the notebook.
        validation: Like `data`, scored after each epoch and the last step. The best is returned.
        metrics: `{name: f(outputs, y)}`, each giving `(batch, ...)` values. By default
            `accuracy`, where `y` holds integers and the outputs have one more axis.
        patience: Stop after this many epochs without a better validation score.
        monitor: That score: `"loss"`, a metric to raise, or `"-name"` for one to lower. By default
            `"accuracy"` if there is one, and otherwise `"loss"`.
        learning_rate: The number or schedule that `optimizer` uses, to show and to record.
        folder: Where to write `checkpoint.safetensors` and `metrics.jsonl`. Ctrl-C and SIGTERM
            then save before they raise `KeyboardInterrupt`.
        resume: Go on from the checkpoint in `folder`, if there is one.
        checkpoint_seconds: The time between checkpoints. A run that ends sooner writes none.
        settings: Any more JSON that a resumed run must match.
        devices: Those that share each batch; by default all, of all processes.
    """
    config = FitConfig(
        model=model,
        data=as_examples("data", data),
        validation=None if validation is None else as_examples("validation", validation),
        scorer=Scorer(loss, metrics),
        optimizer=optimizer,
        learning_rate=learning_rate,
        key=key,
        epochs=epochs,
        batch_size=batch_size,
        max_steps=max_steps,
        patience=patience,
        monitor=monitor,
        params=params,
        state=state,
        sparse=sparse,
        settings=settings or {},
    )
    placement = Placement(devices, config.data, batch_size, progress)
    checkpointer = Checkpointer(folder, checkpoint_seconds, config, placement)
    with checkpointer.running(resume) as run:
        done, shown = run.step if run else 0, progress and placement.writes
        with show_progress(config.steps, done, shown) as display:
            if run:
                run.training = placement.replicate(run.training)
            else:
                begin = placement.jit(functools.partial(start, model, optimizer))
                run = Run(begin(*placement.given((key, params, state))))
            _train(config, run, placement, checkpointer, display)
    kept = run.best or run.training
    arrays = placement.release((kept.params, kept.state))
    return Result(arrays[0], arrays[1], run.history, run.best.step if run.best else run.step)


def _train(
    config: FitConfig, run: Run, placement: Placement, checkpointer: Checkpointer, display: Display
) -> None:
    one_step = functools.partial(step, config.model, config.scorer, config.optimizer)
    advance, key = placement.jit(one_step, donate_argnums=0), placement.replicate(config.key)
    validate = Validator(config, config.validation, placement, run) if config.validation else None
    batches = shuffled(config.data, config.batch_size, config.key, run.step)
    select = Selector(config.model, run.capacities)

    while True:
        # This comes first because a run may have been saved in the middle of validation.
        if run.tally and config.records_after(run.step):
            record = {"step": run.step, "epoch": config.epoch(run.step), **run.scores()}
            record |= config.rate(run.step)
            if validate and config.validates_after(run.step):
                record |= validate(run, checkpointer.maybe_save)
            run.record(record)
            display.record(record | run.timings[-1])
        if run.step == config.steps or run.stale == config.patience:
            break
        checkpointer.maybe_save(run)

        batch = next(batches)
        rows = placement.split_selections(select(batch) if config.sparse else [], batch)
        run.training, scores = advance(run.training, placement.split(batch), rows, key)
        run.step += 1
        run.tally.add(scores)
        display.advance(run.step)

    run.check_finite()
    checkpointer.maybe_save(run, last=True)


class Validator:
    def __init__(self, config: FitConfig, data: Examples, placement: Placement, run: Run) -> None:
        self._data, self._size, self._placement = data, config.batch_size, placement
        self._order = data.order(np.random.default_rng(0), self._size)
        self._evaluate = placement.jit(functools.partial(evaluate, config.model, config.scorer))
        # Tracing now shows a mistake in the data or in `monitor` before an epoch is spent.
        batch = placement.split(data.batch(self._order[0], self._size))
        names = jax.eval_shape(self._evaluate, run.training.params, run.training.state, batch).names
        monitor = config.monitor or ("accuracy" if "accuracy" in names else "loss")
        self._monitored = monitor.removeprefix("-")
        self._sign = -1 if monitor == "loss" or monitor.startswith("-") else 1
        if self._monitored not in names:
            raise InputError(f"monitor: expected one of {', '.join(names)}, got {monitor!r}")

    def __call__(self, run: Run, maybe_save: Callable[[Run], None]) -> Record:
        """The validation scores, as part of a record. `maybe_save` is called before each batch."""
        tally = Tally()
        for rows in self._order:
            maybe_save(run)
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
