"""The loss and the metrics: of one batch on the device, of many on the host, and of a test set."""

import collections
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets._errors import InputError
from jaxnets.layers._base import Layer
from jaxnets.training._data import Batch
from jaxnets_kernels._maths import widen
from jaxnets_kernels._reductions import internal_mean

Measure = Callable[[Any, Any], Array]
Row = dict[str, list[float]]  # for each name, a batch's mean and the number of values in it
_MOST_QUEUED = 4  # steps; with fewer, the host and the device wait for each other in quick runs
_TAKEN = "step", "epoch", "loss", "learning_rate", "seconds", "examples_per_second"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scores:
    """A `Row` in one array, `(names, 2)`, since each array read back costs the same."""

    values: Any
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})


def _accuracy(outputs: Array, y: Array) -> Array:
    return jnp.argmax(outputs, -1).astype(jnp.int32) == y.astype(jnp.int32)


def _are_classes(outputs: Any, y: Any) -> bool:
    if not (hasattr(outputs, "dtype") and hasattr(y, "dtype")):
        return False
    # A lone output is a number or one logit, and its argmax says nothing.
    fitting = outputs.shape[:-1] == y.shape and outputs.shape[-1] > 1
    return fitting and jnp.issubdtype(y.dtype, jnp.integer)


def _real(name: str, values: Array, batch: Batch) -> Array | None:
    """`batch.real`, shaped to broadcast over `values`."""
    if batch.real is None:
        return None
    if values.shape[:1] != batch.real.shape:
        raise ValueError(
            f"{name}: expected a value for each of {len(batch.real)} examples, so that fillers can "
            f"be left out, got shape {values.shape}"
        )
    return jnp.expand_dims(batch.real, range(1, values.ndim))


@dataclasses.dataclass(frozen=True, eq=False)
class Scorer:
    loss: Measure
    metrics: Mapping[str, Measure] | None = None  # None for accuracy, where that makes sense

    def __post_init__(self) -> None:
        if not isinstance(self.metrics, Mapping | None):
            raise TypeError(f"metrics: expected {{name: f(outputs, y)}}, got {self.metrics!r}")
        for name in self.metrics or ():
            if not isinstance(name, str) or name in _TAKEN or name.startswith(("validation_", "-")):
                raise InputError(f"metrics: {name!r} cannot name a metric; choose another name")

    def mean_loss(self, outputs: Any, batch: Batch) -> Array:
        values = widen(jnp.asarray(self.loss(outputs, batch.y)))
        return internal_mean(values, where=_real("loss", values, batch))

    def scores(self, model: Layer, loss: Array, outputs: Any, batch: Batch) -> Scores:
        usual = {"accuracy": _accuracy} if _are_classes(outputs, batch.y) else {}
        examples = len(jax.tree.leaves(batch)[0]) if batch.real is None else batch.real.sum()
        pairs: dict[str, Any] = {"loss": (loss, examples)}
        mask = model.output_mask(batch.mask)
        for name, metric in (usual if self.metrics is None else self.metrics).items():
            values = jnp.asarray(metric(outputs, batch.y), jnp.float32)
            kept = mask if getattr(mask, "shape", None) == values.shape else None
            kept = jnp.ones(values.shape, bool) if kept is None else kept
            if (real := _real(name, values, batch)) is not None:
                kept &= real
            count = kept.sum(dtype=jnp.float32)
            mean = jnp.where(kept, values, 0).sum() / jnp.maximum(count, 1)
            pairs[name] = mean, count if values.ndim else examples
        flat = [jnp.asarray(a, jnp.result_type(loss)) for pair in pairs.values() for a in pair]
        return Scores(jnp.stack(flat).reshape(-1, 2), tuple(pairs))


class Tally:
    """The scores of several batches."""

    def __init__(self, rows: list[Row] | None = None) -> None:
        self._rows, self._running = rows or [], list[Scores]()

    def __bool__(self) -> bool:
        return bool(self._rows or self._running)

    def add(self, scores: Scores) -> None:
        """Keeps the device's queue short, since Ctrl-C has to wait for all of it."""
        if len(self._running) >= _MOST_QUEUED:
            self._running[-_MOST_QUEUED].values.block_until_ready()
        self._running.append(scores)

    def rows(self) -> list[Row]:
        while self._running:
            scores = self._running.pop(0)
            self._rows.append(
                dict(zip(scores.names, np.asarray(scores.values).tolist(), strict=True))
            )
        return self._rows

    def examples(self) -> int:
        return round(sum(row["loss"][1] for row in self.rows()))

    def means(self) -> dict[str, float]:
        """Over examples, or over positions where a metric has a value for each."""
        means = {}
        for name in self.rows()[0]:
            pairs = [row[name] for row in self.rows()]
            count = sum(n for _, n in pairs)
            means[name] = sum(mean * n for mean, n in pairs) / count if count else math.nan
        return means

    def step_loss(self) -> float:
        """The mean over batches, each of which is one step whatever its size."""
        return sum(row["loss"][0] for row in self.rows()) / len(self.rows())


MOST_CLASSES_IN_A_MATRIX = 256
COMMONEST = 10


def score(
    classes: Sequence[str], labels: Sequence[str], predicted: Sequence[str]
) -> dict[str, Any]:
    """Accuracy, macro F1, each class's scores (0 where undefined), and what is mistaken for what.

    A label that is not among `classes` joins them. Macro F1 is the mean over those classes that
    occur in `labels` or `predicted`, as in scikit-learn.
    """
    number = {name: i for i, name in enumerate(dict.fromkeys([*classes, *labels]))}
    true, guess = (np.array([number[name] for name in names]) for names in (labels, predicted))
    right, examples, guessed = (
        np.bincount(rows, minlength=len(number)) for rows in (true[true == guess], true, guess)
    )
    precision, recall = right / np.maximum(guessed, 1), right / np.maximum(examples, 1)
    f1 = 2 * right / np.maximum(examples + guessed, 1)
    mistakes = collections.Counter(p for p in zip(labels, predicted, strict=True) if p[0] != p[1])
    scores = {
        "test_examples": len(labels),
        "test_accuracy": float(right.sum() / len(labels)),
        "test_macro_f1": float(f1[examples + guessed > 0].mean()),
        "classes": {
            name: {
                "precision": precision[i],
                "recall": recall[i],
                "f1": f1[i],
                "examples": int(examples[i]),
            }
            for name, i in number.items()
        },
        "commonest_mistakes": [
            {"true": pair[0], "predicted": pair[1], "examples": count}
            for pair, count in mistakes.most_common(COMMONEST)
        ],
    }
    if len(number) <= MOST_CLASSES_IN_A_MATRIX:
        confusion = np.zeros((len(number), len(number)), int)
        np.add.at(confusion, (true, guess), 1)
        scores["confusion"] = confusion.tolist()  # a row for each true class
    return scores
