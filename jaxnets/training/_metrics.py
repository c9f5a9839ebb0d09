"""The loss and the metrics: of one batch on the device, of many on the host, and of a test set."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets import kernels
from jaxnets._errors import InputError
from jaxnets.layers._base import Layer, parameters_of
from jaxnets.layers._language import head_arrays, split_head
from jaxnets.layers._lora import LoRA
from jaxnets.training._data import Batch
from jaxnets_kernels._maths import widen
from jaxnets_kernels._reductions import internal_sum

Measure = Callable[..., Array]
# For each name, a batch's mean and its weight among batches. The loss's list also has, as its
# last item, the number of examples.
Row = dict[str, list[float]]
_MOST_QUEUED = 4  # steps; with fewer, the host and the device wait for each other in quick runs
_RESERVED_NAMES = "step", "epoch", "loss", "learning_rate", "seconds", "examples_per_second"
_CONTEXT = "x", "mask", "params", "state", "step", "key"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scores:
    """A `Row` packed into one array, since every transfer from the device has a fixed cost."""

    values: Any  # each name's mean and weight, and then the number of examples
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    def means(self) -> dict[str, Array]:
        return {name: self.values[2 * i] for i, name in enumerate(self.names)}

    def row(self) -> Row:
        values = np.asarray(self.values).tolist()
        row = {name: values[2 * i : 2 * i + 2] for i, name in enumerate(self.names)}
        row["loss"].append(values[-1])
        return row


def asked_for(name: str, function: Any, skipped: int, offered: Sequence[str]) -> list[str]:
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


def _are_classes(outputs: Any, y: Any) -> bool:
    if not (hasattr(outputs, "dtype") and hasattr(y, "dtype") and outputs.ndim):
        return False
    # A lone output is a number or one logit, and its argmax says nothing.
    fitting = outputs.shape[:-1] == y.shape and outputs.shape[-1] > 1
    return fitting and jnp.issubdtype(y.dtype, jnp.integer)


def _front_and_head(model: Layer, loss: Any) -> tuple[Layer, Layer | None]:
    """Splits off the last layer if the loss is fused with it; otherwise gives `(model, None)`."""
    function = loss.func if isinstance(loss, functools.partial) else loss
    if function is not kernels.linear_cross_entropy:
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
    ) -> None:
        if not isinstance(metrics, Mapping | None):
            raise TypeError(f"metrics: expected {{name: f(outputs, y)}}, got {metrics!r}")
        for name in metrics or ():
            if (
                not isinstance(name, str)
                or name in _RESERVED_NAMES
                or name.startswith(("validation_", "-"))
            ):
                raise InputError(f"metrics: {name!r} cannot name a metric; choose another name")
        if not (weights is None or callable(weights)):
            raise TypeError(
                f"weights: expected a function of y, got {type(weights).__name__}. Where you make "
                "the batches, put an array in each: jn.Batch(x, y, weights=...)."
            )
        self.front, self._head = _front_and_head(model, loss)
        metrics = {} if metrics is None and self._head else metrics  # accuracy needs the logits
        self._model, self.metrics, self._weigh = model, metrics, weights
        self._functions: Any = {"loss": loss, "accuracy": _accuracy, **(metrics or {})}
        self._asked = {
            name: [] if name == "loss" and self._head else asked_for(name, f, 2, _CONTEXT)
            for name, f in self._functions.items()
        }

    def asks_for(self, argument: str, names: Sequence[str] = ()) -> bool:
        return any(argument in self._asked[name] for name in names or self._asked)

    def loss(self, outputs: Any, batch: Batch, context: Any) -> tuple[Array, Any]:
        """Returns the batch's mean loss, and the batch's weight in a mean over batches."""
        weights = self._weights(batch)
        values = widen(self._values("loss", outputs, batch, weights, context))
        values = values if jnp.issubdtype(values.dtype, jnp.inexact) else values.astype(float)
        if weights is None:
            return internal_sum(values) / values.size, _count(batch)
        return _weighted_mean(values, _spread("loss", weights, values))

    def scores(self, loss: Array, weight: Any, outputs: Any, batch: Batch, context: Any) -> Scores:
        usual = ["accuracy"] if _are_classes(outputs, batch.y) else []
        names = usual if self.metrics is None else list(self.metrics)
        weights, examples, flat = self._weights(batch), _count(batch), [loss, weight]
        mask = self._model.output_mask(batch.mask) if names else None
        for name in names:
            values = self._values(name, outputs, batch, weights, context).astype(loss.dtype)
            own = jnp.ones_like(values)
            if weights is not None:  # an example counts if any of its positions has weight
                fewer = tuple(range(max(values.ndim, 1), weights.ndim))
                own = _spread(name, (weights != 0).any(fewer) if fewer else weights, values)
            if getattr(mask, "shape", None) == values.shape:
                own = jnp.where(mask, own, 0)  # type: ignore[arg-type]
            mean, total = _weighted_mean(values, own)
            flat += [mean, total if values.ndim else examples]
        return Scores(
            jnp.stack([jnp.asarray(a, loss.dtype) for a in (*flat, examples)]), ("loss", *names)
        )

    def _weights(self, batch: Batch) -> Array | None:
        own = None if batch.weights is None else jnp.asarray(batch.weights)
        if self._weigh is None:
            return own
        computed = jnp.asarray(self._weigh(batch.y))
        if own is None:
            return computed
        small, large = sorted((own, computed), key=jnp.ndim)
        large = large.astype(float)
        return large * _spread("weights", small, large)

    def _values(self, name: str, outputs: Any, batch: Batch, weights: Any, context: Any) -> Array:
        context = {"x": batch.x, "mask": batch.mask} | context
        asked = {argument: context[argument] for argument in self._asked[name]}
        y = batch.y
        if self._head and name == "loss":
            used = None if weights is None else _spread(name, weights.astype(bool), y.astype(bool))
            head = head_arrays(self._head, context["params"])
            return self._functions[name](outputs, labels=y, mask=used, **head)
        if self._head:
            outputs = self._head.apply(context["params"], outputs, state=context["state"])
        if weights is not None:
            y = jax.tree.map(lambda target: _without_gaps(target, weights, outputs), y)
        values = _call_checking_broadcast(
            name, lambda y: self._functions[name](outputs, y, **asked), outputs, y
        )
        if isinstance(values, Mapping):
            raise TypeError(f"{name}: expected it to give one array, got a dict; add the terms up")
        return jnp.asarray(values)


def _count(batch: Batch) -> Any:
    """The number of examples, less those that a weight of False leaves out."""
    weights = batch.weights
    are_flags = weights is not None and weights.ndim == 1 and weights.dtype == bool
    return weights.sum() if are_flags else len(jax.tree.leaves(batch)[0])


def _spread(name: str, weights: Array, values: Array) -> Array:
    """Broadcasts weights for the leading axes of `values` to its shape and dtype."""
    if values.shape[: weights.ndim] != weights.shape:
        raise ValueError(
            f"{name}: expected a value for each of {' x '.join(map(str, weights.shape))} weights, "
            f"got shape {values.shape}; leave the mean to the trainer"
        )
    return jax.lax.broadcast_in_dim(weights.astype(values.dtype), values.shape, range(weights.ndim))


def _weighted_mean(values: Array, weights: Array) -> tuple[Array, Array]:
    """Returns the mean and the total weight. Values of weight 0 are ignored, even if NaN."""
    total = weights.sum()
    weighted = jnp.where(weights != 0, values, 0) * weights
    return internal_sum(weighted) / jnp.where(total != 0, total, 1), total


def _without_gaps(y: Any, weights: Array, outputs: Any) -> Any:
    """Zeros for missing targets of weight 0, since even 0 times their gradient would be NaN.

    A missing target is NaN, or a label that is no class, such as -100.
    """
    if y.shape[: weights.ndim] != weights.shape:
        return y
    if jnp.issubdtype(y.dtype, jnp.floating):
        missing = jnp.isnan(y)
    elif jnp.issubdtype(y.dtype, jnp.integer):
        missing = y < 0
        if _are_classes(outputs, y):
            missing |= y.astype(jnp.int32) >= outputs.shape[-1]
    else:
        return y
    unused = jnp.expand_dims(~weights.astype(bool), range(weights.ndim, y.ndim))
    return jnp.where(unused & missing, 0, y)


def _call_checking_broadcast(
    name: str, function: Callable[[Any], Any], outputs: Any, y: Any
) -> Any:
    """Returns `function(y)`, or raises if that would broadcast `(n, 1)` against `(n,)`.

    That common mistake compares every output with every target. It is detected by forbidding rank
    promotion, and seeing whether adding or removing a target's last axis makes the call succeed.
    """

    def strictly(y: Any) -> Any:
        with jax.numpy_rank_promotion("raise"):
            return function(y)

    try:
        return strictly(y)
    except ValueError as error:
        complaint = str(error)

    def aligned(target: Any) -> Any:
        other = target.shape[:-1] if target.shape[1:][-1:] == (1,) else (*target.shape, 1)
        clashes = target.size > 1 and str(target.shape) in complaint and str(other) in complaint
        return target.reshape(other) if clashes else target

    changed = jax.tree.map(aligned, y)
    given, wanted, got = (jax.tree.map(jnp.shape, tree) for tree in (y, changed, outputs))
    if wanted != given and _succeeds(strictly, changed):
        raise InputError(
            f"{name}: outputs of shape {got} and y of shape {given} broadcast, so that each output "
            f"meets every target. Reshape y to {wanted}, as y[:, None] or y[:, 0] does."
        )
    return function(y)


def _succeeds(function: Callable[[Any], Any], argument: Any) -> bool:
    try:
        function(argument)
    except (TypeError, ValueError, IndexError):
        return False
    return True


class Tally:
    """The scores of several batches."""

    def __init__(self, rows: list[Row] | None = None) -> None:
        self._rows, self._running = rows or [], list[Scores]()

    def __bool__(self) -> bool:
        return bool(self._rows or self._running)

    def add(self, scores: Scores) -> None:
        """Adds a step's scores. It keeps the device's queue short, as Ctrl-C must wait for that."""
        if len(self._running) >= _MOST_QUEUED:
            self._running[-_MOST_QUEUED].values.block_until_ready()
        self._running.append(scores)

    def rows(self) -> list[Row]:
        while self._running:
            self._rows.append(self._running.pop(0).row())
        return self._rows

    def examples(self) -> int:
        return round(sum(row["loss"][-1] for row in self.rows()))

    def means(self) -> dict[str, float]:
        """The weighted mean of each score, over all examples or positions."""
        means = {}
        for name in self.rows()[0]:
            pairs = [row[name][:2] for row in self.rows()]
            count = sum(n for _, n in pairs)
            means[name] = sum(mean * n for mean, n in pairs) / count if count else math.nan
        return means

    def step_loss(self) -> float:
        """The mean over batches, each of which is one step whatever its size."""
        return sum(row["loss"][0] for row in self.rows()) / len(self.rows())


MOST_CLASSES_IN_A_MATRIX = 256
COMMONEST = 10


def by_class(
    classes: Sequence[str], true: Sequence[str], guessed: Sequence[str], right: Sequence[str]
) -> tuple[dict[str, Any], float]:
    """Each class's scores (0 where undefined) and macro F1, from three lists of labels.

    `true` and `guessed` have every true and predicted label, and `right` the correct predictions.
    A true label that is not among `classes` joins them. Macro F1 is the mean over those classes
    that are true or guessed somewhere, as in scikit-learn.
    """
    examples, guesses, hits = map(collections.Counter, (true, guessed, right))
    each = {
        name: {
            "precision": hits[name] / max(guesses[name], 1),
            "recall": hits[name] / max(examples[name], 1),
            "f1": 2 * hits[name] / max(examples[name] + guesses[name], 1),
            "examples": examples[name],
        }
        for name in dict.fromkeys([*classes, *examples])
    }
    occurring = [of["f1"] for name, of in each.items() if examples[name] or guesses[name]]
    return each, float(np.mean(occurring or [0]))


def score(
    classes: Sequence[str], labels: Sequence[str], predicted: Sequence[str]
) -> dict[str, Any]:
    """Accuracy, what `by_class` gives, and what is mistaken for what."""
    pairs = collections.Counter(zip(labels, predicted, strict=True))
    right = [true for true, guess in zip(labels, predicted, strict=True) if true == guess]
    each, macro_f1 = by_class(classes, labels, predicted, right)
    mistakes = [(pair, count) for pair, count in pairs.most_common() if pair[0] != pair[1]]
    scores = {
        "test_examples": len(labels),
        "test_accuracy": len(right) / len(labels),
        "test_macro_f1": macro_f1,
        "classes": each,
        "commonest_mistakes": [
            {"true": pair[0], "predicted": pair[1], "examples": count}
            for pair, count in mistakes[:COMMONEST]
        ],
    }
    if len(each) <= MOST_CLASSES_IN_A_MATRIX:  # a row for each true class
        scores["confusion"] = [[pairs[true, guess] for guess in each] for true in each]
    return scores
