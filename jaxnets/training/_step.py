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

from jaxnets._devices import check_precision
from jaxnets._errors import InputError
from jaxnets._trees import by_path, is_float, name_of
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._pass import rewritten
from jaxnets.layers._paths import Patterns
from jaxnets.layers._run import check_keywords
from jaxnets.training import _optimizers
from jaxnets.training._data import Batch, as_batch
from jaxnets.training._freezing import Freezer, restore_frozen
from jaxnets.training._metrics import Scores
from jaxnets.training._scorer import Measure, Measured, Scorer
from jaxnets.training._sparse import Selection, Selector
from jaxnets.training._weighing import RunningWeight, divisor_for
from jaxnets_kernels import widen, with_precision

_LOSS_KEY = np.uint32(2**32 - 1)  # folded into a step's key; no layer folds in this number


class TrainState(NamedTuple):
    """Everything that a step changes.

    Attributes:
        params: The parameters, shaped like those of `model.init`.
        state: The running statistics, shaped like `model.init_state()`.
        opt_state: The optimiser's state, which has None in place of each frozen array.
        step: The number of steps taken.
        average: With `ema`, the moving average of each trained array and statistic, by its path.
        weighing: The mean weight of a batch or an example, by which a weighted loss is divided.
    """

    params: Params
    state: State
    opt_state: Any
    step: Array
    average: dict[str, Array] | None = None
    weighing: Any = None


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
        precision: str | None = None,
    ) -> None:
        if ema is not None and not (isinstance(ema, numbers.Real) and 0 < ema < 1):
            raise InputError(f"ema: expected a decay between 0 and 1, such as 0.999, got {ema!r}")
        self._model, self._ema = model, None if ema is None else float(ema)
        self._optimizer = _optimizers.on_plain_params(optimizer)
        self._precision = None if precision is None else check_precision(precision)
        self._scorer = Scorer(model, loss, metrics, weights, self._precision)
        self._freezer = Freezer(model, trainable)

    def init(
        self,
        key: Array,
        params: Params | None = None,
        state: State | None = None,
        opt_state: Any = None,
    ) -> TrainState:
        """Returns the state before the first step, with new arrays for those that are not given."""
        check_arrays(params=params, state=state, opt_state=opt_state)
        is_random = params is None
        params = self._model.init(jax.random.fold_in(key, 0)) if params is None else params
        state = self._model.init_state() if state is None else state
        self._freezer.check(params, state, is_random)
        trained = self._freezer.trained(params)
        fresh = self._optimizer.init(trained)
        if opt_state is not None and _shapes(opt_state) != _shapes(fresh):
            raise InputError(
                "opt_state: it is of another optimiser, model or choice of trainable arrays; "
                "to change those, pass only params and state"
            )
        average = jax.tree.map(widen, _floats(trained, state)) if self._ema else None
        opt_state = fresh if opt_state is None else opt_state
        step, weighing = jnp.zeros((), jnp.int32), jax.tree.map(jnp.asarray, RunningWeight.new())
        return TrainState(params, state, opt_state, step, average, weighing)

    def step(
        self, train_state: TrainState, batch: Any, key: Array
    ) -> tuple[TrainState, dict[str, Array]]:
        """Takes one step, and returns the next state and the batch's mean `loss` and metrics.

        `batch` is `(x, y)`, `(x, y, mask)` or a `Batch`. The step's number is folded into `key`, so
        one key serves a whole run. Weighted losses are added up, and divided by the mean weight of
        the batches so far.
        """
        batch = as_batch("batch", batch)
        # Without weights the state keeps its structure, as `lax.scan` needs.
        if self._scorer.weigh or batch.weights is not None or batch.mask is not None:
            train_state = train_state._replace(weighing=train_state.weighing or RunningWeight.new())
        after, scores = self._step(train_state, batch, [], key)
        return after, scores.means()

    def evaluate(self, train_state: TrainState, batch: Any, key: Array) -> dict[str, Array]:
        """Returns the batch's mean `loss` and metrics at inference. `key` is for the loss alone."""
        return self._evaluate(train_state, as_batch("batch", batch), key)[0].means()

    def for_inference(self, train_state: TrainState) -> tuple[Params, State]:
        """Returns the parameters and state to predict with. With `ema`, these are the averages."""
        params, state, opt_state, _, average, _ = train_state
        params = _optimizers.evaluation_params(opt_state, params)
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
        full = part = self._freezer.trained(before.params), before.opt_state
        selections = [selection for selection in selections if selection.is_in(full[0])]
        for selection in selections:
            part = selection.gather(part)

        marked = self._freezer.mark(before.params, before.state)
        rows = len(jax.tree.leaves(batch)[0])

        def forward(trained: Params, batch: Batch, key: Array) -> tuple[Measured, Any, State]:
            params = _filled(trained, before.params)
            for selection in selections:
                params = selection.as_table(params)
            return self._forward(params, marked, before.step, batch, key)

        def objective(trained: Params) -> tuple[Array, Any]:
            losses, outputs, state = forward(trained, batch, key)
            divisor: Any = losses.values.size
            weighing = before.weighing
            if losses.weights is not None:
                divisor, weighing = divisor_for(losses.weights, rows, weighing)
            return losses.total() / divisor, (losses, outputs, state, divisor, weighing)

        trained, opt_state = part
        try:
            (loss, found), gradients = jax.value_and_grad(objective, has_aux=True)(trained)
            losses, outputs, state, divisor, weighing = found
            if _optimizers.needs_each_gradient(opt_state):
                share = rows / divisor if losses.values.ndim else 1  # the optimiser takes the mean
                singles = jax.tree.map(lambda array: array[:, None], batch)
                each = jax.vmap(
                    jax.grad(lambda *one: forward(*one)[0].total() * share), (None, 0, 0)
                )
                gradients = each(trained, singles, jax.random.split(key, rows))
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

        (trained, opt_state), step, average = part, before.step + 1, before.average
        if average:
            latest = _floats(_optimizers.evaluation_params(opt_state, trained), state)
            average = self._averaged(average, latest, step)
        after = TrainState(
            _filled(trained, before.params), state, opt_state, step, average, weighing
        )
        context = self._context(before.params, state, before.step, key)
        return after, self._scorer.scores(losses, outputs, batch, context)

    def _evaluate(self, train_state: TrainState, batch: Batch, key: Array) -> tuple[Scores, Any]:
        """Returns the batch's scores and the model's outputs."""
        params, state = self.for_inference(train_state)
        apply = functools.partial(self._scorer.front.apply, mask=batch.mask, state=state)
        outputs = self._pass(lambda: apply(params, batch.x, **self._extra(batch)))
        context = self._context(params, state, train_state.step, key)
        loss = self._scorer.loss(outputs, batch, context)
        return self._scorer.scores(loss, outputs, batch, context), outputs

    def _forward(
        self, params: Params, state: State, step: Array, batch: Batch, key: Array
    ) -> tuple[Measured, Any, State]:
        """A pass in training mode. Returns the losses, the outputs and the new state."""
        apply = functools.partial(self._scorer.front.apply_train, mask=batch.mask, state=state)
        outputs, new = self._pass(lambda: apply(params, batch.x, key=key, **self._extra(batch)))
        new = restore_frozen(state, new)
        loss = self._scorer.loss(outputs, batch, self._context(params, new, step, key))
        return loss, outputs, new

    def _pass(self, apply: Callable[[], Any]) -> Any:
        """Runs the model in the trainer's precision, which the loss and optimiser do not share."""
        return rewritten(lambda: with_precision(self._precision, apply))

    def _extra(self, batch: Batch) -> Mapping[str, Any]:
        if batch.keywords:
            check_keywords(self._model, batch.keywords)
        return batch.keywords or {}

    def _context(self, params: Params, state: State, step: Array, key: Array) -> dict[str, Any]:
        own = jax.random.fold_in(key, _LOSS_KEY) if self._scorer.asks_for("key") else None
        return {"params": params, "state": state, "step": step, "key": own}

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


def check_arrays(**trees: Any) -> None:
    """Refuses leaves that JAX cannot take, such as PyTorch's tensors."""
    for name, tree in trees.items():
        for path, leaf in by_path(tree).items():
            try:
                jax.typeof(leaf)
            except TypeError:
                kind, where = type(leaf), f" at {path}" * bool(path)
                library = kind.__module__.partition(".")[0]
                convert = "a.detach().cpu().numpy()" if library == "torch" else "np.asarray(a)"
                raise InputError(
                    f"{name}: expected JAX or NumPy arrays, got a {library}.{kind.__name__}"
                    f"{where}; convert them with jax.tree.map(lambda a: {convert}, {name})"
                ) from None


def _floats(params: Params, state: State) -> dict[str, Array]:
    leaves = by_path({"params": params, "state": state})
    return {path: jnp.asarray(leaf) for path, leaf in leaves.items() if is_float(leaf)}


def _filled(part: Params, full: Params) -> Params:
    """Returns `part` with each None replaced by the array that `full` has there."""
    return jax.tree.map(lambda a, b: b if a is None else a, part, full, is_leaf=lambda a: a is None)


def _shapes(tree: Any) -> tuple[Any, list[Any]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, list(map(jnp.shape, leaves))
