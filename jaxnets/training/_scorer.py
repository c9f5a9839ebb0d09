"""The loss and the metrics of one batch, from a user's functions."""

import contextlib
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxnets import kernels
from jaxnets._errors import InputError
from jaxnets._trees import is_float
from jaxnets.layers._base import Layer, parameters_of
from jaxnets.layers._language import head_arrays, split_head
from jaxnets.layers._lora import LoRA
from jaxnets.training._data import Batch, count_rows
from jaxnets.training._metrics import ADDED, Scores
from jaxnets.training._targets import (
    Positions,
    are_classes,
    broadcast_weights,
    call_checking_broadcast,
    is_prefix_shape,
    multiply_weights,
    positions_of,
    succeeds,
    zero_missing_targets,
)
from jaxnets_kernels import internal_sum, widen, with_precision

Measure = Callable[..., Array]
RESERVED_NAMES = "step", "epoch", "loss", "learning_rate", "seconds", "examples_per_second"
_CONTEXT = "x", "mask", "params", "state", "step", "key"
_NEEDS_NUMBERS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
_FOR_A_WHOLE_SET = "A score of a whole set, such as F1 or AUC, belongs in fit's validation_metrics."


class Measured(NamedTuple):
    """What a loss or a metric gives for a batch."""

    values: Array
    weights: Array | None  # shaped like the values
    positions: Positions | None = None
    added: Array | None = None  # the sum of what layers gave to `run.add_loss`

    def objective(self, divisor: Array, share: Any = 1) -> Array:
        """A batch's part in its step's objective, if it has this `share` of the step's rows."""
        own = self.total() / divisor if self.values.ndim else self.total() * share
        return own if self.added is None else own + self.added.astype(own.dtype) * share

    def total(self) -> Array:
        """The weighted sum. Values of weight 0 are ignored, even if NaN."""
        if self.weights is None:
            return internal_sum(self.values)
        return internal_sum(jnp.where(self.weights != 0, self.values, 0) * self.weights)

    def mean(self) -> Array:
        """The weighted mean of the values, without what was added."""
        weight = self.values.size if self.weights is None else self.weights.sum()
        return self.total() / jnp.where(weight != 0, weight, 1).astype(self.values.dtype)


def check_names(argument: str, metrics: Any) -> None:
    if not isinstance(metrics, Mapping | None):
        raise TypeError(f"{argument}: expected {{name: f(outputs, y)}}, got {metrics!r}")
    for name in metrics or ():
        is_taken = not isinstance(name, str) or name in RESERVED_NAMES
        if is_taken or name.startswith(("validation_", "-")):
            raise InputError(f"{argument}: {name!r} cannot name a metric; choose another name")


def required_arguments(name: str, function: Any, skipped: int, offered: Sequence[str]) -> list[str]:
    """The parameters of `function` that have no default, after the first `skipped`.

    One with a default is left alone: the `mask` of `cross_entropy` is not the model's.
    """
    if not callable(function):
        raise TypeError(f"{name}: expected a function, got {function!r}")
    parameters = parameters_of(function)[skipped:]
    named = (p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    asked = [p.name for p in named if p.default is p.empty]
    # A decorator may supply the arguments of the function whose signature it shows.
    if (unknown := [n for n in asked if n not in offered]) and not hasattr(function, "__wrapped__"):
        raise TypeError(
            f"{name}: expected further parameters among {', '.join(offered)}, got {unknown[0]}"
        )
    return [n for n in asked if n in offered]


def _accuracy(outputs: Array, y: Array) -> Array:
    return jnp.argmax(outputs, -1).astype(jnp.int32) == y.astype(jnp.int32)


def _front_and_head(model: Layer, loss: Any) -> tuple[Layer, Layer | None]:
    """Splits off the last layer if the loss is fused with it; otherwise gives `(model, None)`."""
    if _unwrapped(loss) is not kernels.linear_cross_entropy:
        return model, None
    if not (parts := split_head(model)):
        raise InputError(
            "loss: linear_cross_entropy takes the place of a model's last Dense layer, and "
            f"{model!r} is no LanguageModel or Sequential that ends in one; use cross_entropy"
        )
    if given := sorted(getattr(loss, "keywords", {}).keys() - {"label_smoothing", "backend"}):
        raise InputError(
            f"loss: the trainer gives linear_cross_entropy its {given[0]}; to leave tokens out, "
            "use weights="
        )
    *_, last = parts[1]._children.values()
    if isinstance(last, LoRA) and last.dropout:
        raise InputError(
            "loss: linear_cross_entropy cannot apply the dropout of the head's adapter; leave the "
            "head out of jn.lora's targets, or use cross_entropy"
        )
    return parts


class Scorer:
    """Computes the loss and the metrics of a batch.

    `context` holds the `params`, `state`, `step` and `key` that a function may ask for.
    `outputs` are those of `front`: the model, less its last layer if the loss computes that.
    """

    def __init__(
        self,
        model: Layer,
        loss: Measure,
        metrics: Mapping[str, Measure] | None,  # None for accuracy, where that makes sense
        weights: Callable[[Any], Any] | None,
        precision: str | None,  # that of a head which the loss computes
    ) -> None:
        check_names("metrics", metrics)
        if not (weights is None or callable(weights)):
            raise TypeError(
                f"weights: expected a function of y, got {type(weights).__name__}. Where you make "
                "the batches, put an array in each: jn.Batch(x, y, weights=...)."
            )
        self.front, self._head = _front_and_head(model, loss)
        metrics = {} if metrics is None and self._head else metrics  # accuracy needs the logits
        self.metrics, self.weigh, self._precision = metrics, weights, precision
        self._functions: Any = {"loss": loss, "accuracy": _accuracy, **(metrics or {})}
        for name, function in self._functions.items():
            _check_library(name, function)
        self._asked = {
            name: [] if name == "loss" and self._head else required_arguments(name, f, 2, _CONTEXT)
            for name, f in self._functions.items()
        }

    def asks_for(self, argument: str, names: Sequence[str] = ()) -> bool:
        return any(argument in self._asked[name] for name in names or self._asked)

    def loss(
        self, outputs: Any, batch: Batch, context: Any, added: Sequence[Array] = ()
    ) -> Measured:
        """Returns the losses with their weights, which are 0 at masked positions."""
        positions = positions_of(self.front, outputs, batch, context["params"], context["state"])
        if positions and not self._head:
            # This serves also where the function averages over the positions itself.
            outputs = positions.detach_masked(outputs)
        values, weights = self._measure("loss", outputs, batch, positions, context)
        values = widen(values) if is_float(values) else values.astype(float)
        if _wraps_labels(self._functions["loss"]) and are_classes(outputs, batch.y):
            is_negative = (batch.y < 0) & (values.shape == batch.y.shape)
            values = jnp.where(is_negative, jnp.nan, values)
        weights = None if weights is None else broadcast_weights("loss", weights, values)
        own = jnp.stack([a.astype(values.dtype) for a in added]).sum() if added else None
        return Measured(values, weights, positions, own)

    def scores(self, loss: Measured, outputs: Any, batch: Batch, context: Any) -> Scores:
        usual = ["accuracy"] if are_classes(outputs, batch.y) else []
        names = usual if self.metrics is None else list(self.metrics)
        examples, dtype = _count(batch), loss.values.dtype
        flat = [loss.mean(), examples if loss.weights is None else loss.weights.sum()]
        if self._head:  # only a metric needs the logits themselves
            head = functools.partial(self.of_model, outputs, context)
            outputs = head() if names else jax.eval_shape(head)
        for name in names:
            values, weights = self._measure(name, outputs, batch, loss.positions, context)
            self._check_metric(name, values, outputs, batch, context)
            values, own = values.astype(dtype), jnp.ones_like(values, dtype)
            if weights is not None and values.ndim:
                # An example counts if any of its positions has weight.
                fewer = tuple(range(values.ndim, weights.ndim))
                counted = (weights != 0).any(fewer) if fewer else weights
                own = broadcast_weights(name, counted, values)
            if self._functions[name] is _accuracy:  # the loss may skip labels such as -100 itself
                own = jnp.where(batch.y < 0, 0, own)
            flat += [Measured(values, own).mean(), own.sum() if values.ndim else examples]
        if loss.added is not None:
            names, flat = [*names, ADDED], [*flat, loss.added, examples]
        if classes := outputs.shape[-1] if are_classes(outputs, batch.y) else 0:
            flat.append(_wrong_label(loss, batch.y, classes))
        packed = jnp.stack([jnp.asarray(a, dtype) for a in (*flat, examples)])
        return Scores(packed, ("loss", *names), classes)

    def of_model(self, outputs: Any, context: Any) -> Any:
        """The whole model's outputs, given those of `front`."""
        if not (head := self._head):
            return outputs
        params, state = context["params"], context["state"]
        return with_precision(self._precision, lambda: head.apply(params, outputs, state=state))

    def weights_of_outputs(self, batch: Batch, positions: Positions | None) -> Array:
        """How much each example counts, or each position if the outputs have a mask."""
        weights, mask = self.weights(batch), positions and positions.mask
        if mask is not None and _can_multiply(weights, mask):
            weights = multiply_weights(weights, mask)
        return jnp.ones(count_rows(batch)) if weights is None else weights.astype(float)

    def weights(self, batch: Batch) -> Array | None:
        """The batch's own weights, times those of the function."""
        own = None if batch.weights is None else jnp.asarray(batch.weights)
        if self.weigh is None:
            return own
        with _traced("weights"):
            return multiply_weights(own, jnp.asarray(self.weigh(batch.y)))

    def _measure(
        self, name: str, outputs: Any, batch: Batch, positions: Positions | None, context: Any
    ) -> tuple[Array, Array | None]:
        """Returns a function's values and their weights. The mask counts if they have its axes."""
        weights, (mask, pooled) = self.weights(batch), positions or (None, None)

        def values_of(outputs: Any, weights: Array | None = weights) -> Array:
            return self._values(name, outputs, batch, weights, context)

        if pooled is not None and succeeds(values_of, pooled):  # it reads no output with positions
            mask = None
        if mask is not None and _can_multiply(weights, mask):
            values = values_of(outputs, both := multiply_weights(weights, mask))
            if values.shape[:1] == (mask.size,):  # the function has joined batch and time
                values = values.reshape(*mask.shape, *values.shape[1:])
            if is_prefix_shape(mask, values):
                return values, both
        return values_of(outputs), weights

    def _values(self, name: str, outputs: Any, batch: Batch, weights: Any, context: Any) -> Array:
        context = {"x": batch.x, "mask": batch.mask} | context
        asked = {argument: context[argument] for argument in self._asked[name]}
        y, function = batch.y, self._functions[name]
        if self._head and name == "loss":
            used = None
            if weights is not None:
                used = broadcast_weights(name, weights.astype(bool), y.astype(bool))
            arrays = head_arrays(self._head, context["params"])
            return with_precision(
                self._precision, lambda: function(outputs, labels=y, mask=used, **arrays)
            )
        if weights is not None:
            y = jax.tree.map(lambda target: zero_missing_targets(target, weights, outputs), y)
        with _traced(name):
            values = call_checking_broadcast(
                name, lambda y: function(outputs, y, **asked), outputs, y
            )
        if isinstance(values, Mapping):
            raise TypeError(f"{name}: expected it to give one array, got a dict; add the terms up")
        return jnp.asarray(values)

    def _check_metric(
        self, name: str, values: Array, outputs: Any, batch: Batch, context: Any
    ) -> None:
        """Refuses a score of the batch as a whole, whose mean over batches is not the data's."""
        shapes = (jnp.shape(leaf) for leaf in jax.tree.leaves((outputs, batch.y, batch.x)))
        rows = {size for shape in shapes for size in itertools.accumulate(shape, operator.mul)}
        if values.ndim and len(values) in rows:
            return
        # One that needs no data, such as a norm of the parameters, is fine.
        asked = {argument: context.get(argument) for argument in self._asked[name]}
        if not (asked and succeeds(lambda none: self._functions[name](none, none, **asked), None)):
            got = f"shape {values.shape}" if values.ndim else "one number"
            raise InputError(
                f"metrics: expected {name} to give a value for each example, got {got}; leave the "
                f"mean to the trainer. {_FOR_A_WHOLE_SET}"
            )


def _can_multiply(weights: Array | None, mask: Array) -> bool:
    return weights is None or is_prefix_shape(weights, mask) or is_prefix_shape(mask, weights)


def _unwrapped(function: Any) -> Any:
    return function.func if isinstance(function, functools.partial) else function


def _not_for_jax(name: str, cause: str) -> InputError:
    return InputError(
        f"{name}: it runs under jax.jit, but {cause}; write it with jax.numpy, to give a value for "
        f"each example. {'' if name in ('loss', 'weights') else _FOR_A_WHOLE_SET}".strip()
    )


def _check_library(name: str, function: Any) -> None:
    library = str(getattr(_unwrapped(function), "__module__", "")).partition(".")[0]
    if library in ("sklearn", "torch", "torchmetrics"):
        raise _not_for_jax(name, f"is from {library}")


@contextlib.contextmanager
def _traced(name: str) -> Iterator[None]:
    """Says in one line that a user's function cannot be traced."""
    try:
        yield
    except _NEEDS_NUMBERS as error:
        raise _not_for_jax(name, "needs NumPy arrays or Python numbers") from error


def _wraps_labels(loss: Any) -> bool:
    """Whether the loss is known to take the label -1 for the last class, and so on."""
    optax, loss = sys.modules.get("optax"), _unwrapped(loss)
    return optax is not None and loss is optax.softmax_cross_entropy_with_integer_labels


def _wrong_label(loss: Measured, y: Array, classes: int) -> Array:
    """A label that is no class and may have spoilt the loss, or else 0."""
    y = y.astype(jnp.int32)
    wrong = (y < 0) | (y >= classes)
    if loss.values.shape == y.shape:  # the labels are to blame if no other loss is NaN
        spoilt = jnp.isnan(loss.values) & (True if loss.weights is None else loss.weights != 0)
        wrong &= spoilt & ~(spoilt & ~wrong).any()
    labels = jnp.where(wrong, y, 0)
    return jnp.where(labels.min() < 0, labels.min(), labels.max())


def _count(batch: Batch) -> Any:
    """The number of examples, less those that a weight of False leaves out."""
    weights = batch.weights
    are_flags = weights is not None and weights.ndim == 1 and weights.dtype == bool
    return weights.sum() if are_flags else count_rows(batch)
