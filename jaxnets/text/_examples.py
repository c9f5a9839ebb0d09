"""Checks the data given to `Classifier.fit`, and puts it in the form that models train on."""

import dataclasses
import functools
import hashlib
import itertools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from jaxnets._errors import InputError, RowCounts
from jaxnets.text._copies import Copies, find_copies, group_by
from jaxnets.text._labels import key_of, name_of, warn_of_lists, warn_of_lookalikes, warn_of_scores
from jaxnets.text._running import as_list, as_texts
from jaxnets.text._tasks import OneLabel, SeveralLabels, Task

_HASHED_AT_ONCE = 16_384
ENOUGH_HELD_OUT = 3000  # held-out rows that measure an accuracy to within a point
# More folds take longer, but each fold's model is closer to the one trained on all the rows.
FOLDS, FOLDS_OF_FEW_ROWS, FEW_ROWS, FEW_CHARACTERS = 5, 10, 4000, 250_000


def rows_of(folds: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, int), *folds])


@dataclasses.dataclass(frozen=True)
class TrainingSet:
    """Texts with their targets `y`, in the form that `task` defines.

    `weights` is `(texts,)`, or None where all rows count alike.
    """

    texts: list[str]
    task: Task
    classes: tuple[Any, ...]
    y: np.ndarray
    weights: np.ndarray | None = None

    @classmethod
    def of(
        cls,
        texts: Any,
        labels: Any,
        classes: Any,
        multi_label: bool | None,
        weights: Any,
        class_weights: Any,
    ) -> Self:
        """Checks and converts the arguments of `Classifier.fit` that have these names."""
        texts, checks_labels = as_texts(texts), classes is None and multi_label is None
        task, labels, classes = _task_of(labels, classes, multi_label)
        if len(labels) != len(texts) or not texts:
            raise InputError(
                f"expected a label for each text, got {len(labels)} for {len(texts)} texts"
            )
        if weights is not None:
            weights = _as_weights("weights", as_list("weights", weights), len(texts))
        texts, labels, weights = _without_blanks(task, texts, labels, weights)
        y, classes = task.encode(labels, classes)
        names = list(map(key_of, classes))
        if checks_labels and isinstance(task, OneLabel):
            warn_of_lookalikes(dict.fromkeys(names, "labels"))
            warn_of_lists("labels", labels, "for several labels to a text, give lists")
            warn_of_scores("labels", names)
        if class_weights is not None:
            task, more = task.weigh(y, _class_weights(class_weights, names, y, weights))
            if more is not None:
                weights = _as_weights("weights", more * (1 if weights is None else weights), len(y))
        return cls(texts, task, classes, y, weights)

    def __len__(self) -> int:
        return len(self.texts)

    @functools.cached_property
    def copies(self) -> Copies:
        return find_copies(self.texts, self.task.strata(self.y))

    def groups(self, kind: str = "near") -> np.ndarray:
        """Returns the first row of each row's group. `kind` is a value of `Defaults.copies`."""
        if kind == "exact":
            folded = map(str.casefold, map(str.strip, self.texts))
            return group_by(np.fromiter(map(hash, folded), np.int64, len(self)))
        return self.copies.near if kind == "near" else np.arange(len(self))

    def unseen(self, held: np.ndarray) -> np.ndarray:
        """Returns those of the rows `held` that have no near copy among the rows that train."""
        trains = np.ones(len(self), bool)
        trains[held] = False
        return held[~np.isin(self.copies.near[held], self.copies.near[self.counted(trains)])]

    def texts_at(self, rows: np.ndarray) -> list[str]:
        return [self.texts[row] for row in rows.tolist()]

    def targets_at(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the targets and the weights of `rows`."""
        ones = np.ones(len(rows), np.float32)
        return self.y[rows], ones if self.weights is None else self.weights[rows]

    def part(self, rows: np.ndarray) -> Self:
        y, weights = self.targets_at(rows)
        return dataclasses.replace(self, texts=self.texts_at(rows), y=y, weights=weights)

    def counted(self, chosen: np.ndarray | None = None) -> np.ndarray:
        """Returns the indices at which the mask `chosen` is True and the weight is not 0."""
        chosen = np.ones(len(self), bool) if chosen is None else chosen
        return np.flatnonzero(chosen if self.weights is None else chosen & (self.weights > 0))

    def folds(self, count: int | None = None, copies: str = "near") -> list[np.ndarray]:
        """Returns the rows of each fold to hold out, for just enough folds to calibrate on.

        With `count`, there is a single fold of about one row in `count`. `copies` names the
        `groups` that are kept together.
        """
        groups = self.groups(copies)
        is_first = groups == np.arange(len(self))  # a repeat tells nothing new
        distinct = is_first.sum()
        are_few = distinct < FEW_ROWS and sum(map(len, self.texts)) < FEW_CHARACTERS
        usual = FOLDS_OF_FEW_ROWS if are_few else FOLDS
        parts, folds = count or max(usual, distinct // ENOUGH_HELD_OUT), list[np.ndarray]()
        numbers = self.task.folds(self.y, groups, parts)
        for number in range(1 if count else usual):
            if is_first[rows_of(folds)].sum() < 0.8 * ENOUGH_HELD_OUT:
                folds.append(self.counted(numbers == number))
        everything = len(self.counted())
        return [rows for rows in folds if 0 < len(rows) < everything]

    def describe(self) -> dict[str, Any]:
        """Returns the size and a fingerprint, with which a resumed run checks its data."""
        digest = hashlib.sha256(self.y.astype("<i4").tobytes())
        for start in range(0, len(self), _HASHED_AT_ONCE):
            some = self.texts[start : start + _HASHED_AT_ONCE]
            digest.update("\0".join(some).encode(errors="replace"))
        for weights in self.weights, self.task.class_weights:
            digest.update(b"" if weights is None else np.asarray(weights, "<f4").tobytes())
        return {"examples": len(self), "fingerprint": digest.hexdigest()[:16]}


def _task_of(labels: Any, classes: Any, multi_label: bool | None) -> tuple[Task, list[Any], Any]:
    """Returns the task that the labels imply, the labels as a list, and the classes.

    A tuple counts as one label, unless `multi_label` is True or other labels are lists.
    """
    shape = getattr(labels, "shape", (0,))
    if multi_label is not False and len(shape) == 2 and shape[-1] > 1:
        columns = getattr(labels, "columns", None)
        classes = list(columns) if classes is None and columns is not None else classes
        labels = np.asarray(labels.toarray() if hasattr(labels, "toarray") else labels).tolist()
    labels, kinds = as_list("labels", labels), (list, set, np.ndarray)
    has_lists = any(issubclass(kind, kinds) for kind in {*map(type, labels)})
    if multi_label is False and has_lists:
        raise TypeError("labels: expected one string or number for each text, got lists")
    if not (multi_label or has_lists):
        return OneLabel(), labels, classes
    rows = [list(row) if isinstance(row, (*kinds, tuple, frozenset)) else [row] for row in labels]
    width = len(rows[0]) if rows else 0
    if width > 1 and all(len(row) == width and all(map(_is_flag, row)) for row in rows):
        classes = range(width) if classes is None else classes
        if len(classes := list(classes)) != width:
            raise InputError(
                f"classes: expected one for each of {width} columns, got {len(classes)}"
            )
        rows = [[name for name, flag in zip(classes, row, strict=True) if flag] for row in rows]
    return SeveralLabels(), rows, classes


def _without_blanks(
    task: Task, texts: list[str], labels: list[Any], weights: Any
) -> tuple[list[str], list[Any], Any]:
    """Treats blank labels as the file reader does: a row whose one label is blank is left out."""
    several = isinstance(task, SeveralLabels)
    each = itertools.chain.from_iterable(labels) if several else labels
    blanks = [label for label in {own for own in each if isinstance(own, str)} if not key_of(label)]
    if not blanks:
        return texts, labels, weights
    if several:
        return (
            texts,
            [[a for a in own if not (isinstance(a, str) and a in blanks)] for own in labels],
            weights,
        )
    kept, counts = np.ones(len(labels), bool), RowCounts("labels", "position")
    for row, label in enumerate(labels):
        if isinstance(label, str) and label in blanks:
            kept[row] = False
            counts.add("with a blank label", row)
    counts.report("left out")
    texts, labels = (list(itertools.compress(column, kept)) for column in (texts, labels))
    return texts, labels, None if weights is None else weights[kept]


def as_named(
    texts: Any, labels: Any, classes: Sequence[str], multi_label: bool
) -> tuple[list[str], list[Any]]:
    """Takes texts and labels in any form that `Classifier.fit` does, and names each label."""
    texts, (task, labels, _) = as_texts(texts), _task_of(labels, classes, multi_label)
    if len(labels) != len(texts) or not texts:
        raise InputError(f"expected a label for each text, got {len(labels)} for {len(texts)}")
    texts, labels, _ = _without_blanks(task, texts, labels, None)
    names = {key_of(name): name for name in classes} | {name: name for name in classes}

    def named(label: Any) -> str:
        return names.get(name_of(label)) or names.get(key := key_of(label), key)

    return texts, [[*map(named, own)] if multi_label else named(own) for own in labels]


def _is_flag(value: Any) -> bool:
    return isinstance(value, numbers.Real | np.bool_) and value in (0, 1)


def _as_weights(name: str, values: Any, count: int) -> np.ndarray:
    try:
        weights = np.array(values, np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name}: expected numbers ({error})") from None
    if weights.shape != (count,):
        raise InputError(f"{name}: expected one for each of {count} texts, got {weights.shape}")
    if (wrong := ~np.isfinite(weights) | (weights < 0)).any():
        raise InputError(f"{name}: expected finite numbers from 0 up, got {weights[wrong][0]}")
    if not weights.any():
        raise InputError(f"{name}: expected some above 0, got none")
    return weights


def _class_weights(given: Any, names: Sequence[str], y: np.ndarray, rows: Any) -> np.ndarray:
    """Returns a weight for each class. `rows` has the weights of the rows, or is None."""
    if isinstance(given, str) and given == "balanced":
        each = np.broadcast_to(1.0 if rows is None else rows, y.T.shape).T
        totals = np.bincount(y[y >= 0], each[y >= 0], len(names))
        mean = totals[totals > 0].mean()
        return (mean / np.where(totals > 0, totals, mean)).astype(np.float32)
    if not isinstance(given, Mapping):
        raise InputError(f'class_weights: expected "balanced" or a dict, got {given!r:.60}')
    named = {key_of(label): weight for label, weight in given.items()}
    if unknown := [name for name in named if name not in names]:
        raise InputError(
            f"class_weights: expected classes among {', '.join(names):.200}, got {unknown[0]!r}"
        )
    return _as_weights("class_weights", [named.get(name, 1) for name in names], len(names))
