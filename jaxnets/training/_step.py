"""One step of training, as a pure function."""

import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets._errors import InputError
from jaxnets._trees import name_of
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._paths import Globs, Patterns
from jaxnets.layers._run import check_keywords
from jaxnets.training import _optimizers
from jaxnets.training._data import Batch, as_batch
from jaxnets.training._metrics import Measure, Scorer, Scores
from jaxnets.training._sparse import Selection, Selector
from jaxnets_kernels._maths import widen

_LOSS_KEY = np.uint32(2**32 - 1)  # folded into a step's key; no layer folds in this number


class TrainState(NamedTuple):
    """Everything that a step changes.

    Attributes:
        params: The parameters, shaped like those of `model.init`.
        state: The running statistics, shaped like `model.init_state()`.
        opt_state: The optimiser's state, which has None in place of each frozen array.
        step: The number of steps taken.
        average: With `ema`, the moving average of each trained array and statistic, by its path.
    """

    params: Params
    state: State
    opt_state: Any
    step: Array
    average: dict[str, Array] | None = None


class Trainer:
    """The training step that `fit` uses, for a loop of your own. Its arguments are as in `fit`.

    Its methods are pure, so wrap them in `jax.jit`, and in `jax.vmap` for an ensemble.

    >>> import jaxnets as jn, optax
    >>> trainer = Trainer(jn.Dense(3, 1), loss=optax.squared_error, optimizer=optax.sgd(0.1))
    >>> key, batch = jax.random.key(0), (jnp.ones((8, 3)), jnp.zeros((8, 1)))
    >>> train_state, scores = jax.jit(trainer.step)(trainer.init(key), batch, key)
    >>> int(train_state.step), list(scores)
    (1, ['loss'])
    """

    _prepares_on_host = False  # whether `init` needs no compiling

    def __init__(
        self,
        model: Layer,
        *,
        loss: Measure,
        optimizer: Any,
        metrics: Mapping[str, Measure] | None = None,
        weights: Callable[[Any], Any] | None = None,
        trainable: Patterns | None = None,
        ema: float | None = None,
    ) -> None:
        if ema is not None and not (isinstance(ema, numbers.Real) and 0 < ema < 1):
            raise InputError(f"ema: expected a decay between 0 and 1, such as 0.999, got {ema!r}")
        self._model, self._ema = model, None if ema is None else float(ema)
        self._optimizer = _optimizers.on_plain_params(optimizer)
        self._scorer = Scorer(model, loss, metrics, weights)
        self._trainable = None if trainable is None else Globs("trainable", trainable)

    def init(
        self,
        key: Array,
        params: Params | None = None,
        state: State | None = None,
        opt_state: Any = None,
    ) -> TrainState:
        """Returns the state before the first step, with new arrays for those that are not given."""
        params = self._model.init(jax.random.fold_in(key, 0)) if params is None else params
        state = self._model.init_state() if state is None else state
        trained = self._trained(params)
        fresh = self._optimizer.init(trained)
        if opt_state is not None and _shapes(opt_state) != _shapes(fresh):
            raise InputError(
                "opt_state: it is of another optimiser, model or choice of trainable arrays; "
                "to change those, pass only params and state"
            )
        average = jax.tree.map(widen, _floats(trained, state)) if self._ema else None
        opt_state = fresh if opt_state is None else opt_state
        return TrainState(params, state, opt_state, jnp.zeros((), jnp.int32), average)

    def step(
        self, train_state: TrainState, batch: Any, key: Array
    ) -> tuple[TrainState, dict[str, Array]]:
        """Takes one step, and returns the next state and the batch's mean `loss` and metrics.

        `batch` is `(x, y)`, `(x, y, mask)` or a `Batch`. The step's number is folded into `key`, so
        one key serves a whole run.
        """
        after, scores = self._step(train_state, as_batch("batch", batch), [], key)
        return after, scores.means()

    def evaluate(self, train_state: TrainState, batch: Any, key: Array) -> dict[str, Array]:
        """Returns the batch's mean `loss` and metrics at inference. `key` is for the loss alone."""
        return self._evaluate(train_state, as_batch("batch", batch), key)[0].means()

    def for_inference(self, train_state: TrainState) -> tuple[Params, State]:
        """Returns the parameters and state to predict with. With `ema`, these are the averages."""
        params, state, opt_state, _, average = train_state
        if isinstance(opt_state, _optimizers.WithSlowWeights):
            params = _filled(opt_state.slow, params)

        def averaged(path: Any, leaf: Array) -> Array:
            name = name_of(path, "/")
            return average[name].astype(leaf.dtype) if average and name in average else leaf

        arrays = jax.tree.map_with_path(averaged, {"params": params, "state": state})
        return arrays["params"], arrays["state"]

    def _selector(self, capacities: dict[str, int]) -> Callable[[Batch], list[Selection]]:
        return Selector(self._model, capacities)

    @functools.cached_property
    def _same_step(self) -> Callable[..., Any]:
        """`_step` as one bound method, so that `jit`'s cache finds it again in a later run."""
        return self._step

    def _step(
        self, before: TrainState, batch: Batch, selections: Sequence[Selection], key: Array
    ) -> tuple[TrainState, Scores]:
        """With `selections`, it differentiates and updates only those rows of their tables."""
        import optax

        key = jax.random.fold_in(key, before.step + 1)
        full = part = self._trained(before.params), before.opt_state
        selections = [selection for selection in selections if selection.is_in(full[0])]
        for selection in selections:
            part = selection.gather(part)

        def objective(trained: Params, batch: Batch = batch, key: Array = key) -> tuple[Array, Any]:
            params = _filled(trained, before.params)
            for selection in selections:
                params = selection.as_table(params)
            outputs, state = self._scorer.front.apply_train(
                params, batch.x, key=key, mask=batch.mask, state=before.state, **self._extra(batch)
            )
            context = self._context(params, state, before.step, key)
            loss, weight = self._scorer.loss(outputs, batch, context)
            return loss, (outputs, state, weight)

        trained, opt_state = part
        try:
            (loss, found), gradients = jax.value_and_grad(objective, has_aux=True)(trained)
            if _optimizers.needs_each_gradient(opt_state):
                singles = jax.tree.map(lambda array: array[:, None], batch)
                keys = jax.random.split(key, len(jax.tree.leaves(batch)[0]))
                each = jax.vmap(jax.grad(objective, has_aux=True), (None, 0, 0))
                gradients, _ = each(trained, singles, keys)
            gradients = jax.tree.map(jnp.conj, gradients)  # optax's convention for complex ones
            extras = _extras(lambda params: objective(params)[0], loss, gradients)
            updates, opt_state = _optimizers.update(
                self._optimizer, gradients, opt_state, trained, extras
            )
        except (AttributeError, TypeError, ValueError) as error:
            if selections:
                error.add_note("If this needs the whole embedding table, pass sparse=False.")
            raise
        part = optax.apply_updates(trained, updates), opt_state
        for selection in selections:
            part = selection.scatter(part, full)

        (trained, opt_state), (outputs, state, weight), step = part, found, before.step + 1
        average = before.average and self._averaged(before.average, _floats(trained, state), step)
        after = TrainState(_filled(trained, before.params), state, opt_state, step, average)
        context = self._context(before.params, state, before.step, key)
        return after, self._scorer.scores(loss, weight, outputs, batch, context)

    def _evaluate(self, train_state: TrainState, batch: Batch, key: Array) -> tuple[Scores, Any]:
        """Returns the batch's scores and the model's outputs."""
        params, state = self.for_inference(train_state)
        outputs = self._scorer.front.apply(
            params, batch.x, mask=batch.mask, state=state, **self._extra(batch)
        )
        context = self._context(params, state, train_state.step, key)
        loss, weight = self._scorer.loss(outputs, batch, context)
        return self._scorer.scores(loss, weight, outputs, batch, context), outputs

    def _extra(self, batch: Batch) -> Mapping[str, Any]:
        if batch.keywords:
            check_keywords(self._model, batch.keywords)
        return batch.keywords or {}

    def _context(self, params: Params, state: State, step: Array, key: Array) -> dict[str, Any]:
        own = jax.random.fold_in(key, _LOSS_KEY) if self._scorer.asks_for("key") else None
        return {"params": params, "state": state, "step": step, "key": own}

    def _trained(self, params: Params) -> Params:
        """`params` with None for each frozen array. A layer's path stands for all of its arrays."""
        globs, known = self._trainable, list[list[str]]()

        def keep(path: Any, leaf: Any) -> Any:
            if globs:
                known.append([name_of(path[:end], "/") for end in range(len(path), 0, -1)])
            return leaf if _is_float(leaf) and (not globs or globs.match(*known[-1])) else None

        trained = jax.tree.map_with_path(keep, params)
        if globs:
            globs.check([path for paths in known for path in paths], [paths[0] for paths in known])
            if not jax.tree.leaves(trained):
                raise InputError("trainable: the patterns leave no floating-point array to train")
        return trained

    def _averaged(self, average: Any, arrays: Any, step: Array) -> dict[str, Array]:
        """Updates the moving averages, debiased as in `optax.ema` to forget the initial arrays."""

        def moved(old: Array, new: Array) -> Array:
            decay, new = self._ema or 0, new.astype(old.dtype)
            share = (1 - decay) / -jnp.expm1(step.astype(old.real.dtype) * math.log(decay))
            return jnp.where(jnp.isfinite(old), old + share.astype(old.dtype) * (new - old), new)

        return {name: moved(old, arrays[name]) for name, old in average.items()}


def _extras(loss_of: Callable[[Params], Array], loss: Array, gradients: Params) -> dict[str, Any]:
    """What optax's optimisers may need besides the gradient, under their names for it."""
    return {
        "value": loss,
        "grad": gradients,
        "value_fn": loss_of,
        "obj_fn": loss_of,
        "grad_fn": lambda params, _: jax.grad(loss_of)(params),
    }


def _is_float(leaf: Any) -> bool:
    return jnp.issubdtype(jax.typeof(leaf).dtype, jnp.inexact)


def _floats(params: Params, state: State) -> dict[str, Array]:
    leaves = jax.tree.leaves_with_path({"params": params, "state": state})
    return {name_of(path, "/"): jnp.asarray(leaf) for path, leaf in leaves if _is_float(leaf)}


def _filled(part: Params, full: Params) -> Params:
    """Returns `part` with each None replaced by the array that `full` has there."""
    return jax.tree.map(lambda a, b: b if a is None else a, part, full, is_leaf=lambda a: a is None)


def _shapes(tree: Any) -> tuple[Any, list[Any]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, list(map(jnp.shape, leaves))
