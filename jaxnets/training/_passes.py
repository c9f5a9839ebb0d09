"""A model's passes over one batch, in training and at inference, with their losses."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets._transforms.layout import Layout
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._pass import collect_losses, in_pass, rewritten
from jaxnets.layers._run import check_keywords
from jaxnets.training._data import Batch, count_rows
from jaxnets.training._freezing import Freezer, restore_frozen
from jaxnets.training._metrics import Scores
from jaxnets.training._scorer import Measured, Scorer
from jaxnets_kernels import with_precision

_LOSS_KEY = np.uint32(2**32 - 1)  # folded into a step's key; no layer folds in this number


class Evaluation(NamedTuple):
    """A batch's scores, the model's outputs, and how much each example or position counts."""

    scores: Scores
    outputs: Any
    weights: Array


class Passes:
    def __init__(
        self,
        model: Layer,
        scorer: Scorer,
        freezer: Freezer,
        precision: str | None,
        layout: Layout | None,
    ) -> None:
        self._model, self._scorer, self._freezer = model, scorer, freezer
        self._precision, self._layout = precision, layout

    def train(
        self, params: Params, state: State, step: Array, batch: Batch, key: Array
    ) -> tuple[Measured, Any, State]:
        """A pass in training mode. Returns the losses, the outputs and the new state."""
        apply = functools.partial(self._scorer.front.apply_train, mask=batch.mask, state=state)
        (outputs, new), added = self._pass(
            lambda: apply(params, batch.x, key=key, **self.keywords(batch)), batch
        )
        new = restore_frozen(state, new)
        loss = self._scorer.loss(outputs, batch, self.context(params, new, step, key), added)
        return loss, outputs, new

    def evaluate(
        self, params: Params, state: State, step: Array, batch: Batch, key: Array
    ) -> Evaluation:
        apply = functools.partial(self._scorer.front.apply, mask=batch.mask, state=state)
        outputs, added = self._pass(lambda: apply(params, batch.x, **self.keywords(batch)), batch)
        if self._scorer.asks_for("state"):
            state = self._state_left_by(params, state, batch, key)
        context = self.context(params, state, step, key)
        loss = self._scorer.loss(outputs, batch, context, added)
        scores = self._scorer.scores(loss, outputs, batch, context)
        weights = self._scorer.weights_of_outputs(batch, loss.positions)
        return Evaluation(scores, self._scorer.of_model(outputs, context), weights)

    def keywords(self, batch: Batch) -> Mapping[str, Any]:
        if batch.keywords:
            check_keywords(self._model, batch.keywords)
        return batch.keywords or {}

    def context(self, params: Params, state: State, step: Array, key: Array) -> dict[str, Any]:
        own = jax.random.fold_in(key, _LOSS_KEY) if self._scorer.asks_for("key") else None
        return {"params": params, "state": state, "step": step, "key": own}

    def _state_left_by(self, params: Params, state: State, batch: Batch, key: Array) -> State:
        """The state with what a user's layers leave in it for this batch, such as a loss.

        Only `apply_train` gives it. The built-in layers run as at inference, and learn nothing.
        """
        if not state or self._model._is_all_built_in:
            return state
        with in_pass(trains=lambda layer: not layer._is_all_built_in):
            marked = self._freezer.mark(params, state)
            return self.train(params, marked, jnp.zeros((), jnp.int32), batch, key)[2]

    def _pass(self, apply: Callable[[], Any], batch: Batch) -> tuple[Any, list[Array]]:
        """Runs the model in the trainer's precision, which the loss and optimiser do not share.

        Returns its result, and the losses that its layers added.
        """
        layout = self._layout
        with layout.tracing(count_rows(batch)) if layout else contextlib.nullcontext():
            return rewritten(lambda: with_precision(self._precision, collect_losses(apply)))
