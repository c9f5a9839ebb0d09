"""The `bag` model's training step: its loss, its optimiser, and their fused form for a CPU."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnets._devices import choose_devices, runs_native_kernels
from jaxnets.layers._base import Layer
from jaxnets.text._tasks import Labelling, OneLabel, Score, SeveralLabels, Task
from jaxnets.training._data import Batch
from jaxnets.training._metrics import Scores
from jaxnets.training._state import TrainState
from jaxnets.training._step import Trainer
from jaxnets_kernels import Bags, Learnt, Settings, bag_step

# The hinge loss pushes the logits of a text's classes above ABOVE, and all others below BELOW.
# HINGES is the weight of that loss.
ABOVE, BELOW, HINGES = 4.0, -2.4, 0.25


class StepCount(NamedTuple):
    count: Any  # the steps taken; checkpoints store it under this name, which is optax's


@dataclasses.dataclass(frozen=True)
class RowAdagrad:
    """Adagrad with one accumulator for each row, and a rate that falls from `peak` to 0.

    An accumulator for each class would magnify the classes that a feature occurs with by chance.
    The class follows optax's protocol, but spares a short run the time that optax takes to import.
    """

    peak: float
    steps: int
    start: float  # the accumulators' initial value

    def init(self, params: Any) -> Any:
        sums = jax.tree.map(lambda a: np.full((*a.shape[:-1], 1), self.start, a.dtype), params)
        return sums, StepCount(np.zeros((), np.int32))

    def update(self, gradients: Any, state: Any, params: Any = None) -> Any:
        sums, clock = state
        sums = jax.tree.map(lambda s, g: s + (g * g).sum(-1, keepdims=True), sums, gradients)
        rate = self.peak * (1 - clock.count.astype(np.float32) / self.steps).clip(0)
        updates = jax.tree.map(lambda g, s: -rate * g * lax.rsqrt(s), gradients, sums)
        return updates, (sums, StepCount(clock.count + 1))


def margin_loss(task: Task) -> Callable[[Array, Array], Array]:
    """Returns an SVM's squared hinge loss, which learns rare classes as quickly as the others.

    Where classes exclude each other, cross-entropy is added to make them compete. A score keeps its
    own loss.
    """
    if not isinstance(task, Labelling):
        return task.loss

    def loss(logits: Array, y: Array) -> Array:
        has = task.indicators(y, logits.shape[-1])
        hinges = jnp.maximum(jnp.where(has, ABOVE - logits, logits - BELOW), 0) ** 2
        if isinstance(task, SeveralLabels):
            return HINGES * task.total(hinges, has)
        return task.loss(logits, y) + HINGES * jnp.sum(hinges, -1)

    return loss


def new_trainer(model: Layer, task: Task, optimizer: RowAdagrad) -> Trainer:
    if runs_native_kernels(choose_devices(None, local=False)):
        return FusedTrainer(model, task, optimizer)
    return Trainer(model, loss=margin_loss(task), optimizer=optimizer, metrics={})


class FusedTrainer(Trainer):
    """Takes the same steps as `Trainer` with row-sparse updates, each in a single op."""

    _prepares_on_host = True

    def __init__(self, model: Layer, task: Task, optimizer: RowAdagrad) -> None:
        super().__init__(model, loss=margin_loss(task), optimizer=optimizer, metrics={})
        exclusive, self._class_weights = isinstance(task, OneLabel), task.class_weights
        rate = optimizer.peak, optimizer.steps
        self._settings = Settings(ABOVE, BELOW, HINGES, exclusive, *rate, isinstance(task, Score))

    def _first_state(self, key: Array, params: Any, state: Any, opt_state: Any) -> TrainState:
        step: Any = np.zeros((), np.int32)
        return TrainState(params, state, self._optimizer.init(params), step)

    def _selector(self, capacities: dict[str, int]) -> Any:
        return lambda batch: []  # the kernel finds the rows

    def _step(
        self, before: TrainState, batch: Batch, selections: Sequence[Any], key: Array
    ) -> tuple[TrainState, Scores]:
        params, (sums, clock) = before.params, before.opt_state
        bias, idf = params["1"]["bias"], before.state["0"]["idf"]
        learnt = (bias, sums["1"]["bias"], clock.count)
        class_weights = self._class_weights and np.array([self._class_weights], np.float32)
        bags = Bags(
            _column(idf),
            batch.x.ids,
            _column(batch.x.owners),
            _column(batch.y),
            _column(batch.weights),
            class_weights,
        )
        rows = (array.reshape(1, -1) for array in learnt)
        new, scores = bag_step(
            Learnt(params["0"]["table"], sums["0"]["table"], *rows), bags, self._settings
        )

        params = {"0": {"table": new.table}, "1": {"bias": new.bias.ravel()}}
        sums = {"0": {"table": new.accumulators}, "1": {"bias": new.bias_accumulator.ravel()}}
        step = new.clock.reshape(())
        after = TrainState(params, before.state, (sums, StepCount(step)), step)
        return after, Scores(scores.ravel(), ("loss",))


def _column(array: Array) -> Array:
    return array.reshape(len(array), -1)
