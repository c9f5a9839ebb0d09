"""What a classifier is asked for: one label to a text, or several.

A task owns all that differs between the two: the form of the targets, the loss, how logits become
labels, how rows are split, and the scores. The models know only its methods.
"""

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets import kernels
from jaxnets.text._convex import minimize
from jaxnets.text._labels import number
from jaxnets.training._metrics import by_class, score

_SCALES = 0.01, 30.0  # the bounds on the factor by which calibration scales the logits
# The prior that the logits need no calibration counts as much as this many held-out rows.
_PRIOR_ROWS = 10
# In use, some texts are of none of the classes, and any answer to those is wrong. Calibration
# allows for a share of them, within these bounds. With more classes, more of them resemble one.
_STRAYS_A_BIT, _STRAYS = 0.006, (0.02, 0.0275)
_THRESHOLDS = 100  # how many evenly spaced thresholds are tried


class Calibration(NamedTuple):
    """`scale * logits + shift` are calibrated logits, and `task` has the tuned decision rule."""

    task: "Task"
    scale: float = 1.0
    shift: float = 0.0

    def applied(self, head: dict[str, Any]) -> dict[str, Any]:
        """Folds the scale and the shift into the arrays of the linear layer that gives logits."""
        scaled = {name: np.asarray(a) * np.float32(self.scale) for name, a in head.items()}
        return scaled | {"bias": scaled["bias"] + np.float32(self.shift)}


class Task(abc.ABC):
    """A kind of classification. `y` has each text's targets; logits are `(texts, classes)`."""

    # Set only if they cannot be folded into row weights.
    class_weights: tuple[float, ...] | None = None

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
    def loss(self, logits: Array, y: Array, smoothing: float = 0.0) -> Array:
        """Returns each text's negative log-likelihood."""

    @abc.abstractmethod
    def probabilities(self, logits: np.ndarray) -> np.ndarray: ...

    @abc.abstractmethod
    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """Returns whether each label is predicted for each text, as booleans."""

    @abc.abstractmethod
    def calibrate(self, logits: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Calibration:
        """Fits a calibration to the logits of texts that the model was not trained on."""

    @abc.abstractmethod
    def strata(self, y: np.ndarray) -> np.ndarray:
        """Returns each row's stratum. A split keeps the share of each stratum."""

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

    def blend(
        self, parts: Sequence[np.ndarray], y: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Fits a scale for each array of logits in `parts`, and one shift, by maximum likelihood.

        Returns an array of the scales followed by the shift, and the final loss.
        """
        start = np.array([*[1 / len(parts)] * len(parts), 0])
        bounds = [_SCALES] * len(parts) + [(None, None)]
        fixed = self, *jax.device_put((np.stack(parts), y, weights / weights.mean())), start
        found, losses = minimize(_blended_loss, start, *fixed, bounds=bounds, ftol=1e-6)
        return found, losses[-1]

    def hold_out(self, y: np.ndarray, groups: np.ndarray, count: int, seed: int = 0) -> np.ndarray:
        """Returns a mask of about `count` rows to hold out, where `count` is at most half of all.

        `groups` has the first row of each row's copies. Those are never separated.
        """
        order, can_go = self._by_stratum(y, groups, seed)
        chosen, wanted = np.zeros(len(y), bool), count * len(order) // len(y)
        chosen[order[np.arange(wanted) * len(order) // max(wanted, 1)]] = True
        return (chosen & can_go & (np.bincount(groups, minlength=len(y)) <= count))[groups]

    def folds(self, y: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
        """Returns each row's fold, from 0 to `count - 1`, or -1 if it must stay in training."""
        order, can_go = self._by_stratum(y, groups, 0)
        folds = np.zeros(len(y), int)
        folds[order] = np.arange(len(order)) % count
        return np.where(can_go, folds, -1)[groups]

    def _by_stratum(self, y: np.ndarray, groups: np.ndarray, seed: int) -> tuple[Any, np.ndarray]:
        """Returns the first row of each group, ordered by stratum and shuffled within each.

        The second result says, for each row, whether its stratum has more than one group.
        """
        strata, firsts = self.strata(y), np.flatnonzero(groups == np.arange(len(y)))
        order = np.lexsort([np.random.default_rng(seed).random(len(firsts)), strata[firsts]])
        return firsts[order], np.bincount(strata[firsts], minlength=strata.max() + 1)[strata] > 1


@functools.partial(jax.jit, static_argnums=1)
@jax.value_and_grad
def _blended_loss(x: Array, task: Task, parts: Array, y: Array, weights: Array, start: Any) -> Any:
    logits = (x[:-1, None, None] * parts).sum(0) + x[-1]
    # The pull towards the start matters only where the rows are too few to go by.
    return (task.loss(logits, y) * weights).sum() + ((x - start) ** 2).sum()


class Guesses(NamedTuple):
    """A classifier's predictions for some texts."""

    labels: list[list[str]]  # likeliest first
    likeliest: list[str]
    confidence: list[float]  # the probability of the likeliest class


def interval(share: float, count: int) -> list[float]:
    """Returns the 95% Wilson interval of a `share` that was measured on `count` trials."""
    spread = 1.96**2 / count
    half = math.sqrt(share * (1 - share) * spread + spread**2 / 4)
    return [min(max((share + spread / 2 + d) / (1 + spread), 0), 1) for d in (-half, half)]


def _strays(classes: int) -> float:
    return float(np.clip(_STRAYS_A_BIT * math.log2(classes), *_STRAYS))


def _scale_for(wanted: float, confidence: Callable[[float], Any]) -> float:
    """Finds, by bisection, the scale of the logits at which `confidence(scale)` is `wanted`."""
    low, high = _SCALES
    for _ in range(12):
        scale = math.sqrt(low * high)
        low, high = (scale, high) if confidence(scale) < wanted else (low, scale)
    return scale


def _common_scores(right: float, commonest: int, guesses: Guesses, distinct: int) -> dict[str, Any]:
    """Returns the scores that both tasks report.

    `right` is the share of rows whose likeliest label is correct. Its interval counts only the
    `distinct` texts, since repeats add no certainty.
    """
    return {
        "test_interval": interval(right, distinct),
        "test_baseline": commonest / len(guesses.likeliest),
        "test_confidence": float(np.mean(guesses.confidence)),
    }


@dataclasses.dataclass(frozen=True)
class OneLabel(Task):
    """The task of giving each text exactly one class. `y` has the class indices, `(texts,)`."""

    def encode(self, labels: Sequence[Any], classes: Any) -> tuple[np.ndarray, tuple[Any, ...]]:
        return number(labels, classes)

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
        strays = _strays(logits.shape[-1]) * right**8
        # Or as if one more row were a toss-up, so that a few right answers do not mean certainty.
        accuracy = min(right - strays, (rows * right + 0.5) / (rows + 1))
        scale = _scale_for(accuracy, lambda s: np.mean(weights / np.exp(s * gaps).sum(-1)))
        return Calibration(self, scale ** (rows / (rows + _PRIOR_ROWS)))

    def strata(self, y: np.ndarray) -> np.ndarray:
        return y

    def scores(
        self, classes: Sequence[str], labels: Sequence[Any], guesses: Guesses, distinct: int
    ) -> dict[str, Any]:
        found = score(classes, labels, guesses.likeliest)
        commonest = max(of["examples"] for of in found["classes"].values())
        return found | _common_scores(found["test_accuracy"], commonest, guesses, distinct)


@dataclasses.dataclass(frozen=True)
class SeveralLabels(Task):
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
        flat, names = number(list(itertools.chain.from_iterable(labels)), classes, rows)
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
        if len(y) < 2 * _PRIOR_ROWS:
            return Calibration(SeveralLabels(at_least_one=all_labelled))
        line = plain.blend([logits], y, weights)[0].astype(float)
        # Labels that are easy to tell apart would get a scale at which any text looks certain.
        given, most = line[0] * logits + line[1], 1 - _strays(logits.shape[-1])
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
        first = float(np.mean([g in t for g, t in zip(guesses.likeliest, labels, strict=True)]))
        return {
            "test_examples": len(labels),
            "test_accuracy": float(np.mean([t == g for t, g in pairs])),
            "test_micro_f1": 2 * len(right) / max(len(true) + len(guessed), 1),
            "test_macro_f1": macro_f1,
            "test_precision_at_1": first,
            **_common_scores(first, max(of["examples"] for of in each.values()), guesses, distinct),
            "classes": each,
        }
