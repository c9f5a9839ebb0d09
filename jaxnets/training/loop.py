"""The training loop."""

import dataclasses
import functools
import itertools
import numbers
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxnets._errors import InputError
from jaxnets.layers.base import Layer, Params, State
from jaxnets.training import step
from jaxnets.training.data import Arrays, Examples, count_steps, shuffled
from jaxnets.training.progress import Record, show_progress
from jaxnets.training.sparse import Selector

RECORDS = 100  # in the history of a short run; reading a loss back stalls the device
MOST_STEPS_A_RECORD = 50


@dataclasses.dataclass(frozen=True)
class Result:
    """`history` has a `step`, its `epoch`, and the mean `loss` since the record before."""

    params: Params = dataclasses.field(repr=False)
    state: State = dataclasses.field(repr=False)
    history: list[Record] = dataclasses.field(repr=False)


def check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, numbers.Integral) and count > 0):
            raise InputError(f"{name}: expected a positive integer, got {count!r}")


def fit(
    model: Layer,
    data: Any,
    *,
    loss: step.Loss,
    optimizer: Any,
    key: Array,
    epochs: int = 1,
    batch_size: int = 32,
    max_steps: int | None = None,
    params: Params | None = None,
    state: State | None = None,
    sparse: bool = True,
    progress: bool = True,
) -> Result:
    """Trains `model` on shuffled batches; returns `.params`, `.state` and `.history`.

    On CPU, the same key and data give the same result in every process.

    Args:
        model: Any layer.
        data: `(x, y)` or `(x, y, mask)`: arrays, or pytrees of them, with a row for each example.
        loss: `loss(outputs, y)`, for each example or for the batch; its mean is minimised.
        optimizer: An optax optimiser.
        key: For the initial parameters, the order of the examples, and dropout.
        epochs: Passes over the data.
        batch_size: Examples in a step; an epoch's last batch may have fewer.
        max_steps: Stop after this many steps.
        params: Start from these, which are left untouched, instead of `model.init`.
        state: Likewise, instead of `model.init_state()`.
        sparse: Where the model begins with an embedding, update only the rows that a batch reads.
            The others then get no momentum or weight decay in that step. Pass False for an
            optimiser that looks across rows or batches, such as LAMB, Adafactor or `MultiSteps`.
        progress: Show progress on standard error.
    """
    check_counts(epochs=epochs, batch_size=batch_size, max_steps=max_steps)
    examples = data if isinstance(data, Examples) else Arrays.of(data)
    if not len(examples):
        raise InputError("data: expected at least one example, got none")
    steps = count_steps(len(examples), epochs, batch_size, max_steps)
    every = min(-(-steps // RECORDS), MOST_STEPS_A_RECORD)
    history: list[Record] = []
    losses = []

    with show_progress(steps, progress) as show:
        start = jax.jit(functools.partial(step.start, model, optimizer))
        advance = jax.jit(functools.partial(step.step, model, loss, optimizer), donate_argnums=0)
        training = start(key, params, state)
        select = Selector(model)
        batches = itertools.islice(shuffled(examples, batch_size, epochs, key), steps)
        for number, (epoch, batch) in enumerate(batches, 1):
            training, value = advance(training, batch, select(batch) if sparse else [], key)
            losses.append(value)
            if number % every == 0 or number == steps:
                mean = float(np.mean(losses, dtype=np.float64))
                if not np.isfinite(mean):
                    raise FloatingPointError(
                        f"the loss became {mean} by step {number}; check the data for NaN and for "
                        "labels or ids out of range, or lower the learning rate"
                    )
                history.append({"step": number, "epoch": epoch, "loss": mean})
                show(history[-1])
                losses.clear()
    return Result(training.params, training.state, history)
