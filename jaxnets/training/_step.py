"""One step of training, as a pure function."""

import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxnets._devices import check_precision
from jaxnets._errors import InputError
from jaxnets._io import PathLike
from jaxnets._transforms.layout import Layout, Sharding
from jaxnets._trees import by_path, is_float, name_of
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._checks import is_count
from jaxnets.layers._paths import Patterns
from jaxnets.training import _optimizers, _saving, _sharded
from jaxnets.training._accumulation import Sums, scan_microbatches
from jaxnets.training._data import Batch, as_batch, count_rows
from jaxnets.training._freezing import Freezer
from jaxnets.training._metrics import Scores
from jaxnets.training._passes import Evaluation, Passes
from jaxnets.training._scorer import Measure, Measured, Scorer
from jaxnets.training._sparse import Selection, Selector
from jaxnets.training._state import TrainState
from jaxnets.training._weighing import RunningWeight, Size
from jaxnets_kernels import partitioned_automatically, specs_like, widen


class Trainer:
    """The training step that `fit` uses, for a loop of your own. Its arguments are as in `fit`.

    Its methods are pure, so wrap them in `jax.jit`, and in `jax.vmap` for an ensemble. With
    `accumulate`, `step` takes a step's batches joined into one, and cuts that into so many.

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
        accumulate: int = 1,
        mesh: jax.sharding.Mesh | None = None,
        sharding: Sharding | None = None,
    ) -> None:
        if not is_count(accumulate, 1):
            raise InputError(f"accumulate: expected a positive integer, got {accumulate!r}")
        if ema is not None and not (isinstance(ema, numbers.Real) and 0 < ema < 1):
            raise InputError(f"ema: expected a decay between 0 and 1, such as 0.999, got {ema!r}")
        self._model, self._ema = model, None if ema is None else float(ema)
        self._optimizer = _optimizers.on_plain_params(optimizer)
        self._precision = None if precision is None else check_precision(precision)
        self._scorer = Scorer(model, loss, metrics, weights, self._precision)
        self._freezer = Freezer(model, trainable)
        self._accumulate, self._layout = int(accumulate), Layout.of(model, mesh, sharding)
        self._passes = Passes(model, self._scorer, self._freezer, self._precision, self._layout)

    def init(
        self,
        key: Array,
        params: Params | None = None,
        state: State | None = None,
        opt_state: Any = None,
    ) -> TrainState:
        """Returns the state before the first step, with new arrays for those that are not given.

        With `sharding`, each device makes or is given only its own part of each array.
        """
        check_arrays(params=params, state=state, opt_state=opt_state)
        if self._layout:
            return _sharded.first_state(
                self._layout, self._first_state, key, params, state, opt_state
            )
        return self._first_state(key, params, state, opt_state)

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
        return _sharded.step(self._layout, self._bound_whole_step, train_state, batch, key)

    def evaluate(self, train_state: TrainState, batch: Any, key: Array) -> dict[str, Array]:
        """Returns the batch's mean `loss` and metrics at inference. `key` is for the loss alone."""
        batch = as_batch("batch", batch)
        return _sharded.evaluate(self._layout, self._bound_means, train_state, batch, key)

    def for_inference(self, train_state: TrainState) -> tuple[Params, State]:
        """Returns the parameters and state to predict with. With `ema`, these are the averages."""
        specs = functools.partial(specs_like, (train_state.params, train_state.state))
        return partitioned_automatically(self._for_inference, (train_state,), specs)

    def save(self, folder: PathLike, train_state: TrainState) -> None:
        """Writes the state to `folder`, in place of an earlier one, whole or not at all.

        If it is sharded, every process must call this, and each writes its own part.
        """
        _saving.save(Path(folder), self._model, train_state)

    def restore(self, folder: PathLike) -> TrainState:
        """Returns the state that `save` or `fit` wrote to `folder`, split as this trainer's is."""
        return _saving.restore(Path(folder), self._model, self._layout, self._first_state)

    def _first_state(self, key: Array, params: Any, state: Any, opt_state: Any) -> TrainState:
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
        if self._accumulate > 1 and _optimizers.needs_whole_batch(fresh):
            raise InputError(
                "accumulate: this optimiser runs the model on the batch again, or on each example; "
                "use a larger batch_size instead"
            )
        average = jax.tree.map(widen, _floats(trained, state)) if self._ema else None
        opt_state = fresh if opt_state is None else opt_state
        step, weighing = jnp.zeros((), jnp.int32), jax.tree.map(jnp.asarray, RunningWeight.new())
        divisor = jnp.zeros(()) if _optimizers.multi_steps(self._optimizer) else None
        return TrainState(params, state, opt_state, step, average, weighing, divisor)

    def _selector(self, capacities: dict[str, int]) -> Callable[[Batch], list[Selection]]:
        return Selector(self._model, capacities)

    # `self._step` is a new object at each access. These are made once, so `jit`'s cache finds them.
    _bound_step = functools.cached_property(lambda self: self._step)
    _bound_whole_step = functools.cached_property(lambda self: self._whole_step)
    _bound_means = functools.cached_property(lambda self: self._means)

    def _whole_step(self, before: TrainState, batch: Batch, key: Array) -> tuple[TrainState, Any]:
        if self._accumulate > 1:
            return scan_microbatches(self, before, batch, key, self._accumulate)
        after, scores = self._step(before, batch, [], key)
        return after, scores.means()

    def _means(self, train_state: TrainState, batch: Batch, key: Array) -> dict[str, Array]:
        return self._evaluate(train_state, batch, key)[0].means()

    def _step(
        self, before: TrainState, batch: Batch, selections: Sequence[Selection], key: Array
    ) -> tuple[TrainState, Scores]:
        """With `selections`, it differentiates and updates only those rows of their tables."""
        key, rows = jax.random.fold_in(key, before.step + 1), count_rows(batch)
        full = part = self._freezer.trained(before.params), before.opt_state
        selections = [selection for selection in selections if selection.is_in(full[0])]
        for selection in selections:
            part = selection.gather(part)

        def forward(trained: Params, batch: Batch, key: Array) -> tuple[Measured, Any, State]:
            params = _filled(trained, before.params)
            for selection in selections:
                params = selection.as_table(params)
            return self._passes.train(params, marked, before.step, batch, key)

        def objective(trained: Params) -> tuple[Array, Any]:
            losses, outputs, state = forward(trained, batch, key)
            size = Size.of(losses.values, losses.weights, rows, before.weighing)
            divisor, weighing = size.divisor(before.weighing)
            # `MultiSteps` has one sum, so there an added loss counts as the batch's weight does.
            share = size.weight / divisor if _optimizers.multi_steps(self._optimizer) else 1
            return losses.objective(divisor, share), (losses, outputs, state, divisor, weighing)

        marked = self._freezer.mark(before.params, before.state)
        try:
            (loss, found), gradients = jax.value_and_grad(objective, has_aux=True)(part[0])
            losses, outputs, state, divisor, weighing = found
            if _optimizers.needs_each_gradient(before.opt_state):  # the optimiser takes the mean
                singles = jax.tree.map(lambda array: array[:, None], batch)
                of_one = jax.grad(lambda *one: forward(*one)[0].objective(divisor / rows))
                each = jax.vmap(of_one, (None, 0, 0))
                gradients = each(part[0], singles, jax.random.split(key, rows))
            sums = Sums(gradients, loss, state, 1, divisor, rows, weighing)
            part, divisor = self._updated(part, before, sums, lambda own: objective(own)[0])
        except (AttributeError, TypeError, ValueError) as error:
            if selections:
                error.add_note("If this needs the whole embedding table, pass sparse=False.")
            raise
        for selection in selections:
            part = selection.scatter(part, full)
        context = self._passes.context(before.params, state, before.step, key)
        scores = self._scorer.scores(losses, outputs, batch, context)
        return self._next_state(before, part, sums, divisor), scores

    def _measure(self, before: TrainState, batch: Batch, key: Array, size: Size | None) -> Size:
        """Adds the batch's size to `size`. Under `jit`, the model is dropped from the program."""
        losses, *_ = self._passes.train(before.params, before.state, before.step, batch, key)
        own = Size.of(losses.values, losses.weights, count_rows(batch), before.weighing)
        return own if size is None else size + own

    def _begin_sums(self, before: TrainState, size: Size) -> Sums:
        trained = self._freezer.trained(before.params)
        zeros = self._like_params(jax.tree.map(lambda a: widen(jnp.zeros_like(a)), trained))
        divisor, weighing = size.divisor(before.weighing)
        loss, rows = jnp.zeros_like(divisor), jnp.asarray(size.rows).astype(divisor.dtype)
        return Sums(zeros, loss, before.state, jnp.zeros((), jnp.int32), divisor, rows, weighing)

    def _add(self, sums: Sums, before: TrainState, batch: Batch, key: Array) -> tuple[Sums, Scores]:
        key = jax.random.fold_in(jax.random.fold_in(key, before.step + 1), sums.batches)
        marked = self._freezer.mark(before.params, sums.state)

        def objective(trained: Params) -> tuple[Array, Any]:
            found = self._passes.train(
                _filled(trained, before.params), marked, before.step, batch, key
            )
            return found[0].objective(sums.divisor, count_rows(batch) / sums.rows), found

        trained = self._freezer.trained(before.params)
        (loss, (losses, outputs, state)), own = jax.value_and_grad(objective, has_aux=True)(trained)
        gradients = self._like_params(jax.tree.map(lambda a, b: a + widen(b), sums.gradients, own))
        context = self._passes.context(before.params, state, before.step, key)
        sums = Sums(gradients, sums.loss + loss, state, sums.batches + 1, *sums[4:])
        return sums, self._scorer.scores(losses, outputs, batch, context)

    def _apply_sums(self, before: TrainState, sums: Sums) -> TrainState:
        part = self._freezer.trained(before.params), before.opt_state
        narrow = jax.tree.map(lambda a, b: a.astype(jnp.result_type(b)), sums.gradients, part[0])
        sums = sums._replace(gradients=narrow)
        part, divisor = self._updated(part, before, sums, _refuse_another_pass)
        return self._next_state(before, part, sums, divisor)

    def _like_params(self, trained: Params) -> Params:
        layout = self._layout
        return layout.constrain(trained, layout.specs(trained, checks=False)) if layout else trained

    def _updated(
        self, part: tuple[Params, Any], before: TrainState, sums: Sums, loss_of: Any
    ) -> tuple[tuple[Params, Any], Array | None]:
        """Returns the trained arrays and the optimiser's state after it, and the next `divisor`."""
        import optax

        (trained, opt_state), divisor = part, None
        gradients = jax.tree.map(jnp.conj, sums.gradients)  # optax's convention for complex ones
        if _optimizers.multi_steps(self._optimizer):
            # A running mean that has taken this batch in is already that of the batches so far.
            is_running = isinstance(sums.weighing, RunningWeight) and (
                sums.weighing.batches != before.weighing.batches
            )
            gradients, opt_state, divisor = _optimizers.with_one_divisor(
                gradients, opt_state, sums.divisor, before.divisor, is_running
            )
            divisor = divisor.astype(float)
        extras = _extras(loss_of, sums.loss, gradients)
        updates, opt_state = _optimizers.update(
            self._optimizer, gradients, opt_state, trained, extras
        )
        return (optax.apply_updates(trained, updates), opt_state), divisor

    def _next_state(
        self, before: TrainState, part: tuple[Params, Any], sums: Sums, divisor: Array | None
    ) -> TrainState:
        (trained, opt_state), step, average = part, before.step + 1, before.average
        if average:
            latest = _floats(_optimizers.evaluation_params(opt_state, trained), sums.state)
            average = self._averaged(average, latest, step)
        params = _filled(trained, before.params)
        return TrainState(params, sums.state, opt_state, step, average, sums.weighing, divisor)

    def _for_inference(self, train_state: TrainState) -> tuple[Params, State]:
        params, state, opt_state, _, average, *_ = train_state
        if (pending := _optimizers.multi_steps(self._optimizer)) and opt_state:
            trained = self._freezer.trained(params)
            params = _filled(_optimizers.after_pending_step(pending, opt_state, trained), params)
        params = _optimizers.evaluation_params(opt_state, params)
        if isinstance(opt_state, _optimizers.WithSlowWeights):
            params = _filled(opt_state.slow, params)

        def averaged(path: Any, leaf: Array) -> Array:
            name = name_of(path, "/")
            return average[name].astype(leaf.dtype) if average and name in average else leaf

        arrays = jax.tree.map_with_path(averaged, {"params": params, "state": state})
        return arrays["params"], arrays["state"]

    def _evaluate(self, train_state: TrainState, batch: Batch, key: Array) -> Evaluation:
        return self._passes.evaluate(*self.for_inference(train_state), train_state.step, batch, key)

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


def _refuse_another_pass(params: Params) -> Array:
    raise InputError(
        "accumulate: this optimiser runs the model again; use a larger batch_size instead"
    )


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
