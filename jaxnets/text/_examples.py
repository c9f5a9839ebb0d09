"""Checks the data given to `fit`, and puts it in the form that models train on."""

import dataclasses
import functools
import hashlib
import itertools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from jaxnets._errors import InputError, RowCounts
from jaxnets.text import _splits
from jaxnets.text._copies import Copies, find_copies, group_by
from jaxnets.text._label_lists import warn_of_lists
from jaxnets.text._labels import is_missing, key_of, name_of, warn_of_lookalikes, warn_of_scores
from jaxnets.text._tasks import Labelling, OneLabel, Score, SeveralLabels, Task
from jaxnets.text._tasks.score import check_scores
from jaxnets.text._texts import Text, are_pairs, as_list, as_strings, as_texts, each_half

SCORE = ("score",)  # the `classes` of a regressor
_HASHED_AT_ONCE = 16_384
ENOUGH_HELD_OUT = 3000  # held-out rows that measure an accuracy to within a point
# More folds take longer, but each fold's model is closer to the one trained on all the rows.
FOLDS, FOLDS_OF_FEW_ROWS, FEW_ROWS, FEW_CHARACTERS = 5, 10, 4000, 250_000


def rows_of(folds: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, int), *folds])


@dataclasses.dataclass(frozen=True)
class TrainingSet:
    """Texts with their targets `y`, in the form that `task` defines.

    `weights` is `(texts,)`, or None where all rows count alike. `given_groups` numbers the groups
    that the user named, such as customers.
    """

    texts: list[Text]
    task: Task
    classes: tuple[Any, ...]
    y: np.ndarray
    weights: np.ndarray | None = None
    given_groups: np.ndarray | None = None

    @classmethod
    def of(
        cls,
        texts: Any,
        labels: Any,
        classes: Any,
        multi_label: bool | None,
        weights: Any,
        class_weights: Any,
        groups: Any = None,
    ) -> Self:
        """Checks and converts the arguments of `Classifier.fit` that have these names."""
        texts, checks_labels = as_texts(texts, None), classes is None and multi_label is None
        task, labels, classes = _task_of(labels, classes, multi_label)
        weights, groups = _per_row(texts, "label", labels, weights, groups)
        labels, kept = _without_blanks(task, labels)
        if kept is not None:
            texts = list(itertools.compress(texts, kept))
            weights, groups = (None if a is None else a[kept] for a in (weights, groups))
        y, classes = task.encode(labels, classes)
        names = list(map(key_of, classes))
        if checks_labels and isinstance(task, OneLabel):
            warn_of_lookalikes(dict.fromkeys(names, "labels"))
            warn_of_lists("labels", labels, "for several labels to a text, give lists")
            warn_of_scores("labels", names, "to predict a number, use Regressor")
        if class_weights is not None:
            task, more = task.weigh(y, _class_weights(class_weights, names, y, weights))
            if more is not None:
                weights = _as_weights("weights", more * (1 if weights is None else weights), len(y))
        return cls(texts, task, classes, y, weights, groups)

    @classmethod
    def of_scores(cls, texts: Any, scores: Any, weights: Any, groups: Any) -> Self:
        """Checks and converts the arguments of `Regressor.fit` that have these names."""
        texts, scores = as_texts(texts, None), as_list("scores", scores)
        weights, groups = _per_row(texts, "score", scores, weights, groups)
        task, y = Score.of(check_scores(scores), weights)
        return cls(texts, task, SCORE, y, weights, groups)

    @property
    def pairs(self) -> bool:
        return are_pairs(self.texts)

    @functools.cached_property
    def characters(self) -> int:
        return sum(map(len, each_half(self.texts)))

    def __len__(self) -> int:
        return len(self.texts)

    @functools.cached_property
    def copies(self) -> Copies:
        return find_copies(self.texts, self.task.strata(self.y))

    def groups(self, kind: str = "near") -> np.ndarray:
        """Returns the first row of each row's group. `kind` is a value of `Defaults.copies`."""
        if kind == "exact":
            folded = map(str.casefold, map(str.strip, as_strings(self.texts)))
            return group_by(np.fromiter(map(hash, folded), np.int64, len(self)))
        return self.copies.near if kind == "near" else np.arange(len(self))

    def _together(self, copies: str) -> np.ndarray:
        """Returns the groups that a split keeps together: of such `copies`, and those given."""
        if self.given_groups is None:
            return self.groups(copies)
        return _splits.merged(group_by(self.given_groups), self.groups(copies))

    def hold_out(self, count: int, copies: str, seed: int = 0) -> np.ndarray:
        """Returns a mask of about `count` rows. `copies` names the `groups` that stay together."""
        strata = self.task.strata(self.y)
        if self.given_groups is None:
            return _splits.hold_out(strata, self.groups(copies), count, seed)
        strata = np.zeros_like(strata) if isinstance(self.task, Score) else strata
        return _splits.hold_out_groups(strata, self._together(copies), count, seed)

    def unseen(self, held: np.ndarray) -> np.ndarray:
        """Returns those of the rows `held` that have no near copy among the rows that train."""
        trains = np.ones(len(self), bool)
        trains[held] = False
        return held[~np.isin(self.copies.near[held], self.copies.near[self.counted(trains)])]

    def texts_at(self, rows: np.ndarray) -> list[Text]:
        return [self.texts[row] for row in rows.tolist()]

    def targets_at(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the targets and the weights of `rows`."""
        ones = np.ones(len(rows), np.float32)
        return self.y[rows], ones if self.weights is None else self.weights[rows]

    def part(self, rows: np.ndarray) -> Self:
        y, weights = self.targets_at(rows)
        groups = None if self.given_groups is None else self.given_groups[rows]
        return type(self)(self.texts_at(rows), self.task, self.classes, y, weights, groups)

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
        are_few = distinct < FEW_ROWS and self.characters < FEW_CHARACTERS
        usual = FOLDS_OF_FEW_ROWS if are_few else FOLDS
        parts, folds = count or max(usual, distinct // ENOUGH_HELD_OUT), list[np.ndarray]()
        # A group that the user named may have texts of every class.
        strata = self.task.strata(self.y) * (self.given_groups is None)
        numbers = _splits.folds(strata, self._together(copies), parts)
        for number in range(1 if count else usual):
            if is_first[rows_of(folds)].sum() < 0.8 * ENOUGH_HELD_OUT:
                folds.append(self.counted(numbers == number))
        everything = len(self.counted())
        return [rows for rows in folds if 0 < len(rows) < everything]

    def describe(self) -> dict[str, Any]:
        """Returns the size and a fingerprint, with which a resumed run checks its data."""
        digest = hashlib.sha256(self.y.astype(f"<{self.y.dtype.kind}4").tobytes())
        for start in range(0, len(self), _HASHED_AT_ONCE):
            some = self.texts[start : start + _HASHED_AT_ONCE]
            digest.update("\0".join(each_half(some)).encode(errors="replace"))
        units = dataclasses.astuple(self.task) if isinstance(self.task, Score) else None
        for values in self.weights, self.task.class_weights, self.given_groups, units:
            digest.update(b"" if values is None else np.asarray(values, "<f4").tobytes())
        return {"examples": len(self), "fingerprint": digest.hexdigest()[:16]}


def _per_row(texts: list[Text], what: str, targets: list[Any], weights: Any, groups: Any) -> Any:
    """Checks that there is one of each for every text. Returns the weights, and numbered groups."""
    if len(targets) != len(texts) or not texts:
        raise InputError(
            f"expected a {what} for each text, got {len(targets)} for {len(texts)} texts"
        )
    if weights is not None:
        weights = _as_weights("weights", as_list("weights", weights), len(texts))
    if groups is None:
        return weights, None
    if len(groups := as_list("groups", groups)) != len(texts):
        raise InputError(f"groups: expected one for each of {len(texts)} texts, got {len(groups)}")
    firsts: dict[str, int] = {}  # a row that names no group is alone
    keys = ("" if is_missing(group) else key_of(group) for group in groups)
    return weights, np.array([firsts.setdefault(k, i) if k else i for i, k in enumerate(keys)])


def _task_of(
    labels: Any, classes: Any, multi_label: bool | None
) -> tuple[Labelling, list[Any], Any]:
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


def _without_blanks(task: Task, labels: list[Any]) -> tuple[list[Any], np.ndarray | None]:
    """Treats blank labels as the file reader does: a row whose one label is blank is left out.

    Returns the labels, and a mask of the rows that are kept, or None for all.
    """
    several = isinstance(task, SeveralLabels)
    each = itertools.chain.from_iterable(labels) if several else labels
    blanks = [label for label in {own for own in each if isinstance(own, str)} if not key_of(label)]
    if not blanks:
        return labels, None
    if several:
        lists = [[a for a in own if not (isinstance(a, str) and a in blanks)] for own in labels]
        return lists, None
    kept, counts = np.ones(len(labels), bool), RowCounts("labels", "position")
    for row, label in enumerate(labels):
        if isinstance(label, str) and label in blanks:
            kept[row] = False
            counts.add("with a blank label", row)
    counts.report("left out")
    return list(itertools.compress(labels, kept)), kept


def as_named(
    texts: Any, labels: Any, classes: Sequence[str], multi_label: bool
) -> tuple[list[Any], list[Any]]:
    """Takes texts and labels in any form that `Classifier.fit` does, and names each label."""
    texts, (task, labels, _) = as_texts(texts, None), _task_of(labels, classes, multi_label)
    if len(labels) != len(texts) or not texts:
        raise InputError(f"expected a label for each text, got {len(labels)} for {len(texts)}")
    labels, kept = _without_blanks(task, labels)
    texts = texts if kept is None else list(itertools.compress(texts, kept))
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
