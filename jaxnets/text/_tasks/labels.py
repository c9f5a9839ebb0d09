"""The tasks of a classifier: one label to a text, or several."""

import abc
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets import kernels
from jaxnets.text._labels import encode_labels
from jaxnets.text._tasks.base import PRIOR_ROWS, SCALES, Calibration, Task
from jaxnets.training._report import by_class, score

# In use, some texts are of none of the classes, and any answer to those is wrong. Calibration
# allows for a share of them, within these bounds. With more classes, more of them resemble one.
_OUT_OF_SCOPE_PER_BIT, _OUT_OF_SCOPE = 0.006, (0.02, 0.0275)
_THRESHOLDS = 100  # how many evenly spaced thresholds are tried
CONFIDENCES = 0.5, 0.7, 0.8, 0.9, 0.95  # at which a test reports the share of texts answered


class Labelling(Task):
    """A task whose answers are labels."""

    @abc.abstractmethod
    def encode(self, labels: Sequence[Any], classes: Any) -> tuple[np.ndarray, tuple[Any, ...]]:
        """Returns `y` and the classes: those given, or else all that occur."""

    @abc.abstractmethod
    def weigh(self, y: np.ndarray, class_weights: np.ndarray) -> tuple[Self, np.ndarray | None]:
        """Returns the task and the row weights (or None) that together apply `class_weights`."""

    @abc.abstractmethod
    def indicators(self, y: Any, classes: int) -> Array:
        """Returns whether each text has each label, as booleans `(texts, classes)`."""

    @abc.abstractmethod
    def probabilities(self, logits: np.ndarray) -> np.ndarray: ...

    @abc.abstractmethod
    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """Returns whether each label is predicted for each text, as booleans."""

    @abc.abstractmethod
    def scores(
        self, classes: Sequence[str], labels: Sequence[Any], guesses: "Guesses", distinct: int
    ) -> dict[str, Any]:
        """Returns the scores for `metrics.json`. `distinct` is the number of distinct texts."""

    def choose(
        self, probabilities: np.ndarray, top: int | None = None, threshold: float | None = None
    ) -> list[list[int]]:
        """Returns each text's classes, likeliest first: by `decide`, unless a limit is given."""
        if top is None and threshold is None:
            counts = self.decide(probabilities).sum(-1)
        else:
            counts = (probabilities >= (threshold or 0)).sum(-1).clip(0, top)
        if counts.max(initial=0) > 1:
            order = np.argsort(-probabilities, -1, kind="stable")[:, : counts.max()]
        else:
            order = probabilities.argmax(-1)[:, None]
        return [row[:count] for row, count in zip(order.tolist(), counts.tolist(), strict=True)]

    def prior(self, y: np.ndarray, weights: np.ndarray, classes: int) -> np.ndarray:
        each = np.broadcast_to(weights, y.T.shape).T
        return np.log((np.bincount(y[y >= 0], each[y >= 0], classes) + 1) / len(y))


class Guesses(NamedTuple):
    """A classifier's predictions for some texts."""

    labels: list[list[str]]  # likeliest first
    likeliest: list[str]
    confidence: list[float]  # the probability of the likeliest class
    is_known: Any = True  # whether the model knows anything of each text


def interval(share: float, count: int) -> list[float]:
    """Returns the 95% Wilson interval of a `share` that was measured on `count` trials."""
    spread = 1.96**2 / count
    half = math.sqrt(share * (1 - share) * spread + spread**2 / 4)
    return [min(max((share + spread / 2 + d) / (1 + spread), 0), 1) for d in (-half, half)]


def _out_of_scope_share(classes: int) -> float:
    return float(np.clip(_OUT_OF_SCOPE_PER_BIT * math.log2(classes), *_OUT_OF_SCOPE))


def _scale_for(wanted: float, confidence: Callable[[float], Any]) -> float:
    """Finds, by bisection, the scale of the logits at which `confidence(scale)` is `wanted`."""
    low, high = SCALES
    for _ in range(12):
        scale = math.sqrt(low * high)
        low, high = (scale, high) if confidence(scale) < wanted else (low, scale)
    return scale


def _common_scores(
    is_right: Any, commonest: int, guesses: Guesses, distinct: int
) -> dict[str, Any]:
    """Returns the scores that both tasks report.

    `is_right` says whether each row's likeliest label is correct. The interval of that share counts
    only the `distinct` texts, since repeats add no certainty.
    """

    def answering(least: float) -> dict[str, Any]:
        answered = (np.array(guesses.confidence, np.float32) >= least) & guesses.is_known
        accuracy = float(is_right[answered].mean()) if answered.any() else None
        return {"min_confidence": least, "answered": float(answered.mean()), "accuracy": accuracy}

    return {
        "test_interval": interval(float(is_right.mean()), distinct),
        "test_baseline": commonest / len(is_right),
        "test_confidence": float(np.mean(guesses.confidence)),
        "by_confidence": list(map(answering, CONFIDENCES)),
    }


@dataclasses.dataclass(frozen=True)
class OneLabel(Labelling):
    """The task of giving each text exactly one class. `y` has the class indices, `(texts,)`."""

    def encode(self, labels: Sequence[Any], classes: Any) -> tuple[np.ndarray, tuple[Any, ...]]:
        return encode_labels(labels, classes)

    def weigh(self, y: np.ndarray, class_weights: np.ndarray) -> tuple[Self, np.ndarray | None]:
        return self, class_weights[y]

    def indicators(self, y: Any, classes: int) -> Array:
        return y[:, None] == jnp.arange(classes)[None]

    def loss(self, logits: Array, y: Array, smoothing: float = 0.0) -> Array:
        return kernels.cross_entropy(logits.astype(jnp.float32), y, label_smoothing=smoothing)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        odds = np.exp(logits - logits.max(-1, keepdims=True))
        return odds / odds.sum(-1, keepdims=True)

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities.argmax(-1)[:, None] == np.arange(probabilities.shape[-1])[None]

    def calibrate(self, logits: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Calibration:
        """Finds the temperature at which mean confidence equals accuracy. No prediction changes."""
        if not len(y):
            return Calibration(self)
        weights, gaps = weights / weights.mean(), logits - logits.max(-1, keepdims=True)
        rows = len(y) / float(np.mean(weights**2))  # uneven weights leave less to go by
        right = np.mean(weights * (logits.argmax(-1) == y))
        # To match an accuracy near 1 takes a scale at which any text looks certain. A model that is
        # often wrong has doubt enough, so the power spares it.
        out_of_scope = _out_of_scope_share(logits.shape[-1]) * right**8
        # Or as if one more row were a toss-up, so that a few right answers do not mean certainty.
        accuracy = min(right - out_of_scope, (rows * right + 0.5) / (rows + 1))
        scale = _scale_for(accuracy, lambda s: np.mean(weights / np.exp(s * gaps).sum(-1)))
        return Calibration(self, scale ** (rows / (rows + PRIOR_ROWS)))

    def strata(self, y: np.ndarray) -> np.ndarray:
        return y

    def evidence(self, logits: np.ndarray, column: int) -> np.ndarray:
        """Adding to all the logits changes nothing, so the mean is taken off."""
        return logits[..., column] - logits.mean(-1)

    def scores(
        self, classes: Sequence[str], labels: Sequence[Any], guesses: Guesses, distinct: int
    ) -> dict[str, Any]:
        found = score(classes, labels, guesses.likeliest)
        commonest = max(of["examples"] for of in found["classes"].values())
        is_right = np.array([a == b for a, b in zip(labels, guesses.likeliest, strict=True)])
        return found | _common_scores(is_right, commonest, guesses, distinct)


@dataclasses.dataclass(frozen=True)
class SeveralLabels(Labelling):
    """The task of giving each text any number of labels.

    `y` has each text's class indices, `(texts, most)`, padded with -1. A text is given each label
    whose probability reaches `threshold`, and with `at_least_one` its likeliest too.
    `class_weights` scales the loss on the labels that a text has.
    """

    threshold: float = 0.5
    at_least_one: bool = False
    class_weights: tuple[float, ...] | None = None

    def encode(self, labels: Sequence[Any], classes: Any) -> tuple[np.ndarray, tuple[Any, ...]]:
        counts = np.fromiter(map(len, labels), int, len(labels))
        rows = np.repeat(np.arange(len(labels)), counts)
        flat, names = encode_labels(list(itertools.chain.from_iterable(labels)), classes, rows)
        y = np.full((len(labels), counts.max(initial=1)), -1, np.int32)
        y[np.arange(y.shape[1]) < counts[:, None]] = flat
        y = -np.sort(-y)  # a set has no order, and a label that is named twice counts once
        y[:, 1:][y[:, 1:] == y[:, :-1]] = -1
        return y, names

    def weigh(self, y: np.ndarray, class_weights: np.ndarray) -> tuple[Self, np.ndarray | None]:
        return dataclasses.replace(self, class_weights=tuple(class_weights.tolist())), None

    def indicators(self, y: Any, classes: int) -> Array:
        places = jnp.zeros((len(y), classes), bool).at[jnp.arange(len(y))[:, None], y]
        return places.set(True, mode="drop", wrap_negative_indices=False)

    def loss(self, logits: Array, y: Array, smoothing: float = 0.0) -> Array:
        """Ignores `smoothing`: most labels are absent, and smoothing them would drown the rest."""
        logits, has = logits.astype(jnp.float32), self.indicators(y, logits.shape[-1])
        return self.total(jax.nn.softplus(jnp.where(has, -logits, logits)), has)

    def total(self, losses: Array, has: Array) -> Array:
        """Sums each text's losses over the labels, applying `class_weights`."""
        if self.class_weights:
            losses *= jnp.where(has, np.array([self.class_weights], np.float32), 1)
        return losses.sum(-1)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return 1 / (1 + np.exp(-np.maximum(logits, -80)))

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        given = probabilities >= self.threshold
        return given | OneLabel().decide(probabilities) if self.at_least_one else given

    def calibrate(self, logits: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Calibration:
        """Fits Platt scaling, and then picks the decision rule with the best micro F1."""
        plain, all_labelled = SeveralLabels(), len(y) > 0 and bool((y >= 0).any(-1).all())
        if len(y) < 2 * PRIOR_ROWS:
            return Calibration(SeveralLabels(at_least_one=all_labelled))
        line = plain.blend([logits], y, weights)[0].astype(float)
        # Labels that are easy to tell apart would get a scale at which any text looks certain.
        given, most = line[0] * logits + line[1], 1 - _out_of_scope_share(logits.shape[-1])
        if (given := given[given > 0]).size and plain.probabilities(given).mean() > most:
            line *= _scale_for(most, lambda s: plain.probabilities(s * given).mean())
        # Rounded, so that a resumed run, whose logits may differ in the last bit, ends the same.
        scale, shift = line.round(2).tolist()
        probabilities = plain.probabilities(scale * logits + shift)
        has = np.zeros((len(y), logits.shape[-1] + 1), bool)
        has[np.arange(len(y))[:, None], y] = True
        has, bins = has[:, :-1], (probabilities * _THRESHOLDS).astype(int).clip(0, _THRESHOLDS - 1)

        def rules(at_least_one: bool) -> list[tuple[Any, ...]]:
            own = np.where(OneLabel().decide(logits) & at_least_one, _THRESHOLDS - 1, bins)
            given, right = (
                np.bincount(some, minlength=_THRESHOLDS)[::-1].cumsum()[::-1]
                for some in (own.ravel(), own[has])
            )
            f1 = 2 * right / np.maximum(given + has.sum(), 1)
            thresholds = ((f1[i], i / _THRESHOLDS) for i in range(1, _THRESHOLDS))
            return [(f, -abs(t - 0.5), t, at_least_one) for f, t in thresholds]

        # `at_least_one` is tried only if every text has a label, since otherwise none is a valid
        # answer.
        *_, threshold, at_least_one = max(rules(False) + rules(all_labelled))
        return Calibration(SeveralLabels(threshold, at_least_one), scale, shift)

    def strata(self, y: np.ndarray) -> np.ndarray:
        """Returns each row's rarest label as its stratum."""
        counts = np.bincount(y.ravel() + 1)
        counts[0] = y.size + 1
        return np.take_along_axis(y + 1, counts[y + 1].argmin(-1)[:, None], 1)[:, 0]

    def scores(
        self, classes: Sequence[str], labels: Sequence[Any], guesses: Guesses, distinct: int
    ) -> dict[str, Any]:
        pairs = [({*true}, {*guess}) for true, guess in zip(labels, guesses.labels, strict=True)]
        true, guessed, right = (
            list(itertools.chain.from_iterable(sets))
            for sets in zip(*((sorted(t), g, t & g) for t, g in pairs), strict=True)
        )
        each, macro_f1 = by_class(classes, true, guessed, right)
        first = np.array([g in t for g, t in zip(guesses.likeliest, labels, strict=True)])
        return {
            "test_examples": len(labels),
            "test_accuracy": float(np.mean([t == g for t, g in pairs])),
            "test_micro_f1": 2 * len(right) / max(len(true) + len(guessed), 1),
            "test_macro_f1": macro_f1,
            "test_precision_at_1": float(first.mean()),
            **_common_scores(first, max(of["examples"] for of in each.values()), guesses, distinct),
            "classes": each,
        }
