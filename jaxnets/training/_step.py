"""One step of training, as a pure function."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxnets.layers._base import Layer, Params, State
from jaxnets.training._data import Batch
from jaxnets.training._metrics import Scorer, Scores
from jaxnets.training._sparse import Selection


class TrainState(NamedTuple):
    """Everything that a step changes."""

    params: Params
    state: State
    optimizer: Any
    step: Array


def start(model: Layer, optimizer: Any, key: Array, params: Any, state: Any) -> TrainState:
    """The state before the first step. `params` and `state` may be None, for new ones."""
    params = model.init(jax.random.fold_in(key, 0)) if params is None else params
    state = model.init_state() if state is None else state
    return TrainState(params, state, optimizer.init(params), jnp.zeros((), jnp.int32))


def step(
    model: Layer,
    scorer: Scorer,
    optimizer: Any,
    training: TrainState,
    batch: Batch,
    selections: list[Selection],
    key: Array,
) -> tuple[TrainState, Scores]:
    """The next state, and the batch's scores."""
    import optax

    whole = part = training.params, training.optimizer
    for selection in selections:
        part = selection.gather(part)

    def objective(params: Params) -> tuple[Array, tuple[Any, State]]:
        for selection in selections:
            params = selection.as_table(params)
        own = jax.random.fold_in(key, training.step + 1)
        y, state = model.apply_train(
            params, batch.x, key=own, mask=batch.mask, state=training.state
        )
        return scorer.mean_loss(y, batch), (y, state)

    params, optimizer_state = part
    (loss, (y, state)), gradients = jax.value_and_grad(objective, has_aux=True)(params)
    try:
        with jax.numpy_dtype_promotion("standard"):  # optax's Adam fails under strict promotion
            updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
    except (TypeError, ValueError) as error:
        if selections:
            error.add_note("If this optimiser needs the whole embedding table, pass sparse=False.")
        raise
    part = optax.apply_updates(params, updates), optimizer_state
    for selection in selections:
        part = selection.scatter(part, whole)
    after = TrainState(part[0], state, part[1], training.step + 1)
    return after, scorer.scores(model, loss, y, batch)


def evaluate(model: Layer, scorer: Scorer, params: Params, state: State, batch: Batch) -> Scores:
    """The batch's scores at inference."""
    y = model.apply(params, batch.x, mask=batch.mask, state=state)
    return scorer.scores(model, scorer.mean_loss(y, batch), y, batch)
